"""What every model card says: whose model it is, how it was trained, and its limits."""

import json
from collections.abc import Iterator
from pathlib import PurePath

from sealfed import __version__
from sealfed.output import scores, validation_text
from sealfed.output.run_folder import read_json
from sealfed.tools.saved_model import OpenModel

LIMITS = """
## Limits

- Check the model on your own labelled rows before you rely on it, as with `sealfed evaluate`.
- Predictions for inputs far from the training rows' are unreliable, and this file does not mark
  them.
- Secure aggregation does not hide what a model's weights reveal of its training rows.
"""


def origin(opened: OpenModel) -> str:
    card = opened.saved.card
    whose = f"The model of site {code(card['site'])}" if card.get("site") else "The global model"
    return f"\n{whose} of a federated study, exported by sealfed {__version__}."


def training(opened: OpenModel) -> Iterator[str]:
    yield "\n## Training\n"
    card, folder = opened.saved.card, opened.run_folder
    name = PurePath(card.get("model") or "").name  # A plug-in's folder is nobody else's concern.
    yield f"- Model: {code(name) if name else 'given from Python'}."
    if folder is None or not (folder / "summary.json").is_file():
        yield "- The run's summary was not beside the model, so its scores are not known."
        return
    summary = read_json(folder / "summary.json")
    yield (
        f"- Method {code(summary['method'])} at {summary['sites']} sites for {summary['rounds']} "
        f"rounds, with protection {code(summary['protection'])}."
    )
    source = validation_text.source(summary)
    if card.get("site"):
        own = (card.get("scores") or {}).get("personal")
        yield f"- At this site, from {source}: {scores.line(own)}."
    else:
        yield f"- Over all sites, from {source}: {scores.line(summary['global'])}."
    if spent := summary.get("privacy"):
        yield f"- ε = {spent['epsilon']:,.2f} at δ = {spent['delta']:g}, for {spent['covers']}."
    else:
        yield "- No differential privacy."


def code(value: object) -> str:
    """A code span, in which a user's text stays text, also inside a table."""
    escaped = json.dumps(str(value), ensure_ascii=False)[1:-1]
    return "`" + escaped.replace("`", r"\u0060").replace("|", r"\u007c") + "`"
