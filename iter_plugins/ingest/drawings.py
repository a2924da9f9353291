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
        self.file = io.BytesIO(data)
        self.zip = zipfile.ZipFile(self.file)
        if sum(part.file_size for part in self.zip.infolist()) > MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to over {MAX_UNPACKED_BYTES:,} bytes")

    def xml(self, name: str) -> Element:
        """An empty element for a part that is missing."""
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
        """By id: the kind and the name of each part that a part refers to."""
        folder, file = posixpath.split(name)
        return {
            one.get("Id"): (
                one.get("Type").rpartition("/")[2],
                posixpath.normpath(posixpath.join(folder, unquote(one.get("Target")))).lstrip("/"),
            )
            for one in self.xml(posixpath.join(folder, "_rels", f"{file}.rels"))
        }

    def parts(self, name: str, *kinds: str) -> list[str]:
        return [part for kind, part in self.related(name).values() if kind in kinds]

    def drawn(self, frame: Element, related: dict[str, tuple[str, str]]) -> Iterator[str]:
        """The charts and diagrams in a frame, as Markdown."""
        for one in frame.iter("{*}chart", "{*}relIds"):
            _, part = related.get(attribute(one, "id") or attribute(one, "dm"), ("", ""))
            yield _chart(self.xml(part)) if tag(one) == "chart" else paragraphs(self.xml(part))


@contextmanager
def opened(path: Path, program: str) -> Iterator[Package]:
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
    return str(element.tag).rpartition("}")[2]


def attribute(element: Element | None, name: str) -> str:
    items = () if element is None else element.items()
    return next(
        (str(value) for key, value in reversed(items) if key.rpartition("}")[2] == name), ""
    )


def value_at(element: Element | None, path: str) -> str:
    """The `val` of the element at a path such as "pPr/pStyle"."""
    steps = "/".join(f"{{*}}{step}" for step in path.split("/"))
    return attribute(None if element is None else element.find(steps), "val")


def text_of(element: Element) -> str:
    """Of a paragraph, with its equations and raised figures written out."""
    name = tag(element)
    if name == "oMath":
        return f" {_equation(element)} "
    if name == "t":
        baseline = attribute(element.getparent().find("{*}rPr"), "baseline")
        is_raised = (
            baseline[:1] in "123456789" and baseline and (element.text or "")[:1] in "-0123456789"
        )
        return "^" * bool(is_raised) + (element.text or "")
    if name in ("br", "tab", "cr"):
        return " "
    return "".join(map(text_of, element)) + " " * (name == "p")


def paragraphs(root: Element) -> str:
    found = (one for one in root.iter("{*}p") if not any(True for _ in one.iterancestors("{*}p")))
    return "\n\n".join(filter(None, (" ".join(text_of(one).split()) for one in found)))


_FORMS = {
    "f": "{num}/{den}", "sSup": "{e}^{sup}", "sSub": "{e}_{sub}", "sSubSup": "{e}_{sub}^{sup}",
    "sPre": "_{sub}^{sup} {e}", "rad": "{deg}\u221a{e}", "limLow": "{e}_{lim} ",
    "limUpp": "{e}^{lim} ", "nary": " {sign}_{sub}^{sup} {e}", "func": " {fName} {e}",
}  # fmt: skip


def _equation(element: Element) -> str:
    """In one line, with brackets wherever two parts could run together."""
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
        sides = [element.find(f"{{*}}dPr/{{*}}{side}Chr") for side in ("beg", "end")]
        left, right = (
            usual if one is None else attribute(one, "val")
            for one, usual in zip(sides, "()", strict=True)
        )
        return left + ", ".join(inner) + right
    if name in ("m", "mr", "eqArr"):
        return (", " if name == "mr" else "; ").join(inner)
    return (element.text or "") if name == "t" else "".join(map(_equation, element))


def _chart(root: Element) -> str:
    """Its titles, and its figures as a table with a column for each series."""
    columns: list[tuple[str, dict[str, str]]] = []
    for series in root.iter("{*}ser"):
        labels, values = (_points(series, *names) for names in (("cat", "xVal"), ("val", "yVal")))
        if labels and ("", labels) not in columns:
            columns.append(("", labels))
        columns.append(
            (
                " ".join(_points(series, "tx").values())
                or series.findtext("{*}tx/{*}v")
                or "Value",
                values,
            )
        )
    places = sorted({int(at) for _, points in columns for at in points})
    rows = [
        [name for name, _ in columns],
        *([points.get(str(at), "") for _, points in columns] for at in places),
    ]
    titles = [" ".join(v.text or "" for v in title.iter("{*}v")) for title in root.iter("{*}title")]
    return "\n\n".join(filter(None, [*titles, paragraphs(root), grids.table(rows)]))


def _points(series: Element, *names: str) -> dict[str, str]:
    points: dict[str, str] = {}
    for holder in (one for one in series if tag(one) in names):
        code = holder.findtext(".//{*}formatCode")
        for point in holder.iter("{*}pt"):
            text = point.findtext("{*}v") or ""
            with suppress(ValueError, OverflowError):
                number: Any = (
                    from_excel(float(text)) if code and is_date_format(code) else float(text)
                )
                text = shown(number, code) if code else text
            points[point.get("idx")] = f"{text} {points.get(point.get('idx'), '')}".strip()
    return points
