"""The sums that a server will make under a config. Nothing here can decrypt."""

from functools import partial

from sealfed.ckks import adder, classic
from sealfed.config import Config
from sealfed.protection import plain
from sealfed.protection.base import Adders
from sealfed.selective import steps


def for_server(config: Config, key_id: str, classic_public: bytes) -> Adders:
    protection = config.protection
    tuned: Adders = {adder.SCHEME: partial(adder.CkksSum, key_id)}
    clear: Adders = {plain.SCHEME: plain.PlainSum}
    weighing = partial(classic.ClassicSum, classic_public, keep_gain=protection.as_published)
    by_name: dict[str, Adders] = {
        "ckks": tuned,
        "none": clear,
        "ckks-classic": {**tuned, **clear, classic.SCHEME: weighing},
    }
    return {**by_name[protection.name], **steps.for_method(config)}
