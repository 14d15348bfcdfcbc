"""The binary format of every message and stored key or state. See docs/formats.md."""

import io
import json
import math
import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import xxhash

from sealfed.base.errors import MessageError

MAGIC = b"SFED"
VERSION = 1

_PREFIX = struct.Struct("<4sH")
_LENGTH = struct.Struct("<Q")
_CHECKSUM_BYTES = 16
_KIND = re.compile(r"[\w-]{1,64}", re.ASCII)
_MOST_PARTS = 2**20  # An empty part takes 8 bytes to send, and 200 to hold.

T = TypeVar("T")


@dataclass(frozen=True)
class Message:
    """An opened envelope. Its parts are views of the bytes it came from, and `id` its checksum."""

    kind: str
    header: dict[str, Any]
    parts: list[memoryview]
    id: str

    def field(self, name: str, expected: type[T]) -> T:
        """A value of the header. An `int` is no boolean, and fits in 64 bits."""
        value = self.header.get(name)
        if not isinstance(value, expected) or (expected is int and not _is_int64(value)):
            raise MessageError(f'The {self.kind} message has no valid "{name}".')
        return value


def pack(kind: str, header: Mapping[str, Any], parts: Iterable[bytes] = ()) -> bytes:
    """Build a message. Parts are taken one at a time, so only the result is ever held whole."""
    out = io.BytesIO()
    out.write(_PREFIX.pack(MAGIC, VERSION))
    head = json.dumps({"kind": kind, **header}, separators=(",", ":"), allow_nan=False)
    for part in chain([head.encode()], parts):
        out.write(_LENGTH.pack(len(part)))
        out.write(part)
    with out.getbuffer() as written:
        checksum = xxhash.xxh3_128_digest(written)
    out.write(checksum)
    return out.getvalue()


def unpack(data: bytes, kind: str | None = None) -> Message:
    """Open a message, which must be whole and, if `kind` is given, of that kind.

    Raises:
        MessageError: Whatever is wrong with the bytes.
    """
    view = memoryview(data)
    if len(view) < _PREFIX.size or view[: len(MAGIC)] != MAGIC:
        raise MessageError("These bytes are not a sealfed message.")
    _, version = _PREFIX.unpack_from(view)
    if version != VERSION:
        raise MessageError(
            f"The message is in format {version}, and this sealfed reads format {VERSION}. "
            "Use the same release everywhere."
        )
    body, checksum = view[:-_CHECKSUM_BYTES], view[-_CHECKSUM_BYTES:]
    if xxhash.xxh3_128_digest(body) != checksum:
        raise MessageError("The message is damaged or cut short: its checksum does not match.")
    try:
        head, *parts = _split(body[_PREFIX.size :])
        header = _header(head)
    except (struct.error, RecursionError, ValueError) as error:
        raise MessageError("The message is malformed.") from error
    message = Message(header.pop("kind"), header, parts, checksum.hex())
    if kind not in (None, message.kind):
        raise MessageError(f'Expected a message of kind "{kind}", but got "{message.kind}".')
    return message


def id_of(data: bytes) -> str:
    """The `id` of a message that is known to be whole, without reading it all."""
    return data[-_CHECKSUM_BYTES:].hex()


def _header(head: memoryview) -> dict[str, Any]:
    header = json.loads(str(head, "utf-8"), parse_float=_finite, parse_constant=_finite)
    if not isinstance(header, dict):
        raise ValueError("the header is not an object")
    # Errors quote the kind, so it must be fit to print.
    if not (isinstance(kind := header.get("kind"), str) and _KIND.fullmatch(kind)):
        raise ValueError("the header names no kind")
    return header


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("a number is not finite")
    return number


def _is_int64(value: object) -> bool:
    return type(value) is int and value.bit_length() < 64


def _split(body: memoryview) -> list[memoryview]:
    parts: list[memoryview] = []
    while body:
        if len(parts) > _MOST_PARTS:
            raise ValueError("there are too many parts")
        end = _LENGTH.size + _LENGTH.unpack_from(body)[0]
        if end > len(body):
            raise ValueError("a part runs past the end")
        parts.append(body[_LENGTH.size : end])
        body = body[end:]
    return parts
