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


_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")

OnProblem = Callable[[str], None]


def refuse(problem: str) -> None:
    raise InputError(problem)


@contextmanager
def open_text(path: Path, encoding: str | None = None, errors: str = "strict") -> Iterator[TextIO]:
    """In the encoding that a byte-order mark names, or else in the given one, or else in UTF-8."""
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
    return InputError(
        f"{path} is not {(encoding or 'utf-8').upper()} text. Save it as UTF-8, or name its "
        'encoding, as in encoding="cp1252" (--encoding).'
    )


def read_bytes(path: Path, limit: int) -> bytes:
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
    """Each value with its place, as "file, line 3"."""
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
    """Create a file that only its owner can read, or take others' rights away from one."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    elif path.is_file() and path.stat().st_mode & 0o007:  # rights for a group are deliberate
        with suppress(PermissionError):
            path.chmod(0o600)


def identity_of(path: Path) -> tuple[int, int] | None:
    """Tells a file from another that has taken its place. None if there is none."""
    try:
        found = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return found.st_dev, found.st_ino


def checksum(path: Path) -> int:
    """FAISS and Tantivy trust their files, so damage has to be found before they open them."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


@contextmanager
def replacing(path: Path, *, has_rivals: bool = False) -> Iterator[Path]:
    """A file to write, which takes the place of `path` once it is whole.

    Without rival writers it has a fixed name, so what a killed one left is written over.
    """
    unfinished = path.with_name(f"{path.name}.{uuid.uuid4().hex if has_rivals else 'new'}")
    try:
        yield unfinished
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
