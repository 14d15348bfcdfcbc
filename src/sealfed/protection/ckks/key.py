"""The encrypted mean as a library, under one key that all sites share."""

from collections.abc import Collection
from typing import Any, Self

from sealfed.base import wire
from sealfed.base.arrays import Update
from sealfed.base.errors import MessageError
from sealfed.protection.ckks import seal
from sealfed.protection.ckks.adder import SCHEME
from sealfed.protection.ckks.channel import CkksChannel
from sealfed.protection.encoding.coder import Coder
from sealfed.protection.encoding.layout import MOST_DIGITS, Layout
from sealfed.protection.secret import SiteKeys


class SecretKey:
    """A CKKS key that every site holds and the server never gets.

    Whoever has it can decrypt any one upload, so it does not protect a site from another site
    that colludes with the server.

    Attributes:
        id: A public name for the key, which `add` can check uploads against.
    """

    def __init__(self, keys: SiteKeys) -> None:
        self.keys, self.id = keys, keys.id
        self.coder = Coder(CkksChannel(keys))

    def __repr__(self) -> str:
        return f"SecretKey(id={self.id!r})"

    @classmethod
    def generate(cls) -> Self:
        """Make a new key from the operating system's random source."""
        return cls(SiteKeys(keys={SCHEME: seal.generate_key()}))

    def to_bytes(self) -> bytes:
        """Serialise the key, to hand to the other sites."""
        return wire.pack("secret-key", {}, [self.keys.keys[SCHEME], self.keys.secret])

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Load a key that `to_bytes` gave.

        Raises:
            MessageError: The bytes are damaged, or are not a key.
        """
        parts = wire.unpack(data, "secret-key").parts
        try:
            seal_key, secret = map(bytes, parts)
            return cls(SiteKeys(secret, {SCHEME: seal_key}))
        except (RuntimeError, ValueError) as error:
            raise MessageError("The secret key is malformed.") from error

    def encrypt(self, update: Update, layout: Layout, weight: float = 1.0) -> bytes:
        """Make this site's upload.

        Args:
            update: Tensors or arrays, by name.
            layout: From `Layout.fit` or `decrypt_ranges`.
            weight: This site's weight in the mean. It is applied here and travels encrypted.

        Returns:
            Bytes for the server's `add`.

        Raises:
            UpdateError: The update holds NaN, or is not one that the layout was made for.
        """
        return self.coder.encode(update, layout, weight)

    def decrypt(self, total: bytes, layout: Layout) -> dict[str, Any]:
        """Decrypt the weighted mean of the uploads in a total, to within 1%.

        Args:
            total: From the server's `add`.
            layout: The one that the uploads were made with.

        Returns:
            Each tensor in its own shape and type.

        Raises:
            PrecisionError: The mean could be off by more than 1%.
            MessageError: The total is damaged, or is of another key or layout.
        """
        return self.coder.decode(total, layout).mean

    def encrypt_ranges(self, update: Update, weight: float = 1.0, *, topic: str = "") -> bytes:
        """Make this site's part in agreeing on a layout.

        Args:
            update: The tensors that this site will encrypt.
            weight: The weight that it will give them.
            topic: A name for this sum, such as its round. `add` refuses to mix different ones.

        Returns:
            Bytes for the server's `add`.
        """
        return self.coder.encode_ranges(update, weight, topic)

    def decrypt_ranges(
        self,
        total: bytes,
        like: Update,
        *,
        digits: int = MOST_DIGITS,
        precise: Collection[str] = (),
    ) -> Layout:
        """Find the layout that a sum of ranges calls for.

        Args:
            total: The server's sum of the sites' `encrypt_ranges`.
            like: Any update. Only its shapes and types are used.
            digits: The most values to pack in one lane, from 1 to 3. Fewer are more precise.
            precise: The names of tensors that get a whole lane for each value.

        Returns:
            The same layout at every site.

        Raises:
            MessageError: The total is damaged, or is of another key or other tensors.
        """
        return self.coder.decode_ranges(total, like, digits, precise)
