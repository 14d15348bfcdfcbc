"""Seeds for training and sampling. Keys and encryption noise never come from here."""

import xxhash


def derive(seed: int, *purpose: str | int) -> int:
    """A seed that depends on nothing but its arguments, so the order of work cannot change it."""
    return xxhash.xxh3_64_intdigest(repr((seed, *purpose)).encode()) >> 1
