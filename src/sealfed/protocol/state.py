"""All that a site carries from one round to the next, and how the common part of it is relayed."""

import json
from dataclasses import dataclass, field, replace

import safetensors.torch
import xxhash
from cryptography.hazmat.primitives import hashes, hmac

from sealfed.base import arrays, wire
from sealfed.base.arrays import Tensors
from sealfed.protection.description import Ranges
from sealfed.protection.secret import SiteKeys

Yardstick = tuple[float, float]
"""The norm of a usual update, and the steps times the learning rate that it took."""


@dataclass(frozen=True)
class State:
    """Alike at every site, bit for bit, apart from `personal` and `rounds_trained`."""

    shared: Tensors
    personal: Tensors = field(default_factory=dict)
    scaling: Tensors = field(default_factory=dict)
    digits: dict[str, int] = field(default_factory=dict)
    round: int = 0
    rounds_trained: int = 0
    schema: str = ""  # As JSON, once the sites have agreed on it.
    terms: str = ""  # As JSON: the settings that deployed sites found they had in common.
    yardstick: Yardstick | None = None
    ranges: dict[str, Ranges] = field(default_factory=dict)  # Of the last round's means.

    def digest(self, keys: SiteKeys) -> str:
        """Lets the server see which sites agree. Without the key it cannot test a guess."""
        content = xxhash.xxh3_128(self._counters())
        for name, tensor in sorted(self._common().items()):
            content.update(name.encode())
            content.update(arrays.to_numpy(tensor.contiguous()).data)
        keyed = hmac.HMAC(keys.derive("digest"), hashes.SHA256())
        keyed.update(content.digest())
        return keyed.finalize()[:16].hex()

    def seal(self, keys: SiteKeys, reply_id: str) -> bytes:
        """The common part, under AES-GCM, for a site that is behind."""
        return wire.pack("state", {"topic": reply_id}, keys.encrypt("relay", self.common_bytes()))

    def caught_up(self, keys: SiteKeys, message: wire.Message) -> "State":
        """This state, with its common part replaced by a sealed one."""
        return self.with_common(keys.decrypt("relay", message.parts))

    def common_bytes(self) -> bytes:
        return wire.pack("common-state", {}, [self._counters(), _saved(self._common())])

    def personal_bytes(self) -> bytes:
        return wire.pack("personal-state", {}, [_saved(self.personal)])

    def with_common(self, data: bytes) -> "State":
        counters, stored = map(bytes, wire.unpack(data, "common-state").parts)
        number, digits, *agreed = json.loads(counters)
        ranges = agreed.pop() if agreed and isinstance(agreed[-1], dict) else {}
        yardstick = tuple(agreed.pop()) if agreed and isinstance(agreed[-1], list) else None
        groups: dict[str, Tensors] = {"shared": {}, "scaling": {}}
        for path, tensor in safetensors.torch.load(stored).items():
            group, _, name = path.partition("/")
            groups[group][name] = tensor
        shared, scaling = groups.values()
        state = State(shared, self.personal, scaling, digits, number, self.rounds_trained, *agreed)
        return replace(state, yardstick=yardstick, ranges=ranges)

    def with_personal(self, data: bytes) -> "State":
        [stored] = wire.unpack(data, "personal-state").parts
        return replace(self, personal=safetensors.torch.load(bytes(stored)))

    def _counters(self) -> bytes:
        agreed = filter(None, [self.schema, self.terms, self.yardstick, self.ranges])
        return json.dumps([self.round, self.digits, *agreed], sort_keys=True).encode()

    def _common(self) -> Tensors:
        groups = {"shared": self.shared, "scaling": self.scaling}
        return {f"{group}/{name}": t for group in groups for name, t in groups[group].items()}


def _saved(tensors: Tensors) -> bytes:
    return safetensors.torch.save({name: t.contiguous().clone() for name, t in tensors.items()})
