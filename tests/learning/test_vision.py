"""Pretrained image models and augmentation, against transformers and PEFT alone."""

import numpy as np
import pandas as pd
import peft
import pytest
import tiny
import torch
import transformers
from helpers import settled
from PIL import Image
from tools.test_plan import assert_predicts

import sealfed
from sealfed import Config, ConfigError, DataError
from sealfed.learning import augmentation
from sealfed.learning.training import TrainingOptions

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]
SIZES = {
    "vit": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    | {"intermediate_size": 16, "image_size": 16, "patch_size": 4},
    "resnet": {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"},
}


@pytest.fixture(scope="module")
def backbones(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in SIZES}
    for kind, folder in folders.items():
        torch.manual_seed(0)
        settings = transformers.AutoConfig.for_model(kind, num_labels=5, **SIZES[kind])
        transformers.AutoModelForImageClassification.from_config(settings).save_pretrained(folder)
        size = {"height": 16, "width": 16}
        processor = transformers.ViTImageProcessorPil(size=size, image_mean=MEAN, image_std=STD)
        processor.save_pretrained(folder)
    return {kind: str(folder) for kind, folder in folders.items()}


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("scans"), np.random.default_rng(0)
    for site in tiny.COLOURS:
        for label, shade in (("dark", 20), ("light", 150)):
            (folder / site / label).mkdir(parents=True)
            for number in range(5):
                pixels = random.integers(shade, shade + 80, (20, 28), np.uint8)
                Image.fromarray(pixels).save(folder / site / label / f"{number}.png")
    return folder


def settings(model, scans, method="lora", tune=None, **sections):
    found = tiny.settings(model, method, "none", model_={"tune": tune}, **sections)
    found["data"] = {"path": scans} | found.get("data", {})
    return found


@pytest.mark.parametrize(
    ("kind", "method", "tune", "size"),
    [
        ("vit", "lora", None, None),
        ("vit", "fedper", None, [8, 12]),
        ("resnet", "lora", None, None),
        ("resnet", "slora", None, None),
        ("resnet", "ditto", "head", None),
        ("resnet", "fedavg", None, None),
    ],
)
def test_a_tuned_model_predicts_as_transformers_does(
    backbones, scans, tmp_path, kind, method, tune, size
):
    chosen = settings(backbones[kind], scans, method, tune, data={"image_size": size})
    chosen["train"]["steps"] = 6
    result = sealfed.run(chosen, out=tmp_path / "run")
    scores = result.summary["personal"] or result.summary["global"]
    assert scores["loss"] < result.summary["base"]["loss"]
    assert result.scaling["std"].tolist() == pytest.approx([255 * each for each in STD])
    file = scans / "west/light/0.png"
    expected = sealfed.predict(tmp_path / "run", file, site="west")["probability_light"][0]

    card = sealfed.export(tmp_path / "run", tmp_path / "out", site="west")
    merged = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "out")
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "out")
    inputs = dict(processor(Image.open(file), return_tensors="pt"))
    assert list(inputs["pixel_values"].shape[2:]) == (size or [16, 16])
    inputs |= {"interpolate_pos_encoding": True} if "interpolate" in card.read_text() else {}
    original = transformers.AutoModelForImageClassification.from_pretrained(
        backbones[kind], num_labels=2, ignore_mismatched_sizes=True
    )
    before, after = original.base_model.state_dict(), merged.base_model.state_dict()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert bool(changed) == (tune != "head")
    assert not any("running_mean" in name for name in changed)
    models = [merged, result.model("west")]
    if "lora" in method:
        models.append(peft.PeftModel.from_pretrained(original, tmp_path / "run/sites/west"))
    for model in models:
        found = model(**inputs).logits.softmax(1)[0, merged.config.label2id["light"]]
        assert found.item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("method", ["lora", "fedavg"])
def test_plan_and_audit_know_an_image_model(backbones, scans, tmp_path, method):
    chosen = settings(backbones["vit"], scans, method)
    assert_predicts(chosen)
    sealfed.run(chosen, out=tmp_path, record=True)
    assert sealfed.audit(tmp_path)["readable_values"] > 0


def test_lora_on_images_takes_folds_and_differential_privacy(backbones, scans):
    folded = sealfed.run(settings(backbones["vit"], scans, eval={"folds": 2}))
    assert folded.summary["cross_validation"]["global"]["loss"] > 0
    train = {"augment": ["flip", "crop"], "steps": 1}
    private = settings(backbones["resnet"], scans, privacy={"noise": 1.0}, train=train)
    private["data"]["classes"] = ["dark", "light"]
    assert sealfed.run(private).summary["privacy"]["epsilon"] > 0


def test_a_new_head_learns_at_its_own_rate(backbones, scans):
    """Adam's first step moves each weight by the learning rate."""
    train = {"steps": 1, "lr": 1e-4, "head_lr": 1e-2}
    study = settled(Config(**settings(backbones["resnet"], scans, "fedavg", train=train)))
    start = study.start.shared
    end = study.trainer.train(start, study.sites["west"].train, TrainingOptions())
    for name in start:
        step = 1e-2 if name.startswith("classifier") else 1e-4
        assert (end[name] - start[name]).abs().max() == pytest.approx(step, rel=0.02)


@pytest.mark.parametrize(
    "values", [np.arange(1000, 1256, dtype=np.uint16), np.linspace(0, 1, 256, dtype=np.float32)]
)
def test_a_scan_of_twelve_bits_or_of_fractions_fills_the_range(backbones, values):
    scan = Image.fromarray(values.reshape(16, 16))
    rows = pd.DataFrame({"image": [scan] * 2, "label": ["a", "b"]})
    config = Config(**tiny.settings(backbones["vit"]))
    study = settled(config, sites=dict.fromkeys(tiny.COLOURS, (rows, None)))
    [pixels], _ = study.sites["west"].train.batch(torch.arange(1))
    torch.testing.assert_close(
        pixels.flatten(1), torch.arange(256.0).expand(3, -1), atol=1e-3, rtol=0
    )


def test_settings_that_do_not_fit_the_model_are_named(backbones, scans, llama, tmp_path):
    pd.DataFrame({"x": range(9), "label": [0, 1, 1] * 3}).to_csv(tmp_path / "rows.csv", index=False)
    table = {"path": tmp_path / "rows.csv", "split": "iid", "sites": 3}
    for wrong, message in [
        (settings(llama, scans, "fedavg"), "is taken for a language model"),
        (settings(llama, scans, train={"augment": "flip"}), "train.augment is for images"),
        (settings(backbones["vit"], scans, "lora", "head"), "trains an adapter"),
        (settings(backbones["vit"], scans, "fedavg", "lora"), "averages whole models"),
        (settings(backbones["vit"], scans, "cka-lora"), "is for language models"),
        (settings(backbones["vit"], scans, data=table), "no column of the data holds images"),
        ({"data": table, "train": {"augment": "flip"}}, "train.augment is for images"),
        ({"model": {"name": "cnn", "tune": "head"}}, "model.tune is for a pretrained model"),
    ]:
        with pytest.raises((ConfigError, DataError), match=message):
            settled(Config(**wrong))


def test_augmentation_changes_training_and_not_scores(scans):
    study = settled(Config(data={"path": scans}, train={"augment": ["crop", "colour"]}))
    trainer, data = study.trainer, study.sites["west"].train
    for is_training in (True, False):
        trainer.model.train(is_training)
        first, second = (sum(trainer.losses(data, torch.arange(4))).item() for _ in range(2))
        assert (first != second) == is_training


def test_each_augmentation_does_what_it_says():
    torch.manual_seed(0)
    y, x = torch.meshgrid(torch.arange(-10.0, 11), torch.arange(-20.0, 21), indexing="ij")
    ramps = torch.stack([x, y]).expand(64, -1, -1, -1)

    def slopes(kind):
        """In the middle of each image: how both ramps change along both axes."""
        found = augmentation.applied(ramps, [kind])
        middle = found[:, :, 10, 20]
        return torch.stack([found[:, :, 10, 21] - middle, found[:, :, 11, 20] - middle], 2)

    assert {tuple(each.diagonal().tolist()) for each in slopes("flip")} == {(1, 1), (-1, 1)}
    assert {tuple(each.diagonal().tolist()) for each in slopes("vertical-flip")} == {
        (1, 1),
        (1, -1),
    }
    turned = slopes("rotate")
    torch.testing.assert_close(turned @ turned.mT, torch.eye(2).expand(64, 2, 2), atol=1e-4, rtol=0)
    assert 10 < turned[:, 1, 0].asin().rad2deg().abs().max() <= 15
    assert 0.7 <= slopes("crop")[:, 0, 0].min() < 0.75
    assert 0.8 <= slopes("colour")[:, 0, 0].min() < 0.85


@pytest.mark.hub
def test_a_real_backbone_learns_at_its_own_normalisation(scans):
    data = {"path": scans, "image_size": 28}
    chosen = {"rounds": 1, "model": {"name": "facebook/dinov2-small"}, "train": {"steps": 3}}
    result = sealfed.run(chosen | {"data": data, "method": {"ranks": [2, 4, 8]}})
    assert (result.scaling["mean"] / 255).tolist() == pytest.approx([0.485, 0.456, 0.406])
    assert result.summary["global"]["loss"] < result.summary["base"]["loss"]
