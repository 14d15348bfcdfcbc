"""What every protection declares: its site side, its server side, its price and what it leaks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

from sealfed.base.timing import Timer
from sealfed.protection.masks import Masks
from sealfed.protection.pricing import Job, Quote
from sealfed.protection.requests import MeanRequest, SumRequest
from sealfed.protection.secret import SiteKeys
from sealfed.protection.sums import Sum

if TYPE_CHECKING:
    from sealfed.config.protections import ProtectionConfig
    from sealfed.protection.encoding.layout import Layout

T = TypeVar("T")
Exchange = Generator[bytes, bytes, T]
"""Yields uploads, and is sent the total of each."""

Adders = Mapping[str, Callable[[str], Sum]]
"""For each scheme of upload that the server accepts, a new sum for a reply id."""

Ranges = tuple[list[float], bool]
"""The ranges of a mean's pieces, and whether the next round can expect much the same."""


@dataclass
class RoundContext:
    """What a site's sums share during one round. All of them have the same members."""

    reply_id: str  # The id of the message being answered. It ties an upload to its round and step.
    masks: Masks
    digits: dict[str, int] = field(default_factory=dict)  # The width that each mean starts from.
    last_ranges: Mapping[str, Ranges] = field(default_factory=dict)
    timer: Timer = field(default_factory=Timer)
    ranges: dict[str, Ranges] = field(default_factory=dict)  # Of this round's means so far.
    # For an observer: the layout of a mean's latest upload, and the lane at which it starts.
    values_at: "tuple[Layout, int] | None" = None

    @property
    def sites(self) -> int:
        return self.masks.sites


class SiteSide(Protocol):
    """One site's part in each kind of sum."""

    def mean(self, request: MeanRequest, context: RoundContext) -> Exchange[dict[str, Any]]: ...

    def total(self, request: SumRequest, context: RoundContext) -> Exchange[list[float]]: ...


class Protection(ABC):
    """Subclass this as `PROTECTION` in a new module, and list that in config/protections.py."""

    leaks: ClassVar[str]  # Ends the sentence "The server could read".
    encrypts: ClassVar[bool] = True
    has_masks: ClassVar[bool] = False  # Then the sites' keys do not open a single upload.
    security_bits: ClassVar[int]
    library: ClassVar[str] = ""  # The version of any library that all parties must have alike.
    own_settings: ClassVar[tuple[str, ...]] = ()  # The keys of [protection] that only it reads.

    def __init__(self, settings: "ProtectionConfig") -> None:
        self.settings = settings

    def check(self, *, sums_adapters: bool) -> None:  # noqa: B027
        """Raise ValueError if the settings cannot work, as for a method that sums adapters."""

    def check_system(self) -> None:  # noqa: B027
        """Raise ConfigError if a limit on this process would make its sums fail."""

    def new_keys(self) -> dict[str, bytes]:
        """Any keys that all sites need beside their common secret."""
        return {}

    @abstractmethod
    def site_side(self, keys: SiteKeys) -> SiteSide: ...

    @abstractmethod
    def server_side(self, key_id: str) -> Adders:
        """Nothing here can decrypt."""

    @abstractmethod
    def quotes(self, job: Job) -> Iterator[Quote]:
        """Its price for `sealfed plan`, at its settings and at any that it would recommend."""
