"""What the fixtures hold. `python tests/pinned.py` writes those of a new format version.

The keys in tests/fixtures protect nothing. Never change a version's files once it is released.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from helpers import blobs, config, small_net

import sealfed
from sealfed.base import wire
from sealfed.protection.ckks.classic_key import ClassicKey, Parameters
from sealfed.protocol.state import State

FIXTURES = Path(__file__).parent / "fixtures"

RAMP = np.linspace(-1, 1, 23_000, dtype=np.float32)
SITES = [({"w": RAMP, "n": np.int64(500)}, 1), ({"w": 3 * RAMP, "n": np.int64(700)}, 3)]
STATE = State({"w": torch.arange(3.0)}, {}, {"mean": torch.ones(1)}, {"sum": 2}, round=7)
TEXTS = [{"text": end * n, "label": end} for n in (1, 2, 3) for end in ("yes", "no")]


def small_run(out):
    settings = config("ditto", "none", rounds=1, fraction=0.5, min_sites=2)
    return sealfed.run(settings, model=small_net, sites=blobs(), out=out, record=True)


def resumable_run(rounds, **more):
    return sealfed.run(config("ditto", rounds=rounds), model=small_net, sites=blobs(), **more)


def write_resumable(folder):
    """A run with its checkpoints, and a kit less its keys, whose formats are pinned apart."""
    resumable_run(1, out=folder / "resumable")
    with tempfile.TemporaryDirectory() as place:
        kits = sealfed.provision({"rounds": 7}, ["a", "b"], "localhost:9443", place)
        shutil.copytree(kits["server"], folder / "kit", ignore=shutil.ignore_patterns("*.key"))


def write_adapter(folder):
    """A LoRA run's models, their tiny base model, and what they predict."""
    import tiny

    folder = folder / "adapter"
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    tiny.save(folder / "base", num_attention_heads=2, **sizes)
    settings = tiny.settings("base", "lora", data={"text": ["text"], "label": "label"})
    settings["method"]["ranks"], settings["train"] = [2, 4], {"steps": 10, "lr": 0.03}
    with contextlib.chdir(folder):
        sites = {"a": (TEXTS, TEXTS), "b": (TEXTS[1:], TEXTS)}
        sealfed.run(settings, sites=sites, out="run")
        for site in (None, "a"):
            found = sealfed.predict("run", pd.DataFrame(TEXTS), site=site)
            found.to_csv(f"expected-{site or 'global'}.csv", index=False)
        shutil.rmtree("run/checkpoint")
        Path("run/report.html").unlink()
        # A run records its base model by an absolute path, which no other machine has.
        for file in (*Path("run").rglob("*.json"), Path("run/config.toml")):
            file.write_text(file.read_text().replace(str(Path("base").resolve()), "base"))


def write(folder):
    key, classic = sealfed.SecretKey.generate(), ClassicKey.generate(Parameters(28, 26))
    ranges = [key.encrypt_ranges(*site) for site in SITES]
    layout = key.decrypt_ranges(sealfed.add(ranges), SITES[0][0])
    uploads = [key.encrypt(update, layout, weight) for update, weight in SITES]
    folder.mkdir()
    for name, data in {
        "secret-key": key.to_bytes(),
        "ranges": ranges[0],
        "layout": layout.to_bytes(),
        "upload": uploads[0],
        "total": sealfed.add(uploads),
        "state": STATE.seal(key.keys, "topic"),
        "classic-secret-key": classic.to_bytes(),
        "classic-upload": classic.encrypt(RAMP[:4].astype(float), 0.25, "topic"),
    }.items():
        (folder / f"{name}.sfed").write_bytes(data)
    (folder / "state-digest.txt").write_text(STATE.digest(key.keys))
    small_run(folder / "run")
    write_resumable(folder)
    write_adapter(folder)


if __name__ == "__main__":
    write(FIXTURES / f"v{wire.VERSION}")
