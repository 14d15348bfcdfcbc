"""A site that is far out of line finds that out itself, and real differences pass."""

import json

import pandas as pd
import pytest
import tiny
import torch
from helpers import Network, config, same, small_net
from torch import nn

import sealfed
from sealfed import ConfigError
from sealfed.base import wire
from sealfed.learning import metrics
from sealfed.learning.task import SiteIdentity
from sealfed.protocol.state import State
from sealfed.runtime.deploy import agreement
from sealfed.runtime.study import prepare


def rows(count, scale=1.0, flipped=False):
    inputs = torch.randn(count, 4)
    labels = inputs[:, 0] + inputs[:, 1] + 0.3 * torch.randn(count) > 0
    inputs[:, 2] *= scale
    return inputs, (labels ^ flipped).long()


def with_late_joiner(late, model=small_net, joins=4, **settings):
    """Site "d" is away from the opening until the round in which it `joins`."""
    torch.manual_seed(0)
    sites = {name: (rows(60), rows(100)) for name in "abc"} | {"d": (late(), None)}

    def fault(network, name, message):
        is_away = name == "d" and wire.unpack(message).header.get("round", joins) < joins
        return [] if is_away else [network.ask(name, message)]

    chosen = config(protection="none", rounds=6, **settings)
    return Network(chosen, fault, sites=sites, model=model).run(0)


@pytest.mark.parametrize("model", [small_net, lambda: nn.Linear(4, 2)])
@pytest.mark.parametrize("method", ["fedavg", "ditto"])
def test_a_late_site_in_other_units_abstains_and_says_why(method, model, caplog):
    result = with_late_joiner(lambda: rows(60, 1000), model=model, method=method)
    assert all(line["sites"] == ["a", "b", "c"] for line in result.rounds)
    alone = with_late_joiner(lambda: rows(60), model=model, method=method, joins=99)
    assert same(result.state_dict(), alone.state_dict())
    said = [record.getMessage() for record in caplog.records if "norm of" in record.getMessage()]
    assert said
    assert all(text.startswith("d ") and "data.accept_differences" in text for text in said)


def test_a_site_can_accept_its_difference():
    data = {"accept_differences": ["updates"]}
    result = with_late_joiner(lambda: rows(60, 1000), model=lambda: nn.Linear(4, 2), data=data)
    assert result.rounds[-1]["sites"] == ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    "late",
    [lambda: rows(6000), lambda: rows(2), lambda: (torch.randn(60, 4), torch.ones(60).long())],
    ids=["100 times the rows", "two rows", "one class"],
)
def test_a_late_site_that_really_differs_takes_part(late):
    assert with_late_joiner(late).rounds[-1]["sites"] == ["a", "b", "c", "d"]


def test_updates_that_cancel_are_no_yardstick():
    inputs, labels = rows(50)
    sites = {"a": ((inputs, labels), None), "b": ((inputs, 1 - labels), None)}
    result = sealfed.run(config(protection="none", rounds=15), model=nn.Linear(4, 2), sites=sites)
    assert all(len(line["sites"]) == 2 for line in result.rounds)


def test_the_yardstick_is_part_of_the_common_state(key):
    without, known = (State({}, schema="{}", yardstick=y) for y in (None, (0.1, 3.0)))
    assert State({}).with_common(known.common_bytes()) == known
    assert State({}).with_common(without.common_bytes()) == without
    assert known.digest(key.keys) != without.digest(key.keys)


def warned(caplog):
    said = [record.getMessage() for record in caplog.records]
    return [text.partition(":")[0] for text in said if "flipped" in text]


@pytest.mark.parametrize(("flipped", "tested"), [(True, 40), (False, 40), (False, 3)])
def test_a_site_with_flipped_labels_is_warned_once(flipped, tested, caplog):
    torch.manual_seed(0)
    sites = {name: (rows(80), rows(tested)) for name in "abc"}
    sites["d"] = rows(80, flipped=flipped), rows(tested, flipped=flipped)
    sealfed.run(config(protection="none", rounds=5), model=small_net, sites=sites)
    assert warned(caplog) == (["d"] if flipped else [])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_site_with_a_negated_quantity_is_warned(sign, tmp_path, caplog):
    torch.manual_seed(0)
    table = pd.DataFrame(torch.randn(800, 2).numpy(), columns=["x", "noise"])
    table["site"] = list("abcd") * 200
    table["label"] = table.x * table.site.map({"d": sign}).fillna(1) + 0.5 * table.pop("noise")
    table.to_csv(tmp_path / "rows.csv", index=False)
    data = {"path": tmp_path / "rows.csv", "site": "site"}
    sealfed.run(config(protection="none", rounds=4, data=data))
    assert warned(caplog) == (["d"] if sign < 0 else [])


def test_the_correlation_from_sums_is_pearsons():
    torch.manual_seed(0)
    targets = torch.randn(50, 1) + 2
    outputs = torch.randn(50, 1) - 0.7 * targets
    sums = metrics.error_sums(outputs, targets, True) | {"count": 50}
    expected = torch.corrcoef(torch.cat([outputs, targets], 1).T)[0, 1]
    assert metrics.correlation(sums) == pytest.approx(float(expected), abs=1e-5)


@pytest.mark.parametrize("part", ["chat_template", "vocabulary", "splitting"])
def test_a_site_with_another_tokeniser_is_told_the_difference(llama, tmp_path, part):
    other = tiny.save(tmp_path, chat=tiny.CHAT + " " if part == "chat_template" else tiny.CHAT)
    stored = json.loads((tmp_path / "tokenizer.json").read_bytes())
    if part == "vocabulary":
        tokens = stored["model"]["vocab"]
        tokens["x"], tokens["y"] = tokens["y"], tokens["x"]
    if part == "splitting":
        stored["normalizer"] = {"type": "Lowercase"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored), encoding="utf-8")

    def draft(folder):
        settings = sealfed.Config(**tiny.settings(folder))
        sites = {"north": tiny.colour_sites()["north"]}
        return prepare(settings, sites=sites, identity=SiteIdentity("north", list(tiny.COLOURS)))

    agreed = State({}, terms=json.dumps([agreement._of_settings(draft(llama)), {}]))
    with pytest.raises(ConfigError, match=f"not set up as the others are: tokenizer.{part} is"):
        agreement.require_fit(draft(other), agreed)
