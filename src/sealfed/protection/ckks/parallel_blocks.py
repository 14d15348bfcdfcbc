"""A sum of large uploads that are all in memory, on several cores. It has no key."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

from sealfed.base import parallel
from sealfed.base.errors import MessageError
from sealfed.protection.ckks import compact, seal

_TERMS_AT_ONCE = 32  # One ciphertext of each fills a worker's task.


class ParallelBlocks:
    """Like `seal.Blocks`, but it adds only in `save`, which cannot say whose upload is bad."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._uploads: list[Sequence[parallel.Bytes]] = []

    def add(self, parts: Sequence[memoryview]) -> None:
        count = len(self._uploads[0] if self._uploads else parts)
        if list(map(len, parts)) != [compact.FRESH_BYTES] * count:
            raise MessageError("The upload has other ciphertexts than expected.")
        self._uploads.append(parts)

    def save(self) -> Iterator[bytes]:
        terms = self._uploads
        while len(terms) > _TERMS_AT_ONCE:
            terms = [list(self._sum(terms[:_TERMS_AT_ONCE])), *terms[_TERMS_AT_ONCE:]]
        return self._sum(terms)

    def _sum(self, terms: Sequence[Sequence[parallel.Bytes]]) -> Iterator[bytes]:
        sizes = [len(parts[0]) for parts in terms]
        groups = map(b"".join, zip(*terms, strict=True))
        largest = max(sum(sizes), compact.WHOLE_BYTES)
        return parallel.mapped_bytes(partial(_added, sizes), groups, largest, self._workers)


def _added(sizes: Sequence[int], groups: Iterable[bytes]) -> Iterator[bytes]:
    spans = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
    return seal.added([memoryview(group)[span] for span in spans] for group in groups)
