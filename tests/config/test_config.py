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
        ("protection.name=rot13", "not one of ckks, secagg, ckks-classic, none"),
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
        ("model.name=resnet18", "mlp, cnn, leaf-femnist, leaf-celeba, lstm, leaf-sent140"),
        ("model.name=xgboost", "mlp, cnn, leaf-femnist, leaf-celeba, lstm, leaf-sent140"),
        ("model.name=xgboost", 'There is no model "xgboost". Use one of mlp, '),
        ("data.classes=1", "1 is not a number of classes from 2 to 100,000"),
        ("data.classes=1000000000000", "is not a number of classes"),
        ("data.classes=true", "data.classes is True"),
        ("method.lamda=1", 'Did you mean "method.lambda"?'),
        ("method.decay=2", "method.decay is 2, but it should be less than or equal to 1"),
        ("method.shares=[0,0,0]", "method: shares are all 0"),
        ("model.name=perceptron", "mlp, cnn, leaf-femnist, leaf-celeba, lstm, leaf-sent140"),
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


def test_a_count_of_classes_stands_for_the_numbers_from_zero():
    assert Config(data={"classes": 3}).data.classes == [0, 1, 2]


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


@pytest.mark.parametrize(
    "name",
    [
        "gpt2",
        "gpt2-xl",
        "distilgpt2",
        "bert-base-uncased",
        "xlm-roberta-large",
        "owner/any",
        "cnn2",
    ],
)
def test_a_hub_id_with_or_without_an_owner_or_a_folder_is_pretrained(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cnn2").mkdir()
    assert Config(model={"name": name}).task.trains == "adapter"


def test_an_override_replaces_its_rival_only_where_the_two_are_settings():
    pairs = ["method.options.epochs=2", "method.options.steps=5"]
    pairs += ["method.options.train.epochs=1", "method.options.train.steps=3"]
    pairs += ["data.rename.site=a", "data.rename.split=b", "privacy.noise=1", "privacy.epsilon=2"]
    pairs += ["sweep.cases.a.train.epochs=1", "sweep.cases.a.train.steps=3"]
    config = Config.load(None, pairs)
    assert config.method.options == {"epochs": 2, "steps": 5, "train": {"epochs": 1, "steps": 3}}
    assert config.data.rename == {"site": "a", "split": "b"}
    assert (config.privacy.noise, config.privacy.epsilon) == (None, 2)
    assert config.sweep.cases == {"a": {"train": {"steps": 3}}}


@pytest.mark.parametrize("depth", [150, 100_000])
@pytest.mark.parametrize("form", ["list", "table", "key", "quoted key"])
def test_settings_that_nest_too_deeply_are_refused(tmp_path, form, depth):
    line = {
        "list": "method.options.x = " + "[" * depth + "]" * depth,
        "table": "method.options.x = " + "{a=" * depth + "1" + "}" * depth,
        "key": "method.options" + ".a" * depth + " = 1",
        "quoted key": "method.options" + ' . "a"' * depth + " = 1",
    }[form]
    (tmp_path / "deep.toml").write_text(line)
    with pytest.raises(ConfigError, match=r"deep\.toml is nested more than 100 levels"):
        Config.load(tmp_path / "deep.toml")
    with pytest.raises(ConfigError, match=r"method\.options.{,60} is nested more than 100 levels"):
        Config.load(None, [line])


def test_a_lambda_with_no_name_means_ditto():
    assert Config(method={"lambda": 0.5}).method.name == "ditto" != Config().method.name
