"""The page that `join --check` prints: what a site agrees to by joining a study."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sealfed import __version__
from sealfed.config.settings import Config
from sealfed.output import summary_text
from sealfed.output.run_log import MEMBERS_CHANGE, SUM_OF_TWO
from sealfed.runtime.deploy import fingerprints
from sealfed.runtime.deploy.identities import SERVER
from sealfed.runtime.deploy.kits import Kit
from sealfed.runtime.deploy.policy import Policy

WIDTH = 100  # So that a digest stays on one line.
CLOSING = (
    "This site is ready to join. First compare the fingerprint with the other sites, as by phone."
    "\n\nAgreed by: ______________________________    Date: ______________"
)

_MEMBERS = {
    "wait": "Fixed: if a site is missing, the others wait for it.",
    "continue": f"The run goes on without a missing site. {MEMBERS_CHANGE}",
}
_COLLUSION = {
    True: "together learn only the total over the remaining sites, if two or more remain",
    False: "together could read this site's updates, even with the help of only one site",
}


def terms(
    kit: Kit,
    fingerprint: str,
    config: Config,
    overrides: Sequence[str],
    policy: Policy,
    code: Mapping[Path, str],
) -> dict[str, Any]:
    """All of the page that is known before any data is read or any code is run."""
    selective = bool(config.method.traits.clear_steps)
    sent = {"protection": config.protection.name, "selective": selective, "clear_values": None}
    return {
        "site": kit.name,
        "release": __version__,
        "server": kit.address,
        "fingerprint": fingerprint,
        "cards": {name: fingerprints.of_cards([kit.cards[name]]) for name in (SERVER, *kit.sites)},
        "key_in_kit": kit.keys.file.parent.resolve() == kit.folder.resolve(),
        "protection": config.protection.name,
        "server_could_read": summary_text.readable(sent),
        "resists_collusion": config.protection.chosen.has_masks and not selective,
        "absence": config.deploy.absence,
        "min_sites": max(config.min_sites, policy.min_sites),
        "method": config.method.name,
        "model": config.model.name,
        "rounds": config.rounds,
        "privacy": config.privacy.model_dump() if config.privacy.on else None,
        "code": {str(file): digest for file, digest in code.items()},
        "overrides": list(overrides),
        "policy": policy.model_dump(exclude_unset=True),
    }


def page(found: Mapping[str, Any]) -> summary_text.Rows:
    """From what `check` returns."""
    yield "Site", f"{found['site']}, with sealfed {found['release']}"
    yield "Server", found["server"]
    yield "Fingerprint", found["fingerprint"]
    for index, (name, digest) in enumerate(found["cards"].items()):
        yield "" if index else "Cards", f"{digest}  {name}"
    if found["key_in_kit"]:
        yield "Warning", "This site's key is in its kit. Whoever made the kit could pose as it."
    yield "Protection", found["protection"]
    yield "Server could read", found["server_could_read"]
    yield "Server and sites", _COLLUSION[found["resists_collusion"]]
    yield "Other sites learn", f"each total, over at least {found['min_sites']} sites"
    if found["min_sites"] == 2:
        yield "Warning", SUM_OF_TWO
    yield "Members", _MEMBERS[found["absence"]]
    model = f" on {found['model']}" if found["model"] else ""
    yield "Method", f"{found['method']}{model}, {found['rounds']} rounds"
    yield "Privacy", _privacy(found["privacy"])
    for file, digest in found["code"].items():
        yield "Code", f"{file}, with the SHA-256"
        yield "", digest
    if not found["code"]:
        yield "Code", "none but sealfed's own"
    for override in found["overrides"]:
        yield "Set at this site", override
    limits = ", ".join(f"{key} = {value}" for key, value in found["policy"].items())
    yield "Policy", limits or "none, so the default limits apply"
    if "used" in found:
        yield from summary_text.of_data(
            found, most_columns=len(found["used"]) + len(found["unused"])
        )


def _privacy(privacy: Mapping[str, Any] | None) -> str:
    if privacy is None:
        return "no differential privacy: the model itself may reveal something of its rows"
    if privacy["epsilon"] is None:
        return f"DP-SGD with a noise multiplier of {privacy['noise']:g}, and no limit on ε"
    return (
        f"differential privacy, with ε at most {privacy['epsilon']:g} at δ = {privacy['delta']:g}"
    )
