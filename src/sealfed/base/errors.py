"""The errors that sealfed raises on purpose. Each message names the cause and the remedy."""

import traceback


class SealfedError(Exception):
    """The base class of sealfed's errors.

    The message names the cause and the remedy, so the command line prints it without a traceback.
    """


class ConfigError(SealfedError, ValueError):
    """A setting, a model or a method cannot work. Also a `ValueError`.

    Examples are an unknown key, a value out of range, or a site whose settings differ from the
    other sites'.
    """


class DataError(SealfedError, ValueError):
    """A file or a data set cannot be used. Also a `ValueError`.

    Where one cell is the cause, the message names its file, row and column.
    """


class UpdateError(SealfedError, ValueError):
    """An update cannot be averaged. Also a `ValueError`.

    It holds NaN or infinity, its weight is invalid, or it does not fit the `Layout` or the
    encryption parameters.
    """


class MessageError(SealfedError, ValueError):
    """A message or stored file is corrupt, or belongs to another key, round or sum.

    Also a `ValueError`.
    """


class FederationError(SealfedError):
    """The federation cannot continue.

    Either too few sites took part for a sum to be released, or a site and the server do not accept
    each other's identity.
    """


class WriteError(SealfedError, OSError):
    """A file cannot be written, as on a full disk. Also an `OSError`, with the original `errno`."""

    def __str__(self) -> str:
        # OSError would drop the message as soon as a caller sets `filename`.
        return str(self.args[0])


class PrecisionError(SealfedError):
    """The decrypted mean would be off by more than 1%. Repeat the sum with fresh ranges.

    Args:
        message: The cause and the remedy.
        digits: The precision to ask for in the repeated sum. Also kept as an attribute.
    """

    def __init__(self, message: str, digits: int = 1) -> None:
        super().__init__(message)
        self.digits = digits


def release_locals(error: BaseException) -> None:
    """An error that is kept would keep its frames' variables too, such as a model's activations."""
    seen, waiting = set(), [error]
    while waiting:
        seen.add(id(each := waiting.pop()))
        traceback.clear_frames(each.__traceback__)
        waiting += [e for e in (each.__cause__, each.__context__) if e and id(e) not in seen]


def explain(error: Exception) -> str:
    """The error's message, preceded by its type unless it is one of sealfed's own."""
    return str(error) if isinstance(error, SealfedError) else f"{type(error).__name__}: {error}"
