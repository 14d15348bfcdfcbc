"""A plan in words."""

from collections.abc import Mapping
from typing import Any

from rich.filesize import decimal

from sealfed.base.wording import listed
from sealfed.output import summary_text

Plan = Mapping[str, Any]


def overview(plan: Plan) -> summary_text.Rows:
    sizes = plan["sites"].values()
    if is_exact := plan["data"]["is_exact"]:
        yield "Study", f"{plan['model'] or plan['method']}, by exact sums"
    else:
        yield "Study", f"{plan['method']} on {plan['model']}, {plan['rounds']} rounds"
    yield (
        "Sites",
        f"{len(sizes):,} of {min(sizes):,} to {max(sizes):,} examples: {listed(plan['sites'], 8)}",
    )
    yield "Smallest sum", f"{plan['min_sites']} sites (min_sites)"
    if plan["warning"]:
        yield "Warning", plan["warning"]
    yield from summary_text.of_data(plan["data"])
    yield from summary_text.of_disclosed(plan["disclosed"])
    clear = f", of which {plan['clear_values']:,} go in clear" * bool(plan["clear_values"])
    if not is_exact:
        yield "Values shared", f"{plan['shared_values']:,} a site and round{clear}"
    if size := plan["language"]:
        source = ", sized from its config alone" * size["from_config_alone"]
        yield "Model", f"{size['parameters']:,} parameters{source}"
        parts = ", ".join(
            f"{part} {decimal(size[part])}" for part in ("weights", "adapter", "activations")
        )
        yield (
            "Training memory",
            f"about {decimal(size['memory'])} at {size['tokens']} tokens a row: {parts}",
        )


def protections(plan: Plan) -> list[dict[str, str]]:
    return [
        {
            "Protection": f"{each['name']} {tuple(each.get('primes', ())) or ''}".strip()
            + " *" * each["configured"],
            "A round": decimal(each["bytes_a_round"]),
            "Run, up": decimal(each["bytes_up"]),
            "Run, down": decimal(each["bytes_down"]),
            "Time": _duration(each["seconds"]),
            "Wire": _duration(each["seconds_on_the_wire"]),
            "Error": "none" if plan["data"]["is_exact"] else _error(each),
            "Security": f"{each['security_bits']} bits" if each["security_bits"] else "none",
        }
        for each in plan["protections"]
    ]


def notes(plan: Plan) -> list[str]:
    rounds: dict[str, float] = {}
    for each in plan["protections"]:
        rounds.setdefault(each["name"], each["seconds_a_round"])
    deployed = ", ".join(f"{_duration(seconds)} under {name}" for name, seconds in rounds.items())
    found = [
        f"* as configured. Time is an estimate for this machine, with {plan['workers']} worker(s).",
        f"Wire is the time that the bytes take at {plan['bandwidth']:g} Mbit/s through the server.",
        f"Deployed, with {plan['latency']:g} ms of latency and {plan['loss']:g}% loss, a round "
        f"takes {deployed}.",
    ]
    if plan["data"]["is_exact"]:
        return [*found, "Nearly all the sums are in the opening and closing rounds."]
    found.append(
        "The error of ckks is a share of each update, and that of ckks-classic is for each value."
    )
    classics = [each for each in plan["protections"] if "primes" in each]
    best = next((each["primes"] for each in classics if each["recommended"]), None)
    advice = f"the smallest are outer = {best[0]}, inner = {best[1]}" if best else "there are none"
    return found + [
        f"Of ckks-classic's primes with an error under {plan['tolerance']:g}, {advice}."
    ] * bool(classics)


def _error(protection: Plan) -> str:
    if "relative_error" in protection:
        return f"{100 * protection['relative_error']:.1g}%"
    return f"{protection['l1_error']:.1e}" if "l1_error" in protection else "none"


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
