"""How many sites are in each sum, what a run says of that, and whose model is the global one."""

import pytest
import torch
from helpers import blobs, config, same, small_net
from safetensors.torch import load_file

import sealfed
from sealfed import ConfigError, FederationError
from sealfed.data.file_data import FileData
from sealfed.output import summary_text
from sealfed.output.checkpoints import Checkpoints
from sealfed.runtime.site_host import common_state
from sealfed.tools.plan import plan_text

EXPOSED = "each can work out the other"


def run(names, method=None, out=None, **settings):
    chosen = config(**{"protection": "none"} | settings)
    return sealfed.run(chosen, model=small_net, sites=blobs(names), method=method, out=out)


def without(absent):
    def method(site):
        if site.name in absent and site.round == 2:
            raise MemoryError
        site.shared = yield from site.average(site.train(site.shared))

    return method


@pytest.mark.parametrize(("names", "least"), [("ab", 2), ("abc", 3), ("abcdefg", 3)])
def test_a_sum_has_three_sites_wherever_there_are_three(tmp_path, caplog, names, least):
    result = run(names, out=tmp_path, fraction=0.1)
    assert result.config.min_sites == sealfed.Config.load(tmp_path / "config.toml").min_sites
    assert (result.config.min_sites, result.summary["smallest_sum"]) == (least, least)
    assert result.summary["sites"] == len(names)
    told = [caplog.text, *((tmp_path / f).read_text() for f in ("summary.json", "report.html"))]
    assert [EXPOSED in text for text in told] == [least == 2] * 3


def test_a_min_sites_that_is_set_is_not_lowered():
    with pytest.raises(ConfigError, match="min_sites is 3"):
        run("ab", min_sites=3)


def test_two_of_four_sites_are_too_few_unless_allowed(caplog):
    with pytest.raises(FederationError, match="2 of 4 sites took part, and min_sites is 3"):
        run("abcd", without("cd"))
    assert EXPOSED not in caplog.text
    result = run("abcd", without("cd"), min_sites=2)
    assert [(line["sum_sizes"], line["absences"]) for line in result.rounds] == [
        ([4, 4], 0),
        ([2, 2], 2),
    ]
    assert [result.summary[key] for key in ("sites", "smallest_sum", "absences")] == [4, 2, 2]
    assert EXPOSED in caplog.text
    assert EXPOSED in dict(summary_text.of_run(result.summary))["Warning"]


@pytest.mark.parametrize("names", ["ab", "abc"])
def test_a_method_that_forgets_to_average_has_no_global_model(tmp_path, names):
    def forgets(site):
        trained = site.train(site.shared)
        site.shared = (yield from site.average(trained)) if site.round == 1 else trained

    with pytest.raises(FederationError, match="Round 2 stopped: there is no global model"):
        run(names, forgets, tmp_path)
    kept = load_file(tmp_path / "global/model.safetensors")
    assert same(kept, run(names, rounds=1).state_dict())


def test_the_global_model_is_the_majoritys_and_not_the_first_sites(tmp_path):
    def finish(site):
        if site.name == "a":
            site.shared = {name: torch.zeros_like(t) for name, t in site.shared.items()}

    def strays(site):
        site.shared = yield from site.average(site.train(site.shared))
        finish(site)

    result, right = run("abc", sealfed.Method(strays, finish=finish), tmp_path), run("abc")
    assert same(result.state_dict(), right.state_dict())
    stored = common_state(Checkpoints(tmp_path / "checkpoint").latest())
    assert same(stored.shared, right.tensors())


@pytest.mark.parametrize(("sites", "least"), [(2, 2), (4, 3)])
def test_a_plan_has_min_sites_and_every_value_that_would_leave(monkeypatch, sites, least):
    wards = [f"ward {number}" for number in range(30)]
    monkeypatch.setattr(FileData, "disclosed", lambda self: {"ward": [*wards, "\x1b[2J"]})
    plan = sealfed.plan(sealfed.Config.load(None, [f"data.sites={sites}", "rounds=1"]))
    shown = "\n".join(text for _, text in plan_text.overview(plan))
    assert (plan["min_sites"], EXPOSED in shown) == (least, least == 2)
    assert plan["disclosed"]["ward"][:30] == wards
    assert all(repr(ward) in shown for ward in wards) and "\x1b" not in shown
