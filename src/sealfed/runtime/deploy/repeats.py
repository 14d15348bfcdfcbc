"""Whether a folder holds the run of this same command, which a service manager may repeat."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sealfed.output.run_folder import read_json
from sealfed.output.status import stored_status
from sealfed.runtime.deploy import kits


def about(kit: str | Path, config: str | Path | None, overrides: Iterable[str]) -> dict[str, Any]:
    """For a party's summary: which study it took part in, and as whom."""
    return {
        "party": kits.owner(Path(kit)),
        "fingerprint": kits.fingerprint(Path(kit), config),
        "overrides": list(overrides),
    }


def site_has_finished(
    kit: str | Path, out: Path, config: str | Path | None, overrides: Iterable[str]
) -> bool:
    summary = out / "summary.json"
    return summary.exists() and about(kit, config, overrides).items() <= read_json(summary).items()


def server_goes_on(out: Path, fingerprint: str) -> bool:
    """A run under another roster or study goes on only if that is asked for."""
    has_progress = any(out.glob("checkpoint/*.json"))
    return not has_progress or stored_status(out).get("fingerprint", fingerprint) == fingerprint
