"""Columns whose values lie beyond the grids on which the sites compare their units."""

import numpy as np
import pandas as pd
import pytest
from helpers import config, settled


@pytest.mark.parametrize(("size", "epsilon"), [(1e-25, None), (1e-9, 8), (1e16, 8)])
def test_sites_that_agree_on_an_extreme_unit_are_not_stopped(tmp_path, size, epsilon):
    x = np.random.default_rng(0).normal(size=900)
    table = pd.DataFrame({"site": np.arange(900) % 3, "x": size * x, "label": x > 0})
    table.to_csv(tmp_path / "rows.csv", index=False)
    data = {"path": tmp_path / "rows.csv", "site": "site", "features": ["x"]}
    study = settled(config(protection="none", data=data, privacy={"epsilon": epsilon}))
    assert [(each.name, each.typical) for each in study.schema.columns] == [("x", None)]
