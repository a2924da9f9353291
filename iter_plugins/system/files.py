"""Reading and writing files, with errors that name the file and the remedy."""

from __future__ import annotations

import gzip
import io
import json
import os
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_LINE_CHARS

DATABASE = "passages.sqlite"
"""A folder that holds this is an index."""
_CHECKSUM_BLOCK_BYTES = 1 << 20
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")
"""The encodings that a byte-order mark can name."""

OnProblem = Callable[[str], None]
"""A callback that gets the message about a bad line or record. If it returns, reading goes on."""


def refuse(problem: str) -> None:
    """Raise the problem as an InputError. This is the default `OnProblem`."""
    raise InputError(problem)


@contextmanager
def open_text(path: Path, encoding: str | None = None, errors: str = "strict") -> Iterator[TextIO]:
    """Open a text file, which may be gzipped. A failure to read it raises InputError.

    The encoding is the one that a byte-order mark names, or else the given one, or else UTF-8.
    """
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            marked = json.detect_encoding(file.peek(4)[:4])
            encoding = marked if marked in _MARKED_ENCODINGS else encoding or "utf-8"
            yield io.TextIOWrapper(file, encoding, errors)
    except UnicodeDecodeError:
        raise not_text(path, encoding) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}. Check the path and the file.") from None


def not_text(path: Path, encoding: str | None) -> InputError:
    """Return the error for a file that cannot be decoded."""
    return InputError(
        f"{path} is not {(encoding or 'utf-8').upper()} text. Save it as UTF-8, or name its "
        'encoding, as in encoding="cp1252" (--encoding).'
    )


def read_bytes(path: Path, limit: int) -> bytes:
    """Return a file's bytes, unpacked if it is gzipped. Raise InputError past `limit` bytes."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            data = file.read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}. Check the path and the file.") from None
    if len(data) > limit:
        raise InputError(f"{path} is over the limit of {limit:,} bytes. Split it.")
    return data


def bounded_lines(file: TextIO, path: Path, limit: int = MAX_LINE_CHARS) -> Iterator[str]:
    """Yield the file's lines, and raise InputError at one of more than `limit` characters."""
    for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
        if len(line) > limit:
            raise InputError(
                f"{path}, line {number}: longer than the limit of {limit:,} characters. "
                "Split the record."
            )
        yield line


def json_lines(
    path: Path,
    on_problem: OnProblem = refuse,
    limit: int = MAX_LINE_CHARS,
    encoding: str | None = None,
) -> Iterator[tuple[str, Any]]:
    """Yield the place, such as "file, line 3", and the value of each line of a JSONL file.

    Blank lines are skipped, and one that is not JSON goes to `on_problem`. One of more than `limit`
    characters always raises InputError.
    """
    with open_text(path, encoding) as file:
        for number, line in enumerate(bounded_lines(file, path, limit), 1):
            if not line.strip():
                continue
            place = f"{path}, line {number}"
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                on_problem(f"{place}: not valid JSON ({reason}). Fix or remove the line.")
            else:
                yield place, value


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put the place in front of a complaint about a record."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def make_private(path: Path) -> None:
    """Create an owner-only file with its folders, or make one owner-only if others have rights.

    A file that only its group shares, or whose rights cannot be changed, is left as it is.
    """
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    elif path.is_file() and path.stat().st_mode & 0o007:  # rights for a group are deliberate
        with suppress(PermissionError):
            path.chmod(0o600)


def identity_of(path: Path) -> tuple[int, int] | None:
    """Return the file's device and inode, which tell it from a replacement, or None if missing."""
    try:
        found = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return found.st_dev, found.st_ino


def checksum(path: Path) -> int:
    """Return the file's CRC-32.

    FAISS and Tantivy trust their files, so damage has to be found before they open them.
    """
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_CHECKSUM_BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
    return crc


@contextmanager
def replacing(path: Path, *, has_rivals: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` if the block succeeds.

    Without rival writers it has a fixed name, so what a killed one left is written over.
    """
    suffix = uuid.uuid4().hex if has_rivals else "new"
    unfinished = path.with_name(f"{path.name}.{suffix}")
    try:
        yield unfinished
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
