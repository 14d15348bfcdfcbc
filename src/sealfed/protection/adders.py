"""The sums that a server will make under a config. Nothing here can decrypt."""

import sys
from functools import partial

from sealfed.base.errors import ConfigError
from sealfed.config.settings import Config
from sealfed.protection import plaintext
from sealfed.protection.ckks import adder, classic_key
from sealfed.protection.requests import Adders
from sealfed.protection.selective import steps

_CIPHERTEXT_FILE = 2**18  # Bytes, with room to spare.


def require_room(config: Config) -> None:
    """SEAL passes each ciphertext through a file, and says only "I/O error" if that is refused."""
    if sys.platform == "win32" or config.protection.name == "none":
        return
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if 0 <= limit < _CIPHERTEXT_FILE:
        raise ConfigError(
            f"This process may write files of only {limit:,} bytes, and encryption needs "
            f"temporary files of {_CIPHERTEXT_FILE:,}. Raise the limit with ulimit -f."
        )


def for_server(config: Config, key_id: str, classic_public: bytes) -> Adders:
    require_room(config)
    protection = config.protection
    tuned: Adders = {adder.SCHEME: partial(adder.CkksSum, key_id)}
    clear: Adders = {plaintext.SCHEME: plaintext.PlainSum}
    weighing = partial(classic_key.ClassicSum, classic_public, keep_gain=protection.as_published)
    by_name: dict[str, Adders] = {
        "ckks": tuned,
        "none": clear,
        "ckks-classic": {**tuned, **clear, classic_key.SCHEME: weighing},
    }
    return {**by_name[protection.name], **steps.for_method(config)}
