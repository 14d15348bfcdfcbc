"""Images of any size and mode, in the layouts that they are published in."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from helpers import config, contents, load, same
from PIL import Image

import sealfed
from sealfed import DataError
from sealfed.data import images, pixels


def png(shade, size=(8, 8), mode="L"):
    out = io.BytesIO()
    Image.new(mode, size, shade).save(out, "png")
    return {"bytes": out.getvalue(), "path": None}


def table_of(folder, cells):
    count = len(cells)
    columns = {"label": np.arange(count) % 2, "site": np.arange(count) // (count // 2), "id": "x"}
    pd.DataFrame({"picture": cells, **columns}).to_parquet(folder / "a.parquet")
    return folder / "a.parquet"


def first_pixels(study):
    area = np.prod(study.schema.shape[1:])
    return sorted(row[::area] for rows in contents(study).values() for row, _ in rows)


def write(path, shade, size=(8, 8), mode="L"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, shade).save(path)


def test_every_mode_and_size_becomes_one_shape(tmp_path):
    cells = [png(7, (300, 100)), png((1, 2, 3), mode="RGB"), png(1, (5, 9), "1")]
    cells += [png(2570, mode="I;16"), png((0, 0, 0, 0), mode="RGBA"), png((9, 255), mode="LA")]
    study = load(table_of(tmp_path, cells), site="site", image_size=[6, 4])
    assert (study.schema.shape, study.schema.features) == ((3, 6, 4), ["picture"])
    assert first_pixels(study) == [[1, 2, 3], [7] * 3, [9] * 3, [10] * 3, [255] * 3, [255] * 3]


@pytest.mark.parametrize(
    ("sizes", "shape"),
    [
        ([(30, 20)] * 2, (1, 20, 30)),
        ([(600, 300)] * 2, (1, 32, 64)),
        ([(8, 8), (12, 8)], (1, 8, 10)),
    ],
)
def test_the_size_that_sites_agree_on(tmp_path, sizes, shape):
    cells = [png(0, size) for size in sizes * 2]
    assert load(table_of(tmp_path, cells), site="site").schema.shape == shape


def test_a_photograph_is_turned_upright(tmp_path):
    image, out, exif = Image.new("L", (8, 8)), io.BytesIO(), Image.Exif()
    image.putpixel((7, 7), 200)
    exif[0x0112] = 3  # Upside down.
    image.save(out, "png", exif=exif)
    assert first_pixels(load(table_of(tmp_path, [out.getvalue()] * 4), site="site")) == [[200]] * 4


@pytest.mark.parametrize(
    "odd", [{"bytes": b"junk"}, None, {"bytes": png(0)["bytes"][:45]}, png(0, (9000, 8000), "1")]
)
def test_a_bad_image_is_named(tmp_path, odd):
    with pytest.raises(DataError, match=r"row 3: the image cannot be read"):
        load(table_of(tmp_path, [png(0), png(0), odd, png(0)]), site="site")


@pytest.mark.parametrize(
    ("listed", "stored"),
    [("x/o\u0308.png", "x/ö.png"), ("x/ö.png", "x/o\u0308.png"), ("x\\a.png", "x/a.png")],
)
def test_a_list_of_files_from_another_system(tmp_path, listed, stored):
    write(tmp_path / stored, 7)
    assert first_pixels(load(table_of(tmp_path, [listed] * 4), site="site")) == [[7]] * 4


def test_a_stack_of_pages_is_refused_and_a_thumbnail_is_passed_over(tmp_path):
    def study(second_size):
        out, pages = io.BytesIO(), [Image.new("L", second_size, 9)]
        Image.new("L", (8, 8), 7).save(out, "tiff", save_all=True, append_images=pages)
        return load(table_of(tmp_path, [out.getvalue()] * 4), site="site")

    assert first_pixels(study((2, 2))) == [[7]] * 4
    with pytest.raises(DataError, match="a stack of several pages"):
        study((8, 8))


def test_folders_train_alike_whether_or_not_they_fit_in_memory(tmp_path, monkeypatch):
    for site, label, n in np.ndindex(2, 2, 10):
        write(tmp_path / f"data/s{site}/{['dark', 'light'][label]}/{n}.PNG", 200 * label + n)
    (tmp_path / "data/s0/dark/._0.png").write_bytes(b"junk")
    (tmp_path / "data/README.txt").write_text("Notes")
    settings = config(rounds=3, data={"path": tmp_path / "data"})
    whole = sealfed.run(settings, out=tmp_path / "out")
    monkeypatch.setattr(images, "_MAX_IN_MEMORY", 0)
    assert same(whole.state_dict(), sealfed.run(settings).state_dict())

    write(tmp_path / "new/a.jpg", (250, 240, 250), (50, 70), "RGB")
    write(tmp_path / "new/b.png", 3)
    found = sealfed.predict(tmp_path / "out", tmp_path / "new")
    assert found["prediction"].tolist() == ["light", "dark"]
    assert found["image"][1].endswith("b.png")
    assert sealfed.predict(tmp_path / "out", tmp_path / "new/b.png")["prediction"][0] == "dark"
    write(tmp_path / "data/s1/stray.png", 0)
    with pytest.raises(DataError, match=r'"s1/stray\.png" is out of place'):
        sealfed.run(settings)


def test_femnist_as_leaf_writes_it(tmp_path):
    for shard, user in enumerate(["f1", "f2"]):
        data = {user: {"x": [[1.0] * 784, [0.2] * 784], "y": [61, shard]}}
        (tmp_path / f"all_data_{shard}.json").write_text(json.dumps({"user_data": data}))
    study = load(tmp_path)
    assert (list(study.sites), study.schema.labels) == (["f1", "f2"], [0, 1, 61])
    assert (study.schema.shape, first_pixels(study)) == ((1, 28, 28), [[51], [51], [255], [255]])


def test_celeba_from_its_annotation_files_and_from_leaf(tmp_path):
    names = [f"{n:06}.jpg" for n in range(1, 25)]
    lines = ["24", "Bald Smiling Young "]
    for n, name in enumerate(names):
        write(tmp_path / "raw/img_align_celeba" / name, (n % 2 * 200, 90, n), (178, 218), "RGB")
        lines.append(f"{name} -1 {n % 2 * 2 - 1:2}  1")
    (tmp_path / "raw/list_attr_celeba.txt").write_text("\r\n".join(lines))
    people = [f"{name} {n // 12 + 2880}\n" for n, name in enumerate(names)]
    (tmp_path / "raw/identity_CelebA.txt").write_text("".join(people[::-1]))
    data = {"path": tmp_path / "raw", "label": "Smiling"}
    train = {"epochs": 6, "lr": 0.01}
    result = sealfed.run(config(data=data, model={"name": "leaf-celeba"}, train=train))
    assert (set(result.states), result.schema.shape) == ({"2880", "2881"}, (3, 84, 84))
    assert result.summary["global"]["auc"] == 1

    users = {f"{2880 + n}": {"x": names[12 * n :][:12], "y": [0.0, 1.0] * 6} for n in range(2)}
    (tmp_path / "train").mkdir()
    (tmp_path / "train/all.json").write_text(json.dumps({"user_data": users}))
    leaf, annotated = load(tmp_path / "train", image_size=8), load(**data, image_size=8)
    assert first_pixels(leaf) == first_pixels(annotated)


def test_workers_decode_as_this_process_does_and_name_a_bad_row(tmp_path, monkeypatch):
    cells = [png(shade, (8 + shade % 3, 8)) for shade in range(60)]
    alone = contents(load(table_of(tmp_path, cells), site="site"))
    mapped, calls = pixels.parallel.mapped, []
    monkeypatch.setattr(pixels.parallel, "mapped", lambda *a: calls.append(1) or mapped(*a))
    monkeypatch.setattr(pixels.parallel, "count", lambda: 2)
    for name, value in {"_WORTH_A_POOL": 0, "_SHORTEST_TASK": 0, "_TRIAL_IMAGES": 2}.items():
        monkeypatch.setattr(pixels, name, value)
    assert contents(load(table_of(tmp_path, cells), site="site")) == alone and calls
    cells[49] = {"bytes": b"no image", "path": None}
    with pytest.raises(DataError, match="row 50: the image cannot be read"):
        load(table_of(tmp_path, cells), site="site")
