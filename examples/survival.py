"""Writes the made-up patients of survival.toml: a file for each hospital, in survival/.

The true hazard ratios are 0.65 for the new treatment, 1.03 for a year of age, 1.5 for smoking, and
1.6 and 2.8 for stages II and III. Each hospital has a baseline hazard of its own.
"""

from pathlib import Path

import numpy as np
import pandas as pd

HOSPITALS = {"north": (320, 1.0), "south": (260, 1.4), "east": (180, 0.8), "west": (140, 1.1)}

random, folder = np.random.default_rng(0), Path(__file__).parent / "survival"
folder.mkdir(exist_ok=True)
for name, (size, baseline) in HOSPITALS.items():
    age, stage = random.normal(64, 10, size).round(), random.choice(3, size, p=[0.4, 0.35, 0.25])
    is_treated, smokes = random.random(size) < 0.5, random.random(size) < 0.3
    ratio = 0.65**is_treated * 1.03 ** (age - 64) * 1.5**smokes * np.array([1, 1.6, 2.8])[stage]
    lifetime = 2200 * random.weibull(1.2, size) / (baseline * ratio) ** (1 / 1.2)
    followed = random.uniform(365, 1825, size)
    patients = {
        "treatment": np.where(is_treated, "New", "Standard"),
        "age": age.astype(int),
        "stage": np.array(["I", "II", "III"])[stage],
        "smoker": np.where(random.random(size) < 0.04, "", np.where(smokes, "yes", "no")),
        "days": np.ceil(np.minimum(lifetime, followed)).astype(int),
        "died": np.where(lifetime <= followed, "yes", "no"),
    }
    pd.DataFrame(patients).to_csv(folder / f"{name}.csv", index=False)
