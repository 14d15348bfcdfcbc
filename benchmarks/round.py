"""A whole round of four sites on one core: sealfed beside stock TenSEAL and plaintext.

    python benchmarks/round.py [--sizes 1e4 1e6] [--most-stock 1e7]

A round is four encryptions, the server's sum, and a decryption at each of the four sites, from
arrays to bytes to arrays. sealfed's round includes the encrypted sum of ranges, in time and bytes.
"""

import argparse
import os
import platform
import time
from collections import Counter
from dataclasses import dataclass

import numpy as np
import tenseal

import sealfed
from sealfed.base.timing import Timer

WEIGHTS = [0.1, 0.2, 0.3, 0.4]


@dataclass
class Stock:
    """TenSEAL's own vectors, fed in the way that is fastest for them: lists of one block."""

    degree: int
    primes: list[int]
    scale_bits: int
    server_weighs: bool

    def __post_init__(self):
        self.context = tenseal.context(
            tenseal.SCHEME_TYPE.CKKS, self.degree, coeff_mod_bit_sizes=self.primes, n_threads=1
        )
        self.context.global_scale = 2.0**self.scale_bits

    def __call__(self, updates, timer, sent):
        """Block by block, since four whole uploads of 100 million values would take 23 GB."""
        mean, slots = np.empty_like(updates[0]), self.degree // 2
        for start in range(0, len(mean), slots):
            span = slice(start, start + slots)
            blocks = zip((update[span] for update in updates), WEIGHTS, strict=True)
            uploads = [timer("encrypt", self.encrypt, *block) for block in blocks]
            total = timer("aggregate", self.add, uploads)
            sent.update(up=len(uploads[0]), down=len(total))
            for _ in updates:
                timer("decrypt", self.decrypt, total, mean[span])
        return mean

    def encrypt(self, block, weight):
        values = block if self.server_weighs else block * weight
        return tenseal.ckks_vector(self.context, values.tolist()).serialize()

    def add(self, uploads):
        vectors = [tenseal.ckks_vector_from(self.context, upload) for upload in uploads]
        if self.server_weighs:
            for vector, weight in zip(vectors, WEIGHTS, strict=True):
                vector.mul_(weight)
        for vector in vectors[1:]:
            vectors[0].add_(vector)
        return vectors[0].serialize()

    def decrypt(self, total, out):
        out[:] = tenseal.ckks_vector_from(self.context, total).decrypt()


class Tuned:
    def __init__(self):
        self.key = sealfed.SecretKey.generate()

    def __call__(self, updates, timer, sent):
        key = self.key
        sites = [({"w": update}, weight) for update, weight in zip(updates, WEIGHTS, strict=True)]
        ranges = [timer("encrypt", key.encrypt_ranges, *site) for site in sites]
        agreed = timer("aggregate", sealfed.add, ranges)
        layouts = [timer("decrypt", key.decrypt_ranges, agreed, update) for update, _ in sites]
        uploads = [
            timer("encrypt", key.encrypt, update, layout, weight)
            for (update, weight), layout in zip(sites, layouts, strict=True)
        ]
        total = timer("aggregate", sealfed.add, uploads)
        sent.update(up=len(ranges[0]) + len(uploads[0]), down=len(agreed) + len(total))
        for layout in layouts:
            mean = timer("decrypt", key.decrypt, total, layout)
        return mean["w"]


def plaintext(updates, timer, sent):
    def add(uploads):
        vectors = (np.frombuffer(upload, np.float32) for upload in uploads)
        return sum(w * vector for w, vector in zip(WEIGHTS, vectors, strict=True)).tobytes()

    uploads = [timer("encrypt", update.tobytes) for update in updates]
    total = timer("aggregate", add, uploads)
    sent.update(up=len(uploads[0]), down=len(total))
    for _ in updates:
        mean = timer("decrypt", np.frombuffer(total, np.float32).copy)
    return mean


def measure(contender, updates, exact):
    """The fastest of five rounds, or of as many as start within ten seconds."""
    trials, started = [], time.perf_counter()
    while len(trials) < 5 and time.perf_counter() - started < 10:
        timer, sent = Timer(), Counter()
        mean = contender(updates, timer, sent)
        trials.append(timer.seconds)
    best = min(trials, key=lambda seconds: sum(seconds.values()))
    error = np.sqrt(np.mean(np.square(mean - exact)))
    return best | {"round": sum(best.values()), "error": error, **sent}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", nargs="+", type=float, default=[1e4, 1e5, 1e6, 1e7, 1e8])
    parser.add_argument("--most-stock", type=float, default=1e8, help="skip stock TenSEAL above")
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    contenders = {
        "sealfed": Tuned(),
        "TenSEAL, paper": Stock(8192, [28, 26, 28], 26, server_weighs=True),
        "TenSEAL, NVFlare": Stock(8192, [60, 40, 40], 40, server_weighs=False),
        "TenSEAL, leanest": Stock(4096, [32, 32], 28, server_weighs=False),
        "plaintext": plaintext,
    }
    print(f"{platform.platform()}, TenSEAL {tenseal.__version__}. Seconds, and bytes a value.\n")
    print("| Values | | Encrypt | Add | Decrypt | Round | ÷ sealfed | Up | Down | Error (rms) |")
    print("|--:|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for size in map(int, options.sizes):
        random = np.random.default_rng(size)
        updates = [0.05 * random.standard_normal(size, np.float32) for _ in WEIGHTS]
        exact = sum(w * u.astype(np.float64) for u, w in zip(updates, WEIGHTS, strict=True))
        rows = {}
        for name, contender in contenders.items():
            if isinstance(contender, Stock) and size > options.most_stock:
                continue
            row = rows[name] = measure(contender, updates, exact)
            times = [row[phase] for phase in ("encrypt", "aggregate", "decrypt", "round")]
            cells = [f"{size:,}", name, *(f"{seconds:.3g}" for seconds in times)]
            cells += [f"{row['round'] / rows['sealfed']['round']:.3g}"]
            cells += [f"{row['up'] / size:.2f}", f"{row['down'] / size:.2f}", f"{row['error']:.0e}"]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
