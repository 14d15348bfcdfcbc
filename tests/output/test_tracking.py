"""TensorBoard and MLflow, read back with their own readers, and a result in a notebook."""

import os
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
from helpers import blobs, config, small_net
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.util.tensor_util import make_ndarray

import sealfed
from sealfed.output import tracking
from sealfed.runtime.deploy.kits import Kit

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(log, rounds=2, **more):
    settings = config(protection="none", rounds=rounds, log=log, train={"workers": 1})
    return sealfed.run(settings, model=small_net, sites=blobs(), **{"out": "run"} | more)


def curve(name):
    events = (e for f in Path("run").rglob("*tfevents*") for e in EventFileLoader(str(f)).Load())
    values = ((event.step, value) for event in events for value in event.summary.value)
    return [(step, float(make_ndarray(v.tensor))) for step, v in values if v.tag == name]


def stop_at_two(line):
    if line["round"] == 2:
        raise KeyboardInterrupt


def test_the_logs_of_a_resumed_run_have_each_round_once(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///other.db")
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    log = {"tensorboard": True, "mlflow": "my logs? 100%41"}
    own = {"metrics": lambda outputs, targets: {"../top@1": outputs.argmax(1) == targets}}
    with pytest.raises(KeyboardInterrupt):
        run(log, 3, on_round=stop_at_two, **own)
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
    from mlflow import MlflowClient

    client = MlflowClient(tracking._address(Path(log["mlflow"]).resolve()))
    experiment = client.get_experiment_by_name("sealfed").experiment_id
    assert [each.info.status for each in client.search_runs([experiment])] == ["FAILED"]
    assert len(curve("global/loss")) == 2

    result = run(log, 3, resume=True, **own)
    losses = [(line["round"], line["global"]["loss"]) for line in result.rounds]
    assert curve("global/loss") == [(step, pytest.approx(loss)) for step, loss in losses]
    [logged] = client.search_runs([experiment])
    history = client.get_metric_history(logged.info.run_id, "global/loss")
    assert sorted((point.step, point.value) for point in history) == losses
    assert (logged.info.status, logged.data.params["method.name"]) == ("FINISHED", "fedavg")
    accuracy = result.summary["global"]["accuracy"]
    assert logged.data.metrics["final/global/___top_1"] == pytest.approx(accuracy)
    assert {each.name for each in Path().iterdir()} == {"run", log["mlflow"]}
    assert Path(log["mlflow"], "mlflow.db").exists()

    run({"mlflow": log["mlflow"]}, 1, overwrite=True)
    assert not curve("global/loss") and len(client.search_runs([experiment])) == 2


def test_a_log_that_cannot_be_kept_is_refused_at_the_start(monkeypatch):
    with pytest.raises(sealfed.ConfigError, match="name a folder"):
        sealfed.Config.load(None, ["log.mlflow=http://127.0.0.1:5000"])
    with pytest.raises(sealfed.ConfigError, match="pass out="):
        run({"tensorboard": True}, out=None)
    Path("file").touch()
    with pytest.raises(sealfed.ConfigError, match="Choose another folder"):
        run({"mlflow": "file"})
    monkeypatch.setattr(tracking, "find_spec", lambda name: None)
    with pytest.raises(sealfed.ConfigError, match=r"pip install '\.\[tensorboard\]'"):
        run({"tensorboard": True})
    assert not Path("run").exists()


def test_a_log_that_fails_later_does_not_stop_the_run(monkeypatch, caplog):
    monkeypatch.setattr(tracking._TensorBoard, "add", lambda *_: 1 / 0)
    assert len(run({"tensorboard": True}).rounds) == 2
    assert caplog.text.count("goes on without TensorBoard") == 1


def test_a_site_chooses_its_own_logs():
    sealfed.provision({"log": {"mlflow": "theirs"}}, ["a", "b", "c"], "127.0.0.1:9000", "kits")
    assert "theirs" not in Path("kits/a/config.toml").read_text()
    kit = Kit.open("kits/a", "site")
    with Path("kits/a/config.toml").open("a") as file:
        file.write('[log]\nmlflow = "theirs"\n')
    settings = kit.config(None, ["log.tensorboard=true"])
    assert (settings.log.mlflow, settings.log.tensorboard) == (None, True)


def test_a_result_is_a_table_of_text_and_a_frame_of_rounds():
    name = "<script>$x$ & y"
    table = pd.DataFrame({name: range(60), "label": [0, 1] * 30})
    settings = config(protection="none", train={"workers": 1})
    result = sealfed.run(settings, sites=dict.fromkeys("abc", (table, table)))
    page = ElementTree.fromstring(result._repr_html_())
    assert {each.tag for each in page.iter()} == {"div", "table", "tr", "th", "td"}
    assert name in dict((cell.text for cell in row) for row in page.iter("tr"))["Inputs"]
    frame = result.to_dataframe()
    assert list(frame.index) == [1, 2] and frame.at[2, "sites"] == ["a", "b", "c"]
    assert frame["global.loss"].tolist() == [line["global"]["loss"] for line in result.rounds]
