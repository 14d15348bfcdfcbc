"""A run's scores in words: whose rows they are from, what each site gains, and what to doubt."""

from collections.abc import Iterator, Mapping
from typing import Any

from sealfed.base.wording import listed
from sealfed.output import scores

Record = Mapping[str, Any]

FEDERATED = {"global": "Global model", "personal": "Personal models"}
AT_A_SITE = {"alone": "Alone", "global": "Global model", "personal": "Personal model"}
_KEPT = {"alone": "model trained alone", "global": "global model", "personal": "personal model"}
_MOST_LINES = 12


def of_scores(summary: Record) -> Iterator[tuple[str, str]]:
    """The federation's scores, and for a deployed site its own beside them."""
    own = summary.get("own")
    where = ", all sites" if own else ""
    if summary.get("scored_by"):
        yield "Scored by", source(summary)
    for kind, title in FEDERATED.items():
        yield title + where, scores.line(summary[kind])
    for kind, title in AT_A_SITE.items():
        if own and own.get(kind):
            yield f"{title}, this site", scores.line(own[kind])
    folds = {} if summary.get("scored_by") else summary.get("cross_validation") or {}
    for kind in filter(folds.get, FEDERATED):
        yield f"{folds['folds']} folds, {kind}{where}", scores.line(folds[kind])
    if summary.get("best_round"):
        yield "Best round", f"{summary['best_round']} of {summary['rounds']}, which is kept"
    if own and own.get("kept"):
        yield "This site keeps", f"the {_KEPT[own['kept']]}"
    left_out = summary.get("leave_one_site_out") or {}
    for name, found in list(left_out.items())[:_MOST_LINES]:
        yield "Left out", f"{name}: {_leading(found)}"
    if len(left_out) > _MOST_LINES:
        yield "Left out", f"{len(left_out) - _MOST_LINES} more sites are in summary.json"
    for caution in cautions(summary):
        yield "Caution", caution


def _leading(found: Record | None) -> str:
    name = scores.headline((found or {}).get)
    figure = scores.with_interval(found, name)
    return f"{scores.in_a_sentence(name)} {figure}" if figure else "no score"


def source(summary: Record) -> str:
    """Which rows the `global` and `personal` scores are from."""
    if summary.get("scored_by"):
        return f"{summary['cross_validation']['folds']}-fold cross-validation"
    return "the test rows"


def cautions(summary: Record) -> Iterator[str]:
    """Reasons to doubt the scores."""
    verdicts = {kind: scores.verdict(summary.get(kind)) for kind in FEDERATED}
    if verdicts["global"]:
        yield f"The global model is {verdicts['global']}."
    elif verdicts["personal"]:
        yield f"A personal model, over all sites' rows, is {verdicts['personal']}."
    if (least := summary.get("least_loss")) and not summary.get("best_round"):
        yield (
            f"The test loss was least in round {least['round']} ({least['loss']:.3g}), and rose to "
            f"{least['last']:.3g}. Train for fewer rounds, or where eval.validation_share is "
            "available, set it to 0.15 to keep the best round."
        )
    if summary.get("class_weights"):
        yield (
            "train.class_weights inflates the predicted risks of the classes that it favours. "
            "They still rank rows, but do not report them as probabilities."
        )


def giveaways(data: Record) -> str | None:
    """A caution about the inputs that predict the label too well on their own."""
    if not (found := data.get("giveaways")):
        return None
    [(name, best), *_] = found.items()
    [figure] = (f"{scores.in_a_sentence(key)} {value:.2f}" for key, value in best.items())
    others = f" The same goes for {listed(list(found)[1:], 4)}." if len(found) > 1 else ""
    return (
        f'"{name}" alone nearly gives away the label ({figure}).{others} An input that is known '
        "only after the outcome, such as follow-up time, makes the scores too good. Name any "
        "such in data.ignore."
    )


def gains(sites: Mapping[str, Record], name: str) -> str | None:
    """How the model that each site ends with compares with the one that it trains alone."""
    pairs = [(own.get("personal") or own.get("global"), own.get("alone")) for own in sites.values()]
    values = [(a[name], b[name]) for a, b in pairs if a and b and None not in (a[name], b[name])]
    if not values:
        return None
    better = sum(scores.beats(name, joined, alone) for joined, alone in values)
    worse = sum(scores.beats(name, alone, joined) for joined, alone in values)
    start = f"By {scores.in_a_sentence(name)}, the model that"
    if len(sites) == 1:
        how = "better than" if better else "worse than" if worse else "as good as"
        return f"{start} this site ends with is {how} the one that it trains alone."
    rest = (
        f" The other {len(sites) - len(values)} lack that score."
        if len(values) < len(sites)
        else ""
    )
    return (
        f"{start} a site ends with is better than the one that it trains alone at {better} of "
        f"{len(values)} sites, and worse at {worse}.{rest}"
    )
