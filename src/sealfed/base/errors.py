"""The errors that sealfed raises on purpose. Each message names the cause and the remedy."""


class SealfedError(Exception):
    """The base of them all. The command line prints these without a traceback."""


class ConfigError(SealfedError, ValueError):
    """A setting, a model or a method that cannot work."""


class DataError(SealfedError, ValueError):
    """A file or a data set that cannot be trained on."""


class UpdateError(SealfedError, ValueError):
    """Values or weights that have no mean, or that do not fit their layout or parameters."""


class MessageError(SealfedError, ValueError):
    """Bytes that are damaged, or that belong to another key, round or sum."""


class FederationError(SealfedError):
    """Too few sites took part for a sum to be released."""


class WriteError(SealfedError, OSError):
    """A file that cannot be written, as on a full disk."""


class PrecisionError(SealfedError):
    """The mean would be off by more than 1%. Repeat the sum with fresh ranges and `digits`."""

    def __init__(self, message: str, digits: int = 1) -> None:
        super().__init__(message)
        self.digits = digits


def explain(error: Exception) -> str:
    """Our messages stand alone. Others, as from a user's model, need their type."""
    return str(error) if isinstance(error, SealfedError) else f"{type(error).__name__}: {error}"
