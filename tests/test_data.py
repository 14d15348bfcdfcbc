import io

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import blobs, config, same, small_net
from PIL import Image

import sealfed
from sealfed import Config, ConfigError, DataError, models
from sealfed.data import files

ROWS = "x,y,label,site\n1,10,no,a\n2,10,yes,a\n3,10,no,b\n4,10,yes,b\n5,10,no,b\n"


def load(path, **data):
    return files.load(Config(data={"path": path, "test_share": 0, **data}).data, seed=0)


def contents(sites):
    return {
        name: sorted(zip(site.train.inputs.tolist(), site.train.labels.tolist(), strict=True))
        for name, site in sites.items()
    }


def png(shade, size=(8, 8), mode="L"):
    out = io.BytesIO()
    Image.new(mode, size, shade).save(out, "png")
    return {"bytes": out.getvalue(), "path": None}


def image_table(path, images):
    count = len(images)
    columns = {"label": np.arange(count) % 2, "site": np.arange(count) // (count // 2), "id": "x"}
    pd.DataFrame({"image": images, **columns}).to_parquet(path)
    return path


@pytest.mark.parametrize(
    "saved",
    [
        ROWS,
        "\ufeff" + ROWS.replace("\n", "\r\n"),
        ROWS.replace("a\n", "a\n\n") + ",,,\n",
        ROWS.replace(",", " , "),
    ],
)
def test_a_table(tmp_path, saved):
    (tmp_path / "rows.csv").write_text(saved, encoding="utf-8", newline="")
    sites, schema = load(tmp_path / "rows.csv", site="site")
    assert (schema.features, schema.labels) == (["x", "y"], ["no", "yes"])
    assert contents(sites) == {
        "a": [([1, 10], 0), ([2, 10], 1)],
        "b": [([3, 10], 0), ([4, 10], 1), ([5, 10], 0)],
    }


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (ROWS.replace("label", "Label"), 'no column "label". Did you mean "Label"'),
        (ROWS.replace(",", ";"), '"x;y;label;site".* with commas between'),
        (ROWS.replace("3,10", "n/k,10"), 'row 4: column "x" holds "n/k"'),
        (ROWS.replace("3,10", "inf,10"), 'row 4: column "x" holds "inf"'),
        (ROWS.replace("3,10", ",10"), 'row 4: column "x" is empty'),
        (ROWS.replace("no,b", ",b"), 'row 4: column "label" is empty'),
        (ROWS.replace("no,b", "No,b"), 'both "No" and "no"'),
        (ROWS.replace("no", "0.5").replace("yes", "1"), "holds fractions"),
        (ROWS.replace("no", "yes"), "has 1 different value"),
        (ROWS.replace(",a", ",b"), "names 1 site"),
        (ROWS.replace("x,y", ",y"), "column 1 has no name"),
        (ROWS.replace("x,y", "label,y"), 'two columns named "label"'),
        (ROWS.replace("1,10", "1,5,10"), "cannot be read"),
        (ROWS.splitlines()[0], "has no rows"),
        ("", "cannot be read"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(tmp_path, saved, message):
    (tmp_path / "rows.csv").write_text(saved)
    with pytest.raises(DataError, match=message):
        load(tmp_path / "rows.csv", site="site")


@pytest.mark.filterwarnings("ignore:The DataFrame has column names of mixed type")
def test_a_parquet_file_as_pandas_saves_it(tmp_path):
    table = pd.DataFrame({0: [1, 2], "label": [True, False], "site": ["Zo\xeb", "b"], "id": [8, 9]})
    table.astype({"site": "category"}).set_index(["id", "site"]).to_parquet(tmp_path / "a.parquet")
    sites, schema = load(tmp_path / "a.parquet", site="site")
    assert (schema.features, schema.labels) == (["0"], [False, True])
    assert contents(sites) == {"Zo\xeb": [([1], 1)], "b": [([2], 0)]}


def test_two_encodings_of_an_accent_are_one_site(tmp_path):
    rows = "x,label,site\n1,0,Zo\xeb\n2,1,Zoe\u0308\n3,1,b\n"
    (tmp_path / "rows.csv").write_text(rows, encoding="utf-8")
    assert set(load(tmp_path / "rows.csv", site="site")[0]) == {"Zo\xeb", "b"}


def test_numeric_labels_sort_as_numbers_and_site_names_stay_text(tmp_path):
    (tmp_path / "rows.csv").write_text("x,label,site\n1,10,007\n2,9,NA\n")
    sites, schema = load(tmp_path / "rows.csv", site="site")
    assert schema.labels == ["9", "10"]
    assert contents(sites) == {"007": [([1], 1)], "NA": [([2], 0)]}


@pytest.mark.parametrize("path", ["", "*.csv"])
def test_one_site_per_file(tmp_path, path):
    folder = tmp_path / "odd [name]"
    folder.mkdir()
    (folder / "north.csv").write_text("x,y,label\n1,2,0\n")
    (folder / "south.csv").write_text("label,y,x\n1,4,3\n")
    (folder / "study.toml").write_text(f'data = {{path = "{path or "."}", test_share = 0}}')
    sites, _ = files.load(Config.load(folder / "study.toml").data, seed=0)
    assert contents(sites) == {"north": [([1, 2], 0)], "south": [([3, 4], 1)]}


def test_the_largest_sites_are_kept_and_no_row_is_on_both_sides(tmp_path):
    owners = ["small"] * 5 + ["large"] * 20 + ["middle"] * 10
    table = pd.DataFrame({"x": range(35), "label": np.arange(35) % 2, "site": owners})
    table.sample(frac=1, random_state=0).to_parquet(tmp_path / "rows.parquet")
    sites, _ = load(tmp_path / "rows.parquet", site="site", sites=2, test_share=0.2)
    assert {name: len(site.test) for name, site in sites.items()} == {"large": 4, "middle": 2}
    rows = torch.cat([sites["large"].train.inputs, sites["large"].test.inputs])
    assert sorted(rows.flatten().tolist()) == list(range(5, 25))


@pytest.mark.parametrize(("split", "uneven"), [("iid", False), ("dirichlet", True)])
def test_splits_deal_out_every_row(split, uneven):
    sites, _ = load("sklearn://digits", split=split, sites=6)
    counts = np.array([site.train.labels.bincount(minlength=10) for site in sites.values()])
    assert counts.sum() == 1797
    assert (counts.std() > 15) == uneven


def test_images_are_decoded_and_other_columns_left_out(tmp_path):
    images = [png(7), png((1, 2, 3), mode="RGB"), png(9), png(1, mode="1")]
    sites, schema = load(image_table(tmp_path / "a.parquet", images), site="site")
    assert (schema.shape, schema.features) == ((3, 8, 8), ["image"])
    corners = torch.cat([site.train.inputs[:, :, 0, 0] for site in sites.values()])
    assert sorted(corners.tolist()) == [[1, 2, 3], [7, 7, 7], [9, 9, 9], [255, 255, 255]]


@pytest.mark.parametrize(
    ("odd", "message"),
    [(png(0, (8, 9)), "Resize them"), ({"bytes": b"junk"}, "cannot be read"), (None, "cannot be")],
)
def test_a_bad_image_is_named(tmp_path, odd, message):
    with pytest.raises(DataError, match=f"row 3: .*{message}"):
        load(image_table(tmp_path / "a.parquet", [png(0), png(0), odd, png(0)]), site="site")


def test_a_data_set_in_the_hubs_layout(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner/name").mkdir(parents=True)
    image_table(tmp_path / "owner/name/train.parquet", [png(shade) for shade in range(8)])
    result = sealfed.run({"rounds": 1, "data": {"path": "hf://owner/name", "site": "site"}})
    assert (result.config.model.name, result.schema.shape) == ("cnn", (1, 8, 8))
    with pytest.raises(DataError, match="hf://owner/absent cannot be loaded"):
        load("hf://owner/absent", site="site")


@pytest.mark.parametrize("protection", ["ckks", "none"])
def test_scaling_is_that_of_the_pooled_training_rows(tmp_path, protection):
    table = pd.DataFrame({"x": np.arange(40.0) ** 2, "flat": 0.1, "label": np.arange(40) % 2})
    table.to_parquet(tmp_path / "rows.parquet")
    data = {"path": tmp_path / "rows.parquet", "split": "iid", "sites": 3}
    result = sealfed.run(config(protection=protection, rounds=1, data=data))
    sites, _ = files.load(result.config.data, seed=0)
    pooled = torch.cat([site.train.inputs for site in sites.values()])
    torch.testing.assert_close(result.scaling["mean"], pooled.mean(0))
    assert result.scaling["std"].tolist() == pytest.approx(
        [pooled[:, 0].std(correction=0).item(), 1]
    )


@pytest.mark.parametrize(
    "wrap",
    [
        torch.utils.data.TensorDataset,
        lambda inputs, targets: (inputs.double().numpy(), targets.int().numpy()),
        lambda inputs, targets: list(zip(inputs, targets.tolist(), strict=True)),
    ],
)
def test_every_form_of_python_data_gives_the_same_model(wrap):
    wrapped = {name: [wrap(*part) for part in parts] for name, parts in blobs().items()}
    first, second = (sealfed.run(config(rounds=1), sites=sites) for sites in (blobs(), wrapped))
    assert same(first.state_dict(), second.state_dict())


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ((torch.ones(3, 4), torch.ones(3)), 'Site "b" must be .train, test.'),
        (((torch.ones(3, 4), torch.ones(2)), None), "3 inputs, but 2 targets"),
        (((torch.ones(0, 4), torch.ones(0)), None), "no training examples"),
        (((torch.ones(3, 5), torch.ones(3).long()), None), 'do not fit the data of site "b"'),
        (((torch.ones(3, 4), torch.tensor([0, 1, 2])), None), "Target 2 is out of bounds"),
    ],
)
def test_bad_python_data_is_refused_before_training(site, message):
    with pytest.raises((ConfigError, DataError), match=message):
        sealfed.run(config(), model=small_net, sites=blobs("a") | {"b": site})


@pytest.mark.parametrize(
    ("name", "total", "body"), [("cnn", 222_078, 214_080), ("leaf-femnist", 6_603_710, 52_096)]
)
def test_model_sizes_on_femnist(name, total, body):
    model = models.BUILT_IN[name]((1, 28, 28), 62)
    sizes = [sum(p.numel() for p in part.parameters()) for part in (model, model.body)]
    assert sizes == [total, body]
