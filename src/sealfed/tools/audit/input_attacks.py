"""The attacks on an update that was trained on images or a table, and their scores."""

import base64
import io
from typing import Any

import numpy as np
import torch
from PIL import Image

from sealfed.base.arrays import Floats
from sealfed.config.settings import Config
from sealfed.tools.audit import dense
from sealfed.tools.audit.findings import BLIND, RECOVERED, SHOWN, Finding
from sealfed.tools.audit.ground_truth import GroundTruth
from sealfed.tools.audit.transcript import Transcript

_MOST_EXAMPLES, _FEWEST_LOOK_ALIKES = 2000, 200
# With fewer columns, unrelated rows are often alike, so a recovery must be almost exact.
_FEW_COLUMNS = 64


def findings(
    config: Config, transcript: Transcript, number: int, site: str, truth: GroundTruth
) -> list[Finding]:
    return score(attack(transcript, number, site), truth)


def attack(transcript: Transcript, number: int, site: str) -> dict[str, list[Floats]]:
    """For each attack, the inputs that it finds for each dense layer."""
    layers = dense.layers(transcript.uploads(number, site))
    return {"dense-layer": list(map(dense.by_division, layers))}


def score(guesses: dict[str, list[Floats]], truth: GroundTruth) -> list[Finding]:
    """The blind guess comes last: the average example, and as many of the other sites' own."""
    true = _inputs(truth.examples, truth.rows[:_MOST_EXAMPLES])
    width = true.shape[1]
    found = {
        name: np.vstack([true[:0], *(each for each in layers if each.shape[1] == width)])
        for name, layers in guesses.items()
    }
    each = -(-max(_FEWEST_LOOK_ALIKES, *map(len, found.values())) // len(truth.others))
    others = np.vstack([_inputs(site, torch.arange(min(each, len(site)))) for site in truth.others])
    average = others.mean(0)
    scored = []
    for name, guess in (found | {BLIND: np.vstack([average, others])}).items():
        # The average is taken out first, since any two images are alike in their background.
        alike = np.column_stack(
            [np.zeros(len(true)), _unit(true - average) @ _unit(guess - average).T]
        )
        best, closest = alike.max(1), alike.argmax(1) - 1
        scores = {
            "similarity": float(best.mean()),
            "best_similarity": float(best.max()),
            "examples_recovered": float(
                np.mean(best >= (RECOVERED if width >= _FEW_COLUMNS else 0.999))
            ),
        }
        exhibits = [
            {
                "true": _shown(true[row], truth),
                "found": _shown(guess[closest[row]], truth),
                "score": best[row],
            }
            for row in np.argsort(-best)[:SHOWN]
            if closest[row] >= 0
        ]
        scored.append(Finding(name, scores, exhibits))
    return scored


def _inputs(examples: Any, rows: torch.Tensor) -> Floats:
    return np.asarray(examples.batch(rows)[0].flatten(1).double().numpy())


def _unit(rows: Floats) -> Floats:
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-30))


def _shown(flat: Floats, truth: GroundTruth) -> dict[str, str]:
    """In the data's own units: a picture, or a row's first inputs."""
    schema, values = truth.schema, flat.reshape(truth.schema.shape)
    if truth.scaling:
        values = (values.T * truth.scaling["std"].numpy() + truth.scaling["mean"].numpy()).T
    if values.ndim != 3 or len(values) not in (1, 3):
        return {"text": ", ".join(f"{value:.4g}" for value in values.ravel()[:40].round(3) + 0.0)}
    if schema.kind != "image":
        values = 255 * (values - values.min()) / (np.ptp(values) or 1)
    pixels, file = values.clip(0, 255).round().astype(np.uint8).transpose(1, 2, 0), io.BytesIO()
    Image.fromarray(pixels[..., 0] if len(values) == 1 else pixels).save(file, "PNG")
    return {"image": base64.b64encode(file.getvalue()).decode()}
