"""SLoRA's two stages, against dense tuning under the same mask and a dense SVD."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
from helpers import same
from learning.test_language import LONG, study_of
from methods.test_lora import Federation
from tools.test_plan import assert_predicts

import sealfed
from sealfed.learning.pretrained import sparse_state
from sealfed.learning.pretrained.sparse_state import SPARSE


def settings(model, rounds=3, **sections):
    found = tiny.settings(model, "slora", rounds=rounds, **sections)
    found["method"] |= {"sparse_rounds": 2, "density": 0.1}
    return found


def dense_changes(state):
    found = {}
    for name, adapter in tiny.dense(state).items():
        values = state[name + SPARSE].numpy()
        found[name] = np.zeros(adapter.shape, np.float32)
        found[name].flat[sparse_state.mask(0, name, adapter.size, len(values))] = values
    return found


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_first_stage_tunes_the_real_weights_under_its_mask(tmp_path, kind):
    folder = tiny.save(tmp_path, kind)
    study = study_of(folder, LONG[:1])
    trainer, data, start = study.trainer, study.sites["north"].train, study.start.shared
    state = start | {
        n: 0.1 * torch.randn_like(t) for n, t in sparse_state.zeros(start, 0.1).items()
    }
    trainer.weights.load(state)
    trainer.model.eval()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        trainer.backward(data, torch.arange(1))
    own = {each.untyped_storage().data_ptr() for each in trainer.model.parameters()}
    shapes = {t.shape for t in kept if t.untyped_storage().data_ptr() not in own}

    model, changes = transformers.AutoModelForCausalLM.from_pretrained(folder), dense_changes(state)
    weights = {name: model.get_submodule(name).weight for name in changes}
    for name, change in changes.items():
        weights[name].data += torch.tensor(change.T if kind == "gpt2" else change)
        assert not {change.shape, change.T.shape} & shapes  # No dense change waits for backward.
    tokens, targets = data.batch(torch.arange(1))
    torch.nn.functional.cross_entropy(model(tokens).logits[0], targets[0]).backward()
    for name, change in changes.items():
        gradient = weights[name].grad.T if kind == "gpt2" else weights[name].grad
        found = trainer.weights.parameters[name + SPARSE].grad
        assert len(found) == round(0.1 * change.size) == np.count_nonzero(change)
        torch.testing.assert_close(found, gradient[change != 0], atol=1e-4, rtol=1e-3)


def test_the_svd_of_the_mean_change_starts_lora(llama):
    federation = Federation(settings(llama))
    summary = federation.run(0).summary
    second = federation.trainings[3:6]
    weights = [weight for _, weight, _, _ in second]
    ends = [dense_changes(end) for *_, end in second]
    [start] = (start for site, _, start, _ in federation.trainings[6:] if site == "west")
    assert not any(name.endswith(SPARSE) for name in start)
    for name, found in tiny.dense(start).items():
        u, s, vt = np.linalg.svd(np.average([end[name] for end in ends], 0, weights))
        mean, best = (u[:, : len(s)] * s) @ vt[: len(s)], np.linalg.norm(s[6:])
        assert np.linalg.norm(found - mean) == pytest.approx(best, rel=0.01)
    assert summary["clear_values"] == 0
    assert summary["global"]["loss"] < summary["base"]["loss"]


@pytest.mark.parametrize("stop", [1, 2])
def test_it_resumes_across_the_change_of_stage(llama, tmp_path, stop):
    def run(rounds, **more):
        return sealfed.run(settings(llama, rounds), sites=tiny.colour_sites(), **more)

    early = run(stop, out=tmp_path)
    assert any(change.any() for change in tiny.dense(early.tensors()).values())
    assert same(run(3, out=tmp_path, resume=True).tensors(), run(3).tensors())


def test_it_runs_under_differential_privacy_on_a_four_bit_base(llama):
    chosen = settings(llama, model_={"quantization": "nf4"}, privacy={"noise": 1.0})
    federation = Federation(chosen)
    assert federation.run(0).summary["privacy"]["epsilon"] > 0
    assert all(change.any() for change in dense_changes(federation.trainings[0][3]).values())


def test_plan_prices_both_stages(llama, tmp_path):
    rows = [row | {"site": site} for site, (rows, _) in tiny.colour_sites().items() for row in rows]
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
    data = {"path": tmp_path / "rows.csv", "site": "site"}
    assert_predicts(settings(llama, rounds=4, data=data, protection="none"))
