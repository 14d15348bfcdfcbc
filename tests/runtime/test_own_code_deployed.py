"""Users' own code in a deployment, on loopback."""

import json
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from helpers import blobs, same
from safetensors.torch import load_file
from test_deployment import SITES, free_address
from torch import nn

import sealfed

EXAMPLES = Path(__file__).parents[2] / "examples"
QUICK = {"rounds": 2, "method": {"name": "fedavg"}, "min_sites": 2}
QUICK["deploy"] = {"return_wait": 0, "silence": 2, "start_wait": 10}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_segmentation_example_deploys_as_it_simulates():
    Path("study").mkdir()
    for name in ("segmentation.py", "segmentation.toml"):
        shutil.copy(EXAMPLES / name, "study")
    runpy.run_path("study/segmentation.py", run_name="__main__")
    simulated = sealfed.run("study/segmentation.toml")
    sealfed.provision("study/segmentation.toml", SITES, free_address(), "kits")
    Path("study/segmentation.py").unlink()
    assert len(list(Path("kits/north").glob("*.py"))) == 1
    assert not list(Path("kits/server").glob("*.py"))

    # Each site needs a process, since threads would share the generator that augments.
    with ExitStack() as stack:
        for site in SITES:
            command = ["join", f"kits/{site}", "--data", f"study/scans/{site}", "--out", site]
            process = stack.enter_context(
                subprocess.Popen([sys.executable, "-m", "sealfed", *command])
            )
            stack.callback(process.kill)
            stack.callback(process.wait, 120)
        sealfed.serve("kits/server", "server", overrides=["deploy.start_wait=120"])
    dice = json.loads(Path("west/summary.json").read_text())["global"]["dice"]
    assert dice == pytest.approx(simulated.summary["global"]["dice"], abs=0.005) and dice > 0.7
    deployed = load_file("west/global/model.safetensors")
    torch.testing.assert_close(deployed, dict(simulated.state_dict()), atol=0.01, rtol=0)


def federate(data, own, **common):
    """Each site's future. `own` has any arguments that a site gives in place of the common ones."""
    sealfed.provision(QUICK, SITES, free_address(), "kits")
    with ThreadPoolExecutor(4) as threads:
        threads.submit(sealfed.serve, "kits/server", "server")
        return {
            site: threads.submit(
                sealfed.join, f"kits/{site}", data[site], site, **common | own.get(site, {})
            )
            for site in SITES
        }


def test_join_takes_objects_and_sites_agree_on_the_number_of_classes():
    data, rounds = blobs(SITES), []
    data["west"][0][1][:3] = 2
    ended = federate(
        data,
        {"north": {"on_round": rounds.append, "overrides": ["log.tensorboard=true"]}},
        loss=nn.CrossEntropyLoss(label_smoothing=0.1),
        metrics=lambda outputs, targets: {"width": [outputs.shape[1]] * len(targets)},
    )
    assert same(ended["north"].result().state_dict(), ended["west"].result().state_dict())
    assert [line["global"]["width"] for line in rounds] == [pytest.approx(3)] * 2
    [events] = Path().rglob("*tfevents*")
    assert events.parts[0] == "north" and b"final/own/global/width" in events.read_bytes()


def test_sites_whose_modules_start_differently_end_with_one_model():
    ended = federate(blobs(SITES), {site: {"model": nn.Linear(4, 2)} for site in SITES})
    assert same(ended["north"].result().state_dict(), ended["west"].result().state_dict())
    assert ended["west"].result().summary["absences"] == 0


def test_a_site_with_another_loss_is_told():
    odd = {"west": {"loss": nn.CrossEntropyLoss(label_smoothing=0.2)}}
    ended = federate(blobs(SITES), odd, loss=nn.CrossEntropyLoss())
    with pytest.raises(sealfed.ConfigError, match="the code of loss="):
        ended["west"].result()


def test_scaffold_with_a_server_optimiser_deploys_from_each_sites_copy_of_a_warm_start():
    data = blobs(SITES)
    sealfed.run(QUICK, sites=data, out="earlier")
    own = {
        site: {"overrides": [f"model.warm_start={shutil.copytree('earlier/global', f'{site}-0')}"]}
        for site in SITES
    }
    changes = ["method.name=scaffold", "method.server_optimizer=momentum", "train.batch_size=100"]
    settings = sealfed.Config.changed(QUICK, [*changes, "model.warm_start=earlier"])
    simulated = sealfed.run(settings, sites=data)
    for given in own.values():
        given["overrides"] += changes
    deployed = federate(data, own)["west"].result()
    torch.testing.assert_close(deployed.state_dict(), simulated.state_dict(), atol=1e-3, rtol=0)
