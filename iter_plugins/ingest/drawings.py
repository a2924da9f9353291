"""What Word, PowerPoint and Excel files share: their zip, equations, charts and diagrams."""

from __future__ import annotations

import io
import posixpath
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from lxml import etree
from openpyxl.styles.numbers import is_date_format
from openpyxl.utils.datetime import from_excel

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_UNPACKED_BYTES
from iter_plugins.ingest import grids
from iter_plugins.ingest.numbers import shown
from iter_plugins.system.files import read_bytes
from iter_plugins.text.markup import bracketed

Element = Any


class Package:
    """A zip of XML parts. Names are matched without their namespace, which has two spellings."""

    def __init__(self, data: bytes) -> None:
        """Open the bytes as a zip. Raise ValueError if it unpacks to too much."""
        self.file = io.BytesIO(data)
        self.zip = zipfile.ZipFile(self.file)
        if sum(part.file_size for part in self.zip.infolist()) > MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to over {MAX_UNPACKED_BYTES:,} bytes")

    def xml(self, name: str) -> Element:
        """Return the root element of a part, or an empty element if the part is missing.

        The part is parsed anew each time, without the fallbacks that repeat other content.
        """
        if name not in self.zip.NameToInfo:
            return etree.Element("missing")
        parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
        root = etree.fromstring(self.zip.read(name), parser)
        # A fallback repeats the choice before it, for older programs.
        for fallback in root.findall(".//{*}AlternateContent/{*}Fallback"):
            if fallback.getprevious() is not None:
                fallback.getparent().remove(fallback)
        return root

    def related(self, name: str) -> dict[str, tuple[str, str]]:
        """Return the kind and the name of each part that a part refers to, by relation id."""
        folder, file = posixpath.split(name)
        related: dict[str, tuple[str, str]] = {}
        for relation in self.xml(posixpath.join(folder, "_rels", f"{file}.rels")):
            kind = relation.get("Type").rpartition("/")[2]
            target = posixpath.join(folder, unquote(relation.get("Target")))
            related[relation.get("Id")] = (kind, posixpath.normpath(target).lstrip("/"))
        return related

    def parts(self, name: str, *kinds: str) -> list[str]:
        """Return the names of the parts of these kinds that a part refers to."""
        return [part for kind, part in self.related(name).values() if kind in kinds]

    def drawn(self, frame: Element, related: dict[str, tuple[str, str]]) -> Iterator[str]:
        """Yield the charts and diagrams in a frame, as Markdown."""
        for drawing in frame.iter("{*}chart", "{*}relIds"):
            _, part = related.get(attribute(drawing, "id") or attribute(drawing, "dm"), ("", ""))
            root = self.xml(part)
            yield _chart(root) if tag(drawing) == "chart" else paragraphs(root)


@contextmanager
def opened(path: Path, program: str) -> Iterator[Package]:
    """Open a file as a package. Any error inside the block becomes an InputError."""
    data = read_bytes(path, MAX_UNPACKED_BYTES)
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, never of text
            yield Package(data)
    except Exception as error:  # a damaged file can fail in any way
        raise InputError(
            f"{path} is not a readable {program} file ({error}). Remove its password, or save it "
            "again."
        ) from None


def tag(element: Element) -> str:
    """Return the element's tag without its namespace."""
    return str(element.tag).rpartition("}")[2]


def attribute(element: Element | None, name: str) -> str:
    """Return the attribute of this name in any namespace, or an empty string."""
    items = () if element is None else element.items()
    return next(
        (str(value) for key, value in reversed(items) if key.rpartition("}")[2] == name), ""
    )


def value_at(element: Element | None, path: str) -> str:
    """Return the `val` of the element at a path such as "pPr/pStyle", or an empty string."""
    steps = "/".join(f"{{*}}{step}" for step in path.split("/"))
    return attribute(None if element is None else element.find(steps), "val")


def text_of(element: Element) -> str:
    """Return an element's text, with its equations and raised figures written out."""
    name = tag(element)
    if name == "oMath":
        return f" {_equation(element)} "
    if name == "t":
        baseline = attribute(element.getparent().find("{*}rPr"), "baseline")
        text = element.text or ""
        is_raised = (
            baseline and baseline[0] in "123456789" and text.startswith(tuple("-0123456789"))
        )
        return f"^{text}" if is_raised else text
    if name in ("br", "tab", "cr"):
        return " "
    text = "".join(map(text_of, element))
    return f"{text} " if name == "p" else text


def paragraphs(root: Element) -> str:
    """Return the text of the outermost paragraphs under `root`, with blank lines between."""
    texts: list[str] = []
    for paragraph in root.iter("{*}p"):
        if next(paragraph.iterancestors("{*}p"), None) is None:
            texts.append(" ".join(text_of(paragraph).split()))
    return "\n\n".join(filter(None, texts))


_FORMS = {
    "f": "{num}/{den}", "sSup": "{e}^{sup}", "sSub": "{e}_{sub}", "sSubSup": "{e}_{sub}^{sup}",
    "sPre": "_{sub}^{sup} {e}", "rad": "{deg}\u221a{e}", "limLow": "{e}_{lim} ",
    "limUpp": "{e}^{lim} ", "nary": " {sign}_{sub}^{sup} {e}", "func": " {fName} {e}",
}  # fmt: skip
"""How each element of an equation is written in one line, from its parts."""


def _equation(element: Element) -> str:
    """Return an equation in one line, with brackets wherever two parts could run together."""
    name = tag(element)
    if name in _FORMS:
        parts = defaultdict(str, {tag(part): bracketed(_equation(part)) for part in element})
        parts["sign"] = value_at(element, "naryPr/chr") or "\u222b"
        written = _FORMS[name].format_map(parts).replace("_^ ", " ")
        return f" {written.strip()} "
    inner = [
        _equation(part).strip() for part in element.findall("{*}e") or element.findall("{*}mr")
    ]
    if name == "d":
        return (
            _bracket(element, "begChr", "(") + ", ".join(inner) + _bracket(element, "endChr", ")")
        )
    if name in ("m", "mr", "eqArr"):
        return (", " if name == "mr" else "; ").join(inner)
    return (element.text or "") if name == "t" else "".join(map(_equation, element))


def _bracket(element: Element, side: str, default: str) -> str:
    """Return the character that opens or closes a bracketed part of an equation."""
    chosen = element.find(f"{{*}}dPr/{{*}}{side}")
    return default if chosen is None else attribute(chosen, "val")


def _chart(root: Element) -> str:
    """Return a chart's titles, and its figures as a table with a column for each series."""
    columns: list[tuple[str, dict[str, str]]] = []
    for series in root.iter("{*}ser"):
        labels = _points(series, "cat", "xVal")
        values = _points(series, "val", "yVal")
        if labels and ("", labels) not in columns:
            columns.append(("", labels))
        name = " ".join(_points(series, "tx").values()) or series.findtext("{*}tx/{*}v") or "Value"
        columns.append((name, values))
    rows = [[name for name, _ in columns]]
    for index in sorted({int(index) for _, points in columns for index in points}):
        rows.append([points.get(str(index), "") for _, points in columns])
    titles = [
        " ".join(value.text or "" for value in title.iter("{*}v"))
        for title in root.iter("{*}title")
    ]
    return "\n\n".join(filter(None, [*titles, paragraphs(root), grids.table(rows)]))


def _points(series: Element, *names: str) -> dict[str, str]:
    """Return the formatted points in a series' children of these names, by their index."""
    points: dict[str, str] = {}
    for holder in (child for child in series if tag(child) in names):
        code = holder.findtext(".//{*}formatCode")
        for point in holder.iter("{*}pt"):
            text = point.findtext("{*}v") or ""
            if code:
                with suppress(ValueError, OverflowError):
                    value: Any = from_excel(float(text)) if is_date_format(code) else float(text)
                    text = shown(value, code)
            index = point.get("idx")
            points[index] = f"{text} {points.get(index, '')}".strip()
    return points
