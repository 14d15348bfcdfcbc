"""Simulated sites in worker processes give what they give in one."""

import multiprocessing
import os
import subprocess
import sys

import pytest
import tiny
import torch
from helpers import blobs, config, same, small_net

import sealfed
from sealfed import FederationError, SealfedError
from sealfed.runtime.simulation import workers

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def run(workers, name="ditto", protection="ckks", rounds=3, privacy=None, **options):
    settings = config(
        name, protection, rounds, fraction=0.8, train={"workers": workers}, privacy=privacy or {}
    )
    return sealfed.run(settings, model=small_net, sites=blobs("abcde"), **options)


@pytest.mark.parametrize(("method", "protection"), [("ditto", "ckks"), ("fedper", "none")])
def test_the_number_of_workers_changes_nothing(method, protection):
    others = set(multiprocessing.active_children())
    one, three = run(1, method, protection), run(3, method, protection)
    assert all(same(one.tensors(site), three.tensors(site)) for site in "abcde")
    assert one.site_scores == three.site_scores
    for key in ("global", "personal", "shared_values"):
        assert one.summary[key] == three.summary[key]
    assert set(multiprocessing.active_children()) <= others


def test_workers_need_no_fork(monkeypatch, tmp_path):
    monkeypatch.setattr(workers, "_can_fork", lambda: False)

    def ditto_somewhere(site):
        yield from sealfed.methods.ditto.ditto(site)
        site.figures["process"] = os.getpid()

    one, two = (run(n, method=ditto_somewhere, out=tmp_path / str(n)) for n in (1, 2))
    assert all(same(one.tensors(site), two.tensors(site)) for site in "abcde")
    assert one.summary["figures"]["process"] == os.getpid() != two.summary["figures"]["process"]
    assert one.summary["bytes_up"] == two.summary["bytes_up"]


def test_nor_for_a_language_model(llama):
    one, two = (
        sealfed.run(
            tiny.settings(llama, "cka-lora", train={"workers": n}), sites=tiny.colour_sites()
        )
        for n in (1, 2)
    )
    assert same(one.tensors(), two.tensors())
    assert one.summary["figures"] == two.summary["figures"]


def test_a_run_is_resumed_with_other_workers(tmp_path):
    run(2, rounds=2, out=tmp_path)
    assert same(run(3, out=tmp_path, resume=True).tensors("c"), run(1).tensors("c"))


def test_privacy_that_workers_spend_is_counted():
    one, two = (run(n, privacy={"noise": 1.0}).summary["privacy"] for n in (1, 2))
    assert one == two


def where(site):
    site.personal = {"process": torch.tensor(os.getpid())}


def processes(result):
    return {state.personal["process"].item() for state in result.states.values()}


def test_workers_are_other_processes_and_a_users_code_gets_none_unasked(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(workers, "_WORTH_A_FORK", 0)
    assert len(processes(run(2, method=where)) - {os.getpid()}) == 2
    assert processes(run(None, method=where)) == {os.getpid()}


def test_a_failure_in_a_worker_is_told_at_home(caplog):
    with pytest.raises(FederationError, match="At a: ZeroDivisionError"):
        run(2, method=lambda site: 1 / 0)
    assert "a abstains from this round" in caplog.text


def test_a_worker_that_dies_stops_the_run_with_a_reason():
    with pytest.raises(SealfedError, match="A worker process died"):
        run(2, method=lambda site: os._exit(1))


def test_a_worker_ends_with_its_parent_even_where_getppid_never_changes(tmp_path):
    (tmp_path / "parent.py").write_text(
        "import multiprocessing, os, time\n"
        "from sealfed.base import parallel\n"
        "def work():\n"
        "    os.getppid = lambda: 1\n"
        "    parallel.end_with_parent()\n"
        "    print('started', flush=True)\n"
        "    time.sleep(60)\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=work).start()\n"
    )
    parent = subprocess.Popen([sys.executable, tmp_path / "parent.py"], stdout=subprocess.PIPE)
    assert parent.stdout.readline() == b"started\n"
    parent.kill()
    # The pipe closes only when the worker, which shares it, has gone too.
    assert parent.communicate(timeout=20)[0] == b""
