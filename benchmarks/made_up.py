"""Made-up data for ten sites. Each function writes it in a folder and returns its [data] table."""

import numpy as np
import pandas as pd
from PIL import Image

SITES = 10


def table(folder, rows, name="table.csv"):
    """Numbers with gaps, categories and names."""
    random = np.random.default_rng(0)
    columns = {f"x{n}": random.normal(size=rows).round(4) for n in range(15)}
    columns["x0"][::50] = np.nan
    columns |= {f"kind{n}": random.choice(list("abcdefgh"), rows) + "-kind" for n in range(4)}
    columns["name"] = np.arange(rows).astype(str) + "-name"
    return _written(columns | {"label": np.arange(rows) % 3}, folder / name)


def wide_table(folder, rows, width=500):
    values = np.random.default_rng(0).lognormal(size=(width, rows))
    columns = {f"gene{n}": column for n, column in enumerate(values)}
    return _written(columns | {"label": values[0] > values[1]}, folder / "wide.parquet")


def survival_times(folder, rows):
    random = np.random.default_rng(0)
    columns = {f"x{n}": random.normal(size=rows).round(3) for n in range(10)}
    days = np.ceil(random.exponential(500 * np.exp(columns["x0"] / 2)))
    columns |= {"days": days.clip(max=1000), "label": days <= 1000}
    return _written(columns, folder / "survival.csv") | {"time": "days"}


def texts(folder, rows):
    random = np.random.default_rng(0)
    words = (random.zipf(1.3, random.integers(5, 60)) for _ in range(rows))
    column = [" ".join(f"w{word}" for word in each) for each in words]
    return _written({"text": column, "label": np.arange(rows) % 2}, folder / "texts.csv")


def images(folder, count, side=64):
    """Copies of one JPEG file, with detail at the scale of a photograph's."""
    coarse = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((side, side)).save(folder / "one.jpg")
    content = (folder / "one.jpg").read_bytes()
    for n in range(count):
        place = folder / f"images/site{n % SITES}/label{n % 3}"
        place.mkdir(parents=True, exist_ok=True)
        (place / f"{n}.jpg").write_bytes(content)
    return {"path": str(folder / "images")}


def _written(columns, path):
    rows = pd.DataFrame(columns | {"site": np.arange(len(columns["label"])) // 2 % SITES})
    write = {".csv": rows.to_csv, ".parquet": rows.to_parquet, ".xlsx": rows.to_excel}
    write[path.suffix](path, index=False)
    return {"path": str(path), "site": "site"}
