"""Reading notebooks, e-mail and EPUB, which hold Markdown or HTML."""

from __future__ import annotations

import email.policy
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from iter_plugins.core.errors import InputError, MissingExtraError
from iter_plugins.core.limits import MAX_JSON_BYTES
from iter_plugins.ingest.records import LeftOut, StructuredText
from iter_plugins.system.files import open_text, read_bytes

_COLOURS = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_LONGEST_OUTPUT = 20_000
"""The most characters that are kept of a notebook cell's text output."""
_READABLE = ("text/html", "text/plain", "multipart/")
"""The content types among which one alternative of a message is chosen."""
ReadAttachment = Callable[[str, bytes], StructuredText | None]
"""Takes an attachment's name and bytes, and returns its document or None for an unknown kind."""


def notebook_document(path: Path) -> StructuredText:
    """Read a Jupyter notebook as Markdown, with the outputs of its cells."""
    import nbformat

    with open_text(path) as file:
        try:
            notebook: Any = nbformat.convert(nbformat.reader.reads(file.read(MAX_JSON_BYTES)), 4)  # type: ignore[no-untyped-call]
            left_out: list[LeftOut] = []
            text = "\n\n".join(filter(str.strip, _cells(notebook, left_out)))
        except (ValueError, AttributeError, KeyError, TypeError, nbformat.ValidationError) as error:
            raise InputError(
                f"{path} is not a readable notebook ({error!s:.200}). Save it again."
            ) from None
    title = re.match(r"\s*# +(.+)", text)
    return StructuredText(text, title[1] if title else "", left_out=left_out)


def _cells(notebook: Any, left_out: list[LeftOut]) -> Iterator[str]:
    """Yield each cell and each output as Markdown, adding to `left_out` what is not kept.

    An output with an image is left out whole, and long plain output is cut.
    """
    language = notebook.metadata.get("language_info", {}).get("name", "")
    for cell in notebook.cells:
        yield cell.source if cell.cell_type == "markdown" else _fenced(cell.source, language)
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            error = f"{output.get('ename')}: {output.get('evalue')}" if "ename" in output else ""
            text = _COLOURS.sub("", output.get("text") or data.get("text/plain") or error)
            if any(kind.startswith("image/") for kind in data):
                left_out.append(LeftOut("an image in an output"))
            elif "text/markdown" in data:
                yield data["text/markdown"]
            elif "text/html" in data:
                yield _from_html(data["text/html"]).text or _fenced(text)
            else:
                yield _fenced(text[:_LONGEST_OUTPUT])
                if len(text) > _LONGEST_OUTPUT:
                    left_out.append(LeftOut("the end of a long output", text[_LONGEST_OUTPUT:]))


def _fenced(text: str, language: str = "") -> str:
    """Return the text as a Markdown code block, or an empty string if it is blank."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}" if text.strip() else ""


def mail_document(path: Path, read_attachment: ReadAttachment) -> StructuredText:
    """Read an e-mail with its attachments. Its addresses and its date become metadata.

    An attachment that cannot be read is listed in `left_out`.
    """
    data = read_bytes(path, MAX_JSON_BYTES).removeprefix(b"\xef\xbb\xbf")
    message = email.message_from_bytes(data, policy=email.policy.default)
    left_out: list[LeftOut] = []
    try:
        text = "\n\n".join(filter(str.strip, _mail_parts(message, read_attachment, left_out)))
        metadata = {name: str(message[name]) for name in ("from", "to", "cc") if message[name]}
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a readable e-mail ({error}). Export it again.") from None
    with suppress(ValueError):
        metadata["date"] = parsedate_to_datetime(str(message["date"])).isoformat()
    if "\ufffd" in text:
        left_out.append(LeftOut("characters that are not in the declared encoding"))
    return StructuredText(text, str(message["subject"] or "").strip(), metadata, left_out=left_out)


def _mail_parts(
    part: Any, read_attachment: ReadAttachment, left_out: list[LeftOut]
) -> Iterator[str]:
    """Yield the headers and the text of a part, with forwarded messages and attachments.

    Of alternatives, only the last readable one counts. Attachments that cannot be read are added to
    `left_out`.
    """
    yield "\n".join(
        f"{name}: {part[name]}" for name in ("From", "To", "Cc", "Date", "Subject") if part[name]
    )
    kind = part.get_content_type()
    children = part.get_payload() if part.is_multipart() else []
    if kind == "multipart/alternative":
        readable = [child for child in children if child.get_content_type().startswith(_READABLE)]
        children = readable[-1:]  # the last is the one that a person sees
    for child in children:
        yield from _mail_parts(child, read_attachment, left_out)
    if kind.startswith("text/"):
        if part.get_filename():
            yield f"Attachment: {part.get_filename()}"
        text = part.get_payload(decode=True).decode(part.get_content_charset("utf-8"), "replace")
        yield _from_html(text).text if kind == "text/html" else text.replace("\r\n", "\n")
    elif not part.is_multipart():
        name = part.get_filename() or kind
        yield f"Attachment: {name}"
        try:
            document = read_attachment(name, part.get_payload(decode=True) or b"")
        except (InputError, MissingExtraError):
            document = None
        if document is None or not document.text.strip():
            left_out.append(LeftOut(f"the attachment {name!r}"))
        else:
            left_out += document.left_out
            yield document.text


def book_document(path: Path) -> StructuredText:
    """Read an EPUB file as Markdown, with its chapters in reading order."""
    from iter_plugins.ingest.drawings import opened
    from iter_plugins.ingest.html import from_markup

    with opened(path, "EPUB") as package:
        name = package.xml("META-INF/container.xml").find(".//{*}rootfile").get("full-path")
        contents = package.xml(name)
        files = {item.get("id"): unquote(item.get("href")) for item in contents.iter("{*}item")}
        encryption = package.xml("META-INF/encryption.xml")
        encrypted = {reference.get("URI") for reference in encryption.iter("{*}CipherReference")}
        folder = posixpath.dirname(name)
        parts = [
            posixpath.normpath(posixpath.join(folder, files[reference.get("idref")]))
            for reference in contents.iter("{*}itemref")
        ]
        if encrypted.intersection(parts):
            raise ValueError("it is encrypted")
        chapters = [
            from_markup(package.zip.read(part), is_xml=True, is_web_page=False).text
            for part in parts
        ]
    title = contents.findtext(".//{*}title") or ""
    author = contents.findtext(".//{*}creator")
    metadata = {"author": author} if author else {}
    return StructuredText("\n\n".join(filter(None, chapters)), title, metadata)


def _from_html(markup: str) -> StructuredText:
    """Convert HTML to Markdown, without removing navigation."""
    from iter_plugins.ingest.html import from_markup

    return from_markup(markup, is_web_page=False)
