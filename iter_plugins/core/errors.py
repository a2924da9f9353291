"""The errors that users can act on. Each message names the cause and the remedy."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager


class IterError(Exception):
    """The base class of the errors that iter_plugins raises on purpose.

    Catch it to handle all of them. The message names the cause and, where there is one, the remedy.
    It is raised itself where no subclass fits: for example when an async store is searched
    synchronously, or a wrapped function returns no list of results.
    """


class InputError(IterError, ValueError):
    """An argument, a query, a record or an input file is not usable. Also a `ValueError`.

    You meet it with an unknown option, an empty query, a malformed filter, a record without text,
    or input past a limit. Correct what the message names: the same call will fail again.
    """


class FilterError(IterError):
    """A search was refused, as the filter that should apply to it is missing or in doubt.

    Filters are access control, so doubt is an error. You meet it when a call has no condition on a
    field of `require_filter`, when a filter function fails or returns an empty filter, when a
    search cannot be matched to its run, or when a range meets a value such as 01/02/2024 that can
    be read in two ways. Pass the filter or config to the call, or store the values as the message
    says. Do not search again without the filter.
    """


class ModelError(IterError):
    """A model cannot be loaded or reached, or does not fit the index.

    You meet it when a model's name or folder is wrong, when its download or its embedding server
    fails, or when it gives other vectors than the index was built with. Check the name, the address
    and the connection. To change the model, build a new index.
    """


class StorageError(IterError):
    """An index, a log or another stored file cannot be read or written.

    You meet it when a path holds no index or already holds one, when an index is closed, damaged or
    held by another writer, when a disk is full or a cluster is out of reach, or when a newer
    release wrote the file. Check the path, the permissions and the free space, or upgrade. If
    another writer was at work, try again later.
    """


class MissingExtraError(IterError, ImportError):
    """An optional dependency is not installed. Also an `ImportError`.

    You meet it on first using a feature that needs an extra. Run the `pip install` command that the
    message gives.
    """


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
    """Raise InputError unless the value of the option `name` is one of the choices."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"Unknown {name} {value!r}. Choose one of: {', '.join(choices)}.")


def check_count(name: str, value: object, most: int | None = None) -> None:
    """Raise InputError unless the value of the option `name` is an integer from 1 to `most`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")
    if most is not None and value > most:
        raise InputError(f"{name} is {value:,}, and the limit is {most:,}. Use a smaller {name}.")
