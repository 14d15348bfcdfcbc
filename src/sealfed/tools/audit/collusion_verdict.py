"""What the colluders learnt, in words and tables for the terminal and the page."""

from collections.abc import Sequence

from sealfed.tools.audit import verdict
from sealfed.tools.audit.verdict import Record

PRIVATE = "collusion/ holds keys and every site's updates. Delete it when the audit is done."
UNTRIED = "No site colluded in this audit. To try that, record a simulation with audit.colluders."
NOTHING_KEPT = "collusion/ has no update of this round, so only the server alone was audited."

_MOST_NAMES, _MOST_ROWS = 5, 10


def sentences(found: Record, site: str) -> list[str]:
    """What they read of an upload, what the total tells them, and what changes of members do."""
    said = [] if found["round"] else ["No model was shared, so the opening's sums were audited."]
    said.append(_of_uploads(found))
    if total := found["total"]:
        said.append(_of_total(total, found["others"], site))
    if changes := found["member_changes"]:
        worst = max(changes, key=lambda change: change["cosine"])
        said.append(
            f"The members changed {len(changes)} time(s), and at worst the difference of two "
            f"totals ({_when(worst)}) matched the update of {worst['site']} at cosine "
            f"{worst['cosine']:.3f}. Sites can work that out without the server."
        )
    return said


def totals_leak(found: Record) -> bool:
    """Whether the totals alone gave away examples, or part of one site's update."""
    return bool(found["member_changes"] or (found["total"] and verdict.winners(found["total"])))


def tables(found: Record, site: str) -> dict[str, list[dict[str, str]]]:
    """By title. A table with nothing to show has no rows."""
    uploads = found["uploads"]
    changes = sorted(found["member_changes"], key=lambda each: -each["cosine"])
    return {
        f"The other sites' uploads as the colluders read them{_cut(uploads)}": [
            {
                "Site": each["site"],
                "Values": f"{each['values']:,}",
                "Masks": "some left" if each["masked"] else "none left",
                "Cosine with its update": f"{each['cosine']:.3f}",
                "Chance, up to": f"{each['chance']:.3f}",
            }
            for each in uploads[:_MOST_ROWS]
        ],
        f"Attacks on their reading of the upload of {site}": verdict.scores(found),
        f"Attacks on the other sites' total, against the examples of {site}": (
            verdict.scores(found["total"]) if found["total"] else []
        ),
        f"Differences of totals where the members changed{_cut(changes)}": [
            {
                "Totals": _when(each),
                "Left": _names(each["left"]),
                "Joined": _names(each["joined"]),
                "Closest site": each["site"],
                "Cosine": f"{each['cosine']:.3f}",
                "Weight lost": f"{each['weight']:,.6g}",
            }
            for each in changes[:_MOST_ROWS]
        ],
    }


def _of_uploads(found: Record) -> str:
    secrets, cosine = f"With the secrets of {_names(found['colluders'])}", found["upload_cosine"]
    if not found["leak"]:
        return (
            f"{secrets}, it read nothing of another site's upload: its best reading had cosine "
            f"{cosine:.3f} with the true update, where chance gives up to "
            f"{found['chance_cosine']:.3f}."
        )
    read = sorted({each["site"] for each in found["uploads"] if each["read"]})
    text = f"{secrets}, it read the update of {_names(read)}, at cosine {cosine:.3f}"
    if names := verdict.winners(found):
        text += f", and recovered training data by {names}"
    return f"{text}."


def _of_total(total: Record, others: Sequence[str], site: str) -> str:
    if len(others) == 1:
        return f"No secure aggregation can prevent this, since {site} was the only other member."
    text = (
        f"The colluders do learn the total of the other {len(others)} members, which has cosine "
        f"{total['site_cosine']:.3f} with the update of {site}"
    )
    if names := verdict.winners(total):
        text += f", and from it {names} recovered training data of {site}"
    return f"{text}."


def _when(change: Record) -> str:
    first, second = change["rounds"]
    return f"round {first} and its redo" if first == second else f"rounds {first} and {second}"


def _cut(rows: Sequence[Record]) -> str:
    return f" (the closest {_MOST_ROWS} of {len(rows):,})" if len(rows) > _MOST_ROWS else ""


def _names(sites: Sequence[str]) -> str:
    more = f" and {len(sites) - _MOST_NAMES} more" if len(sites) > _MOST_NAMES else ""
    return ", ".join(sites[:_MOST_NAMES]) + more
