"""Tokens from fewer mixtures than tokens, as a sparse recovery over the whole vocabulary.

This is rank-aware matching pursuit (Davies and Eldar 2012). It is not told how many to find.
"""

import numpy as np
import torch
from scipy import stats

from sealfed.tools.audit.dager import Guess
from sealfed.tools.audit.leaks import ServerView
from sealfed.tools.audit.probe import Probe
from sealfed.tools.audit.spans import Span

_SOLVED = 1e-3  # Of the mixtures' norm.
_MOST_ATOMS = 400
_PATIENCE = 3  # Without an exact fit, so many chance-like picks in a row end the list.


def attack(probe: Probe, view: ServerView) -> Guess:
    leaks = [view.leaks[name] for name in probe.first if name in view.leaks]
    if not leaks:
        return Guess()
    positions = None
    if probe.has_positions:
        # A position adds the same to every token, so those directions are set aside.
        places = torch.arange(min(probe.length, len(leaks[0].known) // 6))
        positions = probe.embedded(torch.full_like(places, probe.vocabulary - 1), places).numpy()
    span = Span(leaks, drop=True, besides=positions)
    if not span.rank:
        return Guess()
    atoms = span.project(probe.embedded(torch.arange(probe.vocabulary), 0))
    atoms /= atoms.norm(dim=1, keepdim=True).clamp(min=1e-20)
    # Embeddings crowd into a few directions, in which any token would fit.
    strengths, directions = torch.linalg.eigh((atoms.T @ atoms).double())
    kept = strengths > 1e-6 * strengths[-1]
    whitening = (directions[:, kept] / strengths[kept].sqrt()).float()
    atoms = atoms @ whitening
    atoms /= atoms.norm(dim=1, keepdim=True).clamp(min=1e-20)
    return Guess(set(pursue(atoms, torch.linalg.qr(whitening.T @ span.directions).Q)))


def pursue(atoms: torch.Tensor, mixtures: torch.Tensor) -> list[int]:
    """Which of the unit rows of `atoms` the orthonormal columns of `mixtures` are made from."""
    width = len(mixtures)
    rest, basis = mixtures.clone(), torch.empty(width, 0)
    overlaps, left = atoms @ mixtures, torch.ones(len(atoms))
    chosen, significant = list[int](), 0
    for step in range(min(_MOST_ATOMS, 3 * width // 4)):
        _, strengths, turn = torch.linalg.svd(rest, full_matrices=False)
        if not (alive := int((strengths > _SOLVED).sum())):
            return _needed(atoms[chosen], mixtures, chosen)
        if alive + step >= width:
            break
        scores = (overlaps @ (turn[:alive].T / strengths[:alive])).square().sum(1) / left
        chosen.append(best := int(scores.masked_fill(left < 1e-4, 0).argmax()))
        if step - significant < _PATIENCE and scores[best] > _by_chance(
            alive, width - step, len(atoms)
        ):
            significant = step + 1
        new = atoms[best] - basis @ (basis.T @ atoms[best])
        new /= new.norm()
        basis, along, part = torch.cat([basis, new[:, None]], 1), atoms @ new, new @ rest
        rest.addr_(new, part, alpha=-1)
        overlaps.addr_(along, part, alpha=-1)
        left -= along.square()
    return chosen[:significant]


def _by_chance(mixtures: int, width: int, atoms: int) -> float:
    """The score that the best of so many unrelated atoms would seldom pass."""
    return float(stats.beta.isf(0.01 / atoms, mixtures / 2, (width - mixtures) / 2))


def _needed(atoms: torch.Tensor, mixtures: torch.Tensor, chosen: list[int]) -> list[int]:
    """Once the fit is exact, an atom that was taken by mistake has no weight in it."""
    weights = torch.linalg.lstsq(atoms.T.double(), mixtures.double()).solution.norm(dim=1)
    return np.array(chosen)[weights.numpy() > 5 * _SOLVED].tolist()  # type: ignore[no-any-return]
