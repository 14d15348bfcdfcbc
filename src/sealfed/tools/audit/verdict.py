"""An audit's figures in words, for the terminal and the page."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rich.filesize import decimal

from sealfed.tools.audit.findings import Finding

Record = Mapping[str, Any]

CAVEAT = "An attack that fails proves nothing: a better one, or another update, may succeed."
PRIVATE = "audit.html shows a site's true examples. Guard it as you guard the data."

_MARGIN = 0.1
_SCORES = {
    "token_recall": ("Token recall", ".0%"),
    "token_precision": ("Token precision", ".0%"),
    "rouge_l": ("ROUGE-L", ".2f"),
    "similarity": ("Similarity", ".2f"),
    "best_similarity": ("Best", ".2f"),
    "examples_recovered": ("Examples recovered", ".0%"),
}


def attacks(findings: Sequence[Finding]) -> dict[str, Any]:
    """For audit.json. The last finding is the blind guess."""
    public = [finding.public() for finding in findings]
    return {"attacks": public[:-1], "blind_guess": public[-1] if public else None}


def winners(found: Record) -> str:
    """The names of the attacks that did clearly better than the blind guess."""
    return ", ".join(each["name"] for each in found["attacks"] if beats(each, found["blind_guess"]))


def beats(attack: Record, blind: Record) -> bool:
    """Whether an attack did clearly better than the blind guess."""
    if attack["examples_recovered"] > blind["examples_recovered"]:
        return True
    if attack["token_recall"] is None:
        return bool(attack["similarity"] > blind["similarity"] + _MARGIN)
    # A few tokens that are nearly all right are a leak too.
    is_sure = attack["token_precision"] > blind["token_precision"] + 4 * _MARGIN
    is_sure &= attack["token_precision"] * attack["tokens_named"] >= 5
    return bool(is_sure or _f1(attack) > _f1(blind) + _MARGIN)


def sentence(found: Record, readable: int) -> str:
    """Of the server alone."""
    if names := winners(found):
        return f"The server could recover training data, by {names}."
    outcome = "No attack by the server alone "
    outcome += "did better than a blind guess" if found["attacks"] else "was scored"
    if readable:
        return f"{outcome}, but the server could read {readable:,} values in the uploads."
    return f"{outcome}, and no upload had a value that it could read."


def scores(audit: Record) -> list[dict[str, str]]:
    return [
        {"Attack": each["name"]}
        | {
            title: f"{each[key]:{form}}"
            for key, (title, form) in _SCORES.items()
            if each.get(key) is not None
        }
        for each in filter(None, [*audit["attacks"], audit["blind_guess"]])
    ]


def inventory(audit: Record) -> list[dict[str, str]]:
    kinds = defaultdict(list)
    for message in audit["inventory"]:
        kinds[message["direction"], message["kind"], message["scheme"] or ""].append(message)
    return [
        {
            "Messages": f"{direction}: {kind}, {scheme}" if scheme else f"{direction}: {kind}",
            "Count": f"{len(group):,}",
            "Bytes": decimal(sum(message["bytes"] for message in group)),
            "Readable values": f"{sum(message['readable_values'] for message in group):,}",
            "Readable fields": ", ".join(
                sorted({key for message in group for key in message["fields"]})
            ),
        }
        for (direction, kind, scheme), group in sorted(kinds.items(), reverse=True)
    ]


def _f1(scores: Record) -> float:
    recall, precision = scores["token_recall"], scores["token_precision"]
    return float(2 * recall * precision / (recall + precision or 1))
