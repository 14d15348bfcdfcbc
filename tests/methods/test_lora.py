"""`lora` and `cka-lora` through the whole protocol, against dense SVDs of the exact mean."""

import struct

import numpy as np
import pytest
import tiny
import torch
from base.test_lowrank import flipped_qr, use_other_libraries
from helpers import Network, same

import sealfed
from sealfed import Config, ConfigError, FederationError
from sealfed.base import lowrank, wire
from sealfed.base.lowrank import Factors
from sealfed.learning.pretrained import lora_state
from sealfed.output import summary_text

METHODS = ["lora", "cka-lora"]


class Federation(Network):
    """Notes each training, and with `fake(site, start)` replaces it."""

    def __init__(self, settings, fault=None, fake=None, sites=None):
        super().__init__(Config(**settings), fault, model=None, sites=sites or tiny.colour_sites())
        study, self.trainings, self.globals = self.study, [], []
        train = study.trainer.train

        def noted(start, data, *options):
            [site] = (name for name, each in study.sites.items() if each.train is data)
            end = fake(site, start) if fake else train(start, data, *options)
            self.trainings.append((site, len(data), start, end))
            return end

        study.trainer.train = noted

    def errors(self):
        """For each round: our error, the best possible and the size of the update."""
        method, found = self.study.config.method, []
        olds = [self.study.start.shared]

        def check(line):
            new = self.sites[line["sites"][0]].state.shared
            old, squares = tiny.dense(olds.pop()), np.zeros(3)
            counted = [each[1:] for each in self.trainings if each[0] in line["sites"]]
            changes = method.name == "lora" and method.rule == "changes"
            ends = [
                (tiny.dense(start) if changes else old, tiny.dense(e)) for _, start, e in counted
            ]
            for name, ours in tiny.dense(new).items():
                each = [after[name] - before[name] for before, after in ends]
                update = np.average(each, 0, [weight for weight, _, _ in counted])
                tail = np.linalg.svd(old[name] + update, compute_uv=False)[lora_state.rank(new) :]
                squares += [np.sum(x**2) for x in (old[name] + update - ours, tail, update)]
            found.append(np.sqrt(squares))
            olds.append(new)
            self.trainings.clear()

        self.result = self.run(0, check)
        return np.array(found).T

    def assert_near_best(self):
        ours, best, update = self.errors()
        assert update.min() > 0
        assert (ours <= np.maximum(1.02 * best, 0.001 * update)).all(), (ours / best, ours / update)


def everywhere(start, b, a):
    """The same factors in the corner of every matrix."""
    return lora_state.tensors(
        {
            name: Factors(np.eye(len(f.b), len(b)) @ b, a @ np.eye(a.shape[1], f.a.shape[1]))
            for name, f in lora_state.matrices(start).items()
        }
    )


def two_equal_sites():
    return dict.fromkeys("ab", tiny.colour_sites()["north"])


@pytest.mark.parametrize("protection", ["ckks", "none"])
@pytest.mark.parametrize("method", METHODS)
def test_the_mean_is_of_products_and_not_of_factors(llama, method, protection):
    b, a = np.random.default_rng(0).normal(size=(2, 2, 2))
    e = np.eye(2)
    for pairs, expected in (
        ({"a": (e[:, :1], e[:1]), "b": (e[:, 1:], e[1:])}, e / 2),
        ({"a": (b, a), "b": (-b, -a)}, b @ a),
    ):
        settings = tiny.settings(llama, method, protection, 1)
        settings["method"]["ranks"] = 2
        fake = lambda site, start: everywhere(start, *pairs[site])  # noqa: B023, E731
        result = Federation(settings, None, fake, two_equal_sites()).run(0)
        for product in tiny.dense(result.tensors()).values():
            whole = np.zeros_like(product)
            whole[:2, :2] = expected
            np.testing.assert_allclose(product, whole, atol=1e-4)


@pytest.mark.parametrize(
    "method",
    [
        {"name": "lora"},
        {"name": "lora", "rule": "flexlora"},
        {"name": "lora", "power_iterations": 1, "oversampling": 2},
        {"name": "cka-lora"},
        {"name": "cka-lora", "quotas": False, "negotiation": False, "rsvd": False},
        {"name": "cka-lora", "hidden_columns": 0},
        {"name": "cka-lora", "hidden_columns": 99},
    ],
    ids=lambda method: " ".join(map(str, method.values())),
)
def test_trained_adapters_come_close_to_the_best_of_their_rank(llama, method):
    settings = tiny.settings(llama, rounds=3)
    settings["method"] |= method | {"ranks": [2, 6, 12]}
    Federation(settings).assert_near_best()


@pytest.mark.parametrize("method", METHODS)
def test_hundreds_of_small_rounds(tmp_path, method):
    model = tiny.save(tmp_path, num_hidden_layers=1)
    random = torch.Generator().manual_seed(0)

    def nudged(site, start):
        size = 1e-3 if any(t.any() for name, t in start.items() if "lora_B" in name) else 0.2
        return {k: t + size * torch.randn(t.shape, generator=random) for k, t in start.items()}

    settings = tiny.settings(model, method, rounds=200, eval={"rows": 0})
    settings["method"] |= {"ranks": [4, 6], "calibration_rows": 1, "power_iterations": None}
    ours, best, update = Federation(settings, None, nudged, two_equal_sites()).errors()[:, 1:]
    assert (ours <= np.maximum(1.02 * best, 0.001 * update)).all()


def test_a_small_site_does_not_erode_what_lies_beyond_its_rank(llama):
    def kept(rule):
        def once(site, start):
            first = site == "b" and not any(m.any() for m in tiny.dense(start).values())
            return everywhere(start, np.diag([8.0, 4]), np.eye(2)) if first else start

        settings = tiny.settings(llama, rounds=3)
        settings["method"] |= {"ranks": [1, 2], "rule": rule}
        result = Federation(settings, None, once, two_equal_sites()).run(0)
        return next(iter(tiny.dense(result.tensors()).values())).diagonal()[:2]

    np.testing.assert_allclose(kept("changes"), [4, 2], atol=1e-3)
    np.testing.assert_allclose(kept("flexlora"), [4, 0.5], atol=1e-3)


@pytest.mark.parametrize(("method", "upload"), [("lora", 3), ("lora", 4), ("cka-lora", 5)])
def test_a_site_that_leaves_between_two_parts_is_in_neither(llama, method, upload):
    replies = []

    def fault(network, name, message):
        if name == "west" and network.round == 1:
            replies.append(message)
            if len(replies) >= upload:
                return []
        return [network.ask(name, message)]

    federation = Federation(tiny.settings(llama, method, rounds=1) | {"min_sites": 2}, fault)
    federation.assert_near_best()
    assert federation.result.rounds[0]["absent"] == ["west"]


def with_libraries(change):
    def fault(network, name, message):
        with pytest.MonkeyPatch.context() as patch:
            if name == "south":
                change(patch)
            return [network.ask(name, message)]

    return fault


@pytest.mark.parametrize("method", METHODS)
def test_sites_on_different_linear_algebra_libraries_agree(llama, method):
    federation = Federation(tiny.settings(llama, method), with_libraries(use_other_libraries))
    federation.assert_near_best()
    assert federation.result.summary["absences"] == 0
    states = federation.result.states
    assert same(states["south"].shared, states["north"].shared)


def test_a_basis_that_differs_is_caught_and_not_summed(llama):
    def careless(patch):
        patch.setattr(lowrank, "basis", lambda columns, seed: flipped_qr(columns)[0])

    federation = Federation(tiny.settings(llama), with_libraries(careless))
    with pytest.raises(FederationError, match="different bases"):
        federation.run(0)
    assert same(federation.sites["north"].state.shared, federation.study.start.shared)


def test_lora_sends_nothing_in_clear_and_matches_its_plaintext_twin(llama):
    federation = Federation(tiny.settings(llama, rounds=3))
    summary = federation.run(0).summary
    messages = [wire.unpack(message) for message in federation.seen]
    assert {m.header["scheme"] for m in messages if m.kind == "upload"} == {"ckks"}
    assert b"proj" not in b"".join(message[:400] for message in federation.seen)
    assert summary["clear_values"] == summary["bytes_up_split"]["clear"] == 0
    twin = sealfed.run(tiny.settings(llama, "lora", "none", 3), sites=tiny.colour_sites()).summary
    assert summary["global"]["perplexity"] == pytest.approx(twin["global"]["perplexity"], rel=0.005)
    assert summary["global"]["perplexity"] < summary["base"]["perplexity"] / 2


def test_cka_lora_hides_the_agreed_columns_and_says_how_little_that_is(llama):
    marker = 12.3456

    def marked(site, start):
        return {
            k: t.index_fill(1, torch.tensor([5]), marker) if "_A" in k else t + 0.1
            for k, t in start.items()
        }

    settings = tiny.settings(llama, "cka-lora", rounds=1)
    settings["method"]["quotas"] = False
    federation = Federation(settings, None, marked)
    summary = federation.run(0).summary
    everything = b"".join(federation.seen)
    assert struct.pack("<2f", 0.1, 0.1) in everything
    assert struct.pack("<f", marker) not in everything
    # Each block has a 32×32 and an 8×32 matrix, and 3 columns of each are hidden.
    assert summary["figures"]["actual_ratio"] == summary["figures"]["nominal_ratio"] == 6 / 104
    assert summary["clear_values"] >= 3 * 6 * (104 - 6)
    assert summary["bytes_up_split"]["clear"] > 4 * 3 * 12 * (104 - 6)
    assert "94.23% of each site's update" in summary_text.readable(summary)


def test_the_ablations_change_how_many_columns_are_hidden(llama):
    def figures(**switches):
        settings = tiny.settings(llama, "cka-lora", rounds=1)
        settings["method"] |= {"hidden_columns": 8, "beta": 5.0} | switches
        return sealfed.run(settings, sites=tiny.colour_sites()).summary["figures"]

    whole, union = figures(), figures(negotiation=False)
    assert max(whole["hidden_columns"].values()) == 8
    assert whole["actual_ratio"] < whole["nominal_ratio"] == figures(quotas=False)["actual_ratio"]
    assert union["actual_ratio"] > whole["actual_ratio"]


def test_the_server_takes_no_step_in_clear_for_another_method(llama):
    federation = Federation(tiny.settings(llama))
    upload = wire.unpack(wire.pack("upload", {"scheme": "clear/svd", "topic": ""}))
    with pytest.raises(sealfed.MessageError, match="another protection"):
        federation._server._new_sum(upload)


@pytest.mark.parametrize("method", METHODS)
def test_one_seed_gives_one_adapter_and_every_site_its_cut(llama, method):
    settings = tiny.settings(llama, method) | {"fraction": 0.5}
    settings["method"]["personal_weight"] = 0
    first, second = (sealfed.run(settings, sites=tiny.colour_sites()) for _ in range(2))
    assert same(first.tensors(), second.tensors())
    for site, rank in {"north": 2, "south": 4, "west": 6}.items():
        assert same(first.tensors(site), lora_state.cut(first.tensors(), rank))


def test_a_sites_own_adapter_lies_between_the_global_one_and_what_it_trained(llama):
    settings = tiny.settings(llama)
    settings["method"]["personal_weight"] = 0.25
    federation = Federation(settings)
    result = federation.run(0)
    common = tiny.dense(result.tensors())
    for site, _, _, end in federation.trainings[-3:]:
        own, rank = result.tensors(site), lora_state.rank(end)
        assert own.keys() == end.keys()
        for name, trained in tiny.dense(end).items():
            u, s, vt = np.linalg.svd(0.75 * common[name] + 0.25 * trained)
            expected = (u[:, :rank] * s[:rank]) @ vt[:rank]
            np.testing.assert_allclose(tiny.dense(own)[name], expected, atol=1e-5)
    assert result.summary["personal"]["loss"] < result.summary["global"]["loss"]
    settings["method"]["personal_weight"] = 0
    assert same(result.tensors(), sealfed.run(settings, sites=tiny.colour_sites()).tensors())


def test_a_site_that_missed_the_last_round_takes_the_global_adapter(llama):
    settings = tiny.settings(llama, rounds=3) | {"fraction": 0.5, "min_sites": 2}
    result = sealfed.run(settings, sites=tiny.colour_sites())
    [missing] = tiny.COLOURS.keys() - set(result.rounds[-1]["sites"])
    assert any(missing in line["sites"] for line in result.rounds)
    for site, rank in {"north": 2, "south": 4, "west": 6}.items():
        is_cut = same(result.tensors(site), lora_state.cut(result.tensors(), rank))
        assert is_cut == (site == missing)


def test_local_trains_each_site_alone_at_its_own_rank(llama):
    result = sealfed.run(tiny.settings(llama, "local"), sites=tiny.colour_sites())
    assert [lora_state.rank(result.tensors(site)) for site in tiny.COLOURS] == [2, 4, 6]
    assert result.summary["global"] is None
    assert result.summary["personal"]["loss"] < result.summary["base"]["loss"]


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ([1, 2, 3, 4], "4 ranks for 3 sites"),
        ({"north": 1, "south": 2}, 'no rank for the site "west"'),
        ({"North": 1, "south": 2, "west": 2}, 'Did you mean "north"'),
        ([0], "is not a rank from 1"),
        ([], "is not a rank from 1"),
    ],
)
def test_ranks_that_do_not_fit_the_sites(llama, ranks, message):
    settings = tiny.settings(llama)
    settings["method"]["ranks"] = ranks
    with pytest.raises(ConfigError, match=message):
        sealfed.run(settings, sites=tiny.colour_sites())
