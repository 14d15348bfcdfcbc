"""The global random generators, from which a user's data set or model may draw."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_all(seed: int) -> None:
    """Python's, NumPy's, and torch's for the CPU."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))


@contextmanager
def restored() -> Iterator[None]:
    """Puts Python's and NumPy's generators back afterwards, as torch's fork_rng does its own."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), restored():
        seed_all(seed)
        yield
