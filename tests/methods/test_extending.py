"""A new method, kind of task or protection is one file, and one line that lists it."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sealfed
from sealfed import Config
from sealfed.config import registry

METHOD = """
from sealfed.config.method_settings import MethodSettings
from sealfed.methods.base import Method


class Settings(MethodSettings):
    stride: float = 0.5


def partway(site):
    mean = yield from site.average(site.train(site.shared))
    site.shared = {k: old.lerp(mean[k], site.settings.stride) for k, old in site.shared.items()}


METHOD = Method(partway, settings=Settings)
"""

TASK = """
from sealfed.learning.task import PreparedTask, Setup, Task


class LinearTask(Task):
    models = ("line",)
    defaults = {"train": {"lr": 0.5}}

    def prepare(self, config, inputs):
        return PreparedTask(config, self.load_data(config, inputs), build)

    def predict(self, model, config, table):
        import pandas as pd
        from safetensors.numpy import load_file

        state, scale = load_file(model.folder / "model.safetensors"), model.card["scaling"]
        inputs = (table[["x"]].to_numpy(float) - scale["mean"]) / scale["std"]
        best = (inputs @ state["weight"].T + state["bias"]).argmax(1)
        return pd.DataFrame({"prediction": [model.schema.labels[each] for each in best]})


def build(config, schema):
    from torch import nn

    from sealfed.learning.supervised import Supervised

    return Setup(config, Supervised(nn.Linear(1, schema.classes), config.train, None, schema))


TASK = LinearTask()
"""

PROTECTION = """
from sealfed.protection.plaintext import Plaintext


class Postcard(Plaintext):
    leaks = "whatever is on the card"


PROTECTION = Postcard
"""

STUDY = """
rounds = 3
data = {path = "rows.csv", site = "site"}
model.name = "line"
method = {name = "partway", stride = 1.0}
protection.name = "postcard"
"""

USE = """
import json, sealfed

if __name__ == "__main__":
    found = {"run": sealfed.run("study.toml", out="run", record=True).summary}
    found["predict"] = sealfed.predict("run", "rows.csv")["prediction"].tolist()
    found["plan"] = sealfed.plan("study.toml")
    found["audit"] = sealfed.audit("run")
    found["sweep"] = sealfed.sweep("study.toml", "sweep", vary=["method.stride=0.0,1.0"], jobs=1)
    print(json.dumps(found))
"""


def test_a_listed_method_task_and_protection_work_in_every_tool(tmp_path):
    package = shutil.copytree(Path(sealfed.__file__).parent, tmp_path / "src/sealfed")
    (package / "methods/partway.py").write_text(METHOD)
    (package / "learning/line.py").write_text(TASK)
    with (package / "config/registry.py").open("a") as file:
        file.write('METHODS["partway"] = "sealfed.methods.partway"\n')
        file.write('TASKS.append("sealfed.learning.line")\n')
    (package / "protection/postcard.py").write_text(PROTECTION)
    with (package / "config/protections.py").open("a") as file:
        file.write('PROTECTIONS["postcard"] = "sealfed.protection.postcard"\n')
    labels = [row % 2 for row in range(90)]
    rows = [f"{10 * label + n % 7},{label},{'abc'[n // 30]}" for n, label in enumerate(labels)]
    (tmp_path / "rows.csv").write_text("\n".join(["x,label,site", *rows]))
    (tmp_path / "study.toml").write_text(STUDY)
    (tmp_path / "use.py").write_text(USE)

    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    printed = subprocess.check_output([sys.executable, "use.py"], cwd=tmp_path, env=environment)
    found = json.loads(printed.splitlines()[-1])

    assert (found["run"]["method"], found["run"]["global"]["accuracy"]) == ("partway", 1)
    assert found["predict"] == labels
    assert (found["plan"]["model"], found["plan"]["shared_values"]) == ("line", 4)
    assert found["audit"]["attacks"] == [] and found["audit"]["readable_values"] > 0
    losses = {row["method.stride"]: row["global.loss"] for row in found["sweep"]}
    assert losses[1.0] == pytest.approx(found["run"]["global"]["loss"])
    assert losses[0.0] > 2 * losses[1.0]
    assert "lr = 0.5" in (tmp_path / "run/config.toml").read_text()
    assert [each["name"] for each in found["plan"]["protections"] if each["configured"]] == [
        "postcard"
    ]
    report = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert "partway" in report and "whatever is on the card" in report


def test_checking_a_config_imports_every_method_and_task_but_nothing_heavy():
    code = (
        "import sys, sealfed; from sealfed.config import compatibility; sealfed.provision; "
        "config = sealfed.Config(model={'name': 'a/b'}, method={'name': 'cka-lora'}); "
        "compatibility.for_server(config).to_toml(); print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded >= {*registry.METHODS.values(), *registry.TASKS}
    assert not loaded & {"torch", "pandas", "transformers", "scipy"}


def test_no_key_is_declared_by_two_methods_and_any_is_accepted_under_every_name():
    classes = {each for m in registry.methods().values() for each in m.settings.__mro__[:-3]}
    keys = [key for each in classes for key in vars(each).get("__annotations__", ())]
    assert sorted(keys) == sorted(type(Config().method).model_fields)
    config = Config(method={"name": "fedavg", "lambda": 0.5, "ranks": 4})
    assert (config.method.lambda_, config.method.ranks) == (0.5, [4])
    # A sweep names a run by this, and sends the config to another process.
    changed = {"method": {"name": "fedavg", "lambda": 0.5, "ranks": [4]}}
    assert pickle.loads(pickle.dumps(config)).model_dump(exclude_defaults=True) == changed
