import pytest

from sealfed import Config, ConfigError


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("round=3", 'Unknown setting "round". Did you mean "rounds"?'),
        ("train.batchsize=3", 'Did you mean "train.batch_size"?'),
        ("lr=0.1", 'Did you mean "train.lr"?'),
        ("protecton.name=none", 'Did you mean "protection"?'),
        ("method.name=fedavh", 'Did you mean "fedavg"?'),
        ("method=fedavg", "write its keys under [method]"),
        ("protection.name=rot13", "'ckks', 'ckks-classic' or 'none'"),
        ("rounds=0", "rounds is 0, but it should be greater than 0"),
        ("rounds=true", "rounds is True"),
        ("train.lr=nan", "train.lr is nan"),
        ("train.optimizer=adam", "'sgd' or 'adamw'"),
        ("min_sites=1", "min_sites is 1"),
        ("train={epochs=1,steps=2}", "Keep one of them"),
        ("model.name=cnm", 'Did you mean "cnn"?'),
        ("model.name=gpt2", "is taken for a language model"),
        ("method.name=lora", "must be a Hub id or a folder"),
        ("rounds", "is not KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(ConfigError) as caught:
        Config.load(None, [override])
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_all_problems_are_reported_at_once():
    with pytest.raises(ConfigError, match=r"(?s)rounds is -1.*train\.lrr"):
        Config(rounds=-1, train={"lrr": 1})


def test_encryption_is_the_default():
    assert Config().protection.name == "ckks"


def test_a_language_model_has_its_own_defaults_and_a_folder_is_found(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "a.toml").write_text('[model]\nname = "base"\nadapter = "owner/name"')
    config = Config.load(tmp_path / "a.toml")
    assert (config.model.name, config.model.adapter) == (str(tmp_path / "base"), "owner/name")
    assert (config.method.name, config.train.optimizer) == ("lora", "adamw")
    with pytest.raises(ConfigError, match="ckks-classic has noise"):
        Config.load(tmp_path / "a.toml", ["protection.name=ckks-classic"])


def test_paths_are_relative_to_where_they_were_written(tmp_path, monkeypatch):
    (tmp_path / "study").mkdir()
    file = tmp_path / "study/a.toml"
    file.write_text('\ufeff[data]\r\npath = "rows.csv"\r\n[model]\r\nname = "net.py:build"\r\n')
    monkeypatch.chdir(tmp_path)
    config = Config.load("study/a.toml", ["method.name=mine.py:step"])
    assert config.data.path == str(tmp_path / "study/rows.csv")
    assert config.model.name == f"{tmp_path / 'study/net.py'}:build"
    assert config.method.name == f"{tmp_path / 'mine.py'}:step"


def test_the_resolved_config_reads_back_the_same(tmp_path):
    overrides = ["method.lambda=2", "method.head=fc", "method.options.mu=[1]", "data.site=who"]
    config = Config.load(None, [*overrides, "train.epochs=3", "train.steps=5"])
    assert (config.method.lambda_, config.method.head) == (2, ["fc"])
    assert (config.data.split, config.train.epochs, config.train.steps) == (None, None, 5)
    (tmp_path / "config.toml").write_text(config.to_toml())
    assert Config.load(tmp_path / "config.toml") == config
