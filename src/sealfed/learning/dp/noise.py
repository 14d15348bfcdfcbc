"""Randomness that no seed can reproduce: AES-CTR, under a new key from the operating system."""

import math
import secrets

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

# One floating-point draw has gaps that can give away the value it was added to (Holohan and
# Braghin 2021). Opacus's secure mode fills them with a sum of four, and so does this.
_DRAWS = 4


def uniform(count: int) -> torch.Tensor:
    """float64, strictly between 0 and 1."""
    stream = Cipher(algorithms.AES(secrets.token_bytes(32)), modes.CTR(bytes(16))).encryptor()
    words = np.frombuffer(stream.update(bytes(8 * count)), "<u8")
    return torch.from_numpy((words >> 12).view(np.int64)).double().add_(0.5).mul_(2.0**-52)


def seeds(count: int) -> list[int]:
    return [secrets.randbits(63) for _ in range(count)]


def gaussian(like: torch.Tensor, std: float) -> torch.Tensor:
    pairs = -(-like.numel() // 2)
    total = torch.zeros(2, pairs, dtype=torch.float64)
    for _ in range(_DRAWS):
        radius, angle = uniform(pairs).log_().mul_(-2).sqrt_(), uniform(pairs).mul_(2 * math.pi)
        total[0].addcmul_(radius, angle.cos())
        total[1].addcmul_(radius, angle.sin_())
    return total.mul_(std / _DRAWS**0.5).view(-1)[: like.numel()].view(like.shape).to(like)
