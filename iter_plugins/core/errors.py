"""The errors that users can act on. Each message names the cause and the remedy."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager


class IterError(Exception):
    """Base class of every error that iter_plugins raises on purpose."""


class InputError(IterError, ValueError):
    """An argument, a query or a record is not usable."""


class FilterError(IterError):
    """A search was refused, as the filter that should apply to it is missing or in doubt."""


class ModelError(IterError):
    """A model cannot be loaded or reached, or does not fit the index."""


class StorageError(IterError):
    """An index or a log cannot be read or written."""


class MissingExtraError(IterError, ImportError):
    """An optional dependency is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into the pip command that fixes it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error}. Install it with: pip install 'iter-plugins[{extra}]'"
        ) from error


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"Unknown {name} {value!r}. Choose one of: {', '.join(choices)}.")


def check_count(name: str, value: object, most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")
    if most is not None and value > most:
        raise InputError(f"{name} is {value:,}, and the limit is {most:,}. Use a smaller {name}.")
