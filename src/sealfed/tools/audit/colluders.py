"""The server and the colluding sites, who pool their secrets to read uploads and totals."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from sealfed.base import wire
from sealfed.base.arrays import Floats
from sealfed.config.settings import Config
from sealfed.output.collusion_record import KNOWN, CollusionRecord, SiteUpdate, SumFacts
from sealfed.protection import plaintext
from sealfed.protection.ckks import classic_key
from sealfed.protection.ckks.channel import CkksChannel
from sealfed.protection.encoding import codec, lanes
from sealfed.protection.encoding.coder import Channel, Coder
from sealfed.protection.masked import CHECK_LANES, MaskedChannel, MaskedSide
from sealfed.protection.secret import SiteKeys
from sealfed.protection.selective.in_clear import Arrays
from sealfed.protocol import keyring
from sealfed.protocol.roll_call import NONCE_BYTES, RollCall
from sealfed.tools.audit.transcript import Attempt, RecordedMessage


@dataclass(frozen=True)
class Reading:
    """What the colluders make of an upload or a total."""

    weighted: dict[str, Floats]  # Changes times their weight.
    weight: float | None  # None if masks still hide it.

    @classmethod
    def of(cls, update: SiteUpdate) -> "Reading":
        weighted = {n: update.weight * c.astype(np.float64) for n, c in update.changes.items()}
        return cls(weighted, update.weight)

    def __sub__(self, other: "Reading") -> "Reading":
        assert self.weight is not None and other.weight is not None
        weighted = {name: each - other.weighted[name] for name, each in self.weighted.items()}
        return Reading(weighted, self.weight - other.weight)

    def changes(self) -> dict[str, Floats]:
        """As a plain upload has them. Without the weight, only their scale is unknown."""
        return {
            name: np.asarray(each / (self.weight or 1), np.float32)
            for name, each in self.weighted.items()
        }


@dataclass(frozen=True)
class Sum:
    facts: SumFacts
    uploads: dict[str, RecordedMessage]
    total: RecordedMessage | None


@dataclass(frozen=True)
class Mean:
    """The sums of one mean: perhaps its weights or its ranges, and its values until they suit."""

    id: str
    sums: list[Sum]

    @property
    def is_opened(self) -> bool:
        return self.sums[-1].facts.holds_values and self.sums[-1].total is not None

    def clear_weight(self, sites: Sequence[str]) -> float:
        """`none` has weights in its headers, and `ckks-classic` first adds them in clear."""
        first = self.sums[0]
        if first.facts.holds_values:
            return float(sum(first.uploads[site].header["weight"] for site in sites))
        return float(sum(first.uploads[site].tensors()["numbers"][0] for site in sites))


class Colluders:
    """Their view of one attempt at a round. Nothing here reads another site's true update."""

    def __init__(self, config: Config, record: CollusionRecord, attempt: Attempt) -> None:
        self.attempt, self._record, self._protection = attempt, record, config.protection.chosen
        self._secrets = [each for each in record.secrets if each.run == attempt.run]
        self.names = sorted({each.site for each in self._secrets})
        self.others = [site for site in attempt.members if site not in self.names]
        sums: dict[str, list[Sum]] = {}
        for topic, (uploads, total) in attempt.sums().items():
            if self.names and (facts := record.sum(topic)):
                sums.setdefault(facts.mean, []).append(Sum(facts, uploads, total))
        means = [Mean(*each) for each in sums.items()]
        # A regression shares exact sums alone. Beside a model, they are only bookkeeping.
        of_model = [mean for mean in means if mean.sums[0].facts.kinds is None]
        self.has_model = bool(of_model)
        self.means = of_model or sorted(means, key=lambda m: -len(m.sums[0].facts.kinds or ()))

    def uploads(self, mean: Mean, site: str) -> Iterator[Reading]:
        """Each upload of the site's values, decrypted and with every known mask removed."""
        for each in mean.sums:
            if each.facts.holds_values and site in each.uploads:
                yield self._read(mean, each.facts, each.uploads[site], [site])

    def total(self, mean: Mean) -> Reading:
        """The total of an opened mean, as every site reads it."""
        last = mean.sums[-1]
        assert last.total is not None
        return self._read(mean, last.facts, last.total, self.attempt.members)

    def total_of_others(self, mean: Mean) -> Reading:
        """The total, less the colluders' own parts. This needs no help from the server."""
        total = self.total(mean)
        for site in self.names:
            if site in self.attempt.members:
                total -= Reading.of(self._record.update(KNOWN, mean.id, site))
        return total

    def _read(
        self, mean: Mean, facts: SumFacts, recorded: RecordedMessage, sites: Sequence[str]
    ) -> Reading:
        """An upload is read as if it were a total of one site."""
        message = recorded.opened()
        scheme, header = message.header["scheme"], message.header | {"sites": len(sites)}
        if scheme == plaintext.SCHEME:
            return Reading.of(SiteUpdate(plaintext.read(message), mean.clear_weight(sites), []))
        keys = next(each.keys for each in self._secrets if each.keys.id == header["key"])
        total = wire.pack("total", header, map(bytes, message.parts))
        if scheme == classic_key.SCHEME:
            changes = _classic_changes(keys, total, facts.origin)
            return Reading.of(SiteUpdate(changes, mean.clear_weight(sites), []))
        channel: Channel
        if not self._protection.has_masks:
            channel = CkksChannel(keys)
        else:
            after = partial(self._channel, keys, sites[0])
            channel = after(facts.index)
            if recorded.kind == "upload":
                channel = _Unmasking(channel, sender=after(facts.index - 1))
        reading = _decoded(channel, total, facts, len(sites))
        is_masked = isinstance(channel, _Unmasking) and channel.has_masks_left
        return replace(reading, weight=None) if is_masked else reading

    def _channel(self, keys: SiteKeys, site: str, index: int) -> MaskedChannel:
        """The site's channel after the sum `index`, without the masks that no colluder shares."""
        attempt = self.attempt
        page = attempt.roll_call[site].opened()
        call = RollCall(tuple(attempt.members), page.field("page", int), *map(bytes, page.parts))
        pair_key = self._pair_keys(call, site, keys)
        masks = call.masks(site, attempt.run, attempt.stage, attempt.round, pair_key)
        known = [(sign, key) for sign, key in masks.find_pair_keys() if key]
        side = self._protection.site_side(keys)
        assert isinstance(side, MaskedSide)
        return side.channel(keys, replace(masks, find_pair_keys=lambda: known, sum_index=index))

    def _pair_keys(
        self, call: RollCall, site: str, keys: SiteKeys
    ) -> Callable[[str, bytes], bytes]:
        """A pair's key follows from the private key of either. With neither, it is empty."""
        private = {}
        for each in self._secrets:
            key = X25519PrivateKey.from_private_bytes(each.agreement_key)
            private[key.public_key().public_bytes_raw()] = key
        own = (call.entry_of(site) or b"")[NONCE_BYTES : -keyring.SIGNATURE_BYTES]

        def pair_key(peer: str, signed_key: bytes) -> bytes:
            other = signed_key[: -keyring.SIGNATURE_BYTES]
            for first, second in ((own, other), (other, own)):
                if first in private:
                    return keyring.pair_key(keyring.agree(private[first], second), keys)
            return b""

        return pair_key


class _Unmasking:
    """A `Channel` that opens one site's upload, with some of that site's masks.

    It subtracts what `sender`, the site's channel just before the sum, uploads for zeros. That
    takes away the known masks, the check and, if this site added it, the pad of `secagg`.
    """

    def __init__(self, channel: MaskedChannel, sender: MaskedChannel) -> None:
        self._channel, self._sender = channel, sender
        self.masked_width, self.has_masks_left = channel.masked_width, True

    def upload(
        self, runs: Iterable[Floats], count: int, check: str, reply_id: str, sites: int
    ) -> bytes:
        return self._sender.upload(runs, count, check, reply_id, sites)

    def open(self, total: bytes, check: str, reply_id: str | None = None) -> Iterator[Floats]:
        sent = list(self._channel.reveal(wire.unpack(total).parts))
        count = sum(len(block) - CHECK_LANES for block in sent)
        zeros = wire.unpack(self.upload([np.zeros(count)], count, check, "", 1))
        for block, known in zip(sent, self._channel.reveal(zeros.parts), strict=True):
            left = self._channel.centred(block - known)
            self.has_masks_left = bool(left[:CHECK_LANES].any())
            yield left[CHECK_LANES:]


def _classic_changes(keys: SiteKeys, total: bytes, origin: Arrays) -> Arrays:
    key = classic_key.ClassicKey.from_bytes(keys.keys[classic_key.SCHEME])
    values = lanes.Reader([key.decrypt(total)])
    return {n: values.take(old.size).reshape(old.shape) - old for n, old in sorted(origin.items())}


def _decoded(channel: Channel, total: bytes, facts: SumFacts, sites: int) -> Reading:
    """Whatever the lanes say, with or without masks on them."""
    if (layout := facts.layout) is None:
        numbers = Coder(channel).decode_numbers(total, np.array(facts.kinds, np.uint8))
        return Reading({"numbers": np.array(numbers)}, sites)
    reader = lanes.Reader(channel.open(total, layout.fingerprint))
    width, pieces = layout.width, layout.pieces
    reader.take(facts.first_lane)
    [weight] = width.read_wide(reader, 1)
    reader.take(len(pieces))
    # The codec would refuse a masked weight or load, so it is given a weight of 1 and no load.
    runs = chain([width.to_wide([1]), np.zeros(len(pieces))], reader.rest())
    specs = [replace(spec, dtype="float64", torch=False) for spec in layout.specs]
    return Reading(codec.decode(runs, sites, specs, pieces, width).mean, weight)
