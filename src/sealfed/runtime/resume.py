"""Whether a run may go on from a checkpoint: its settings, model and rows must be the same."""

from collections.abc import Collection, Mapping

from sealfed.base.errors import ConfigError, DataError
from sealfed.config import compatibility
from sealfed.config.compatibility import Terms
from sealfed.output.checkpoints import Checkpoint
from sealfed.output.run_folder import RunFolder, given_from_python


def require_same_terms(own: Terms, stored: Terms) -> None:
    if changes := compatibility.changes(own, stored, "in the run"):
        raise ConfigError(f"The run cannot be resumed with other settings or data: {changes}.")


def require_same_rows(digests: Mapping[str, str], checkpoint: Checkpoint) -> None:
    """With other rows, or another order, what a model was trained on could become its test."""
    stored = checkpoint.facts.get("rows", digests)  # An older checkpoint has no digests.
    if changed := [name for name, digest in digests.items() if stored.get(name) != digest]:
        raise DataError(
            f'The run cannot be resumed: the rows of site "{changed[0]}", their order or their '
            f"split are not those of round {checkpoint.round}. Put the data and its settings "
            "back as they were, or start a new run in another folder."
        )


def require_same_arguments(given: Collection[str], folder: RunFolder) -> None:
    """`given` names the arguments of `sealfed.run` that take the place of settings."""
    if folder.resumes and set(had := given_from_python(folder.path)) != set(given):
        then, now = (", ".join(f"{p}=" for p in each) or "nothing" for each in (had, given))
        raise ConfigError(
            f"The run in {folder.path} cannot be resumed: from Python it was given {then}, and "
            f"now {now}. Call sealfed.run as at first, with resume=True."
        )
