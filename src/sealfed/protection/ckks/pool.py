"""When ciphertexts go to worker processes. SEAL's binding holds the interpreter lock."""

from sealfed.base import parallel

_LARGE = 64  # Blocks. A smaller update stays in this process.
_WORTH_A_POOL = 512  # Blocks of large updates, which take about as long as starting workers.

_blocks_so_far = 0


def workers(blocks: int) -> int:
    """How many processes should share this work. With 1, it is done in this one."""
    global _blocks_so_far
    if blocks < _LARGE:
        return 1
    _blocks_so_far += blocks
    return parallel.count() if _blocks_so_far >= _WORTH_A_POOL else 1
