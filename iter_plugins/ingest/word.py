"""Reading Word files. What mammoth would pass over is first written into the body as plain text."""

from __future__ import annotations

import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import mammoth
from lxml import etree

from iter_plugins.ingest.drawings import (
    Element,
    Package,
    attribute,
    opened,
    paragraphs,
    tag,
    text_of,
    value_at,
)
from iter_plugins.ingest.html import from_markup
from iter_plugins.ingest.numbers import spelt
from iter_plugins.ingest.records import LeftOut, StructuredText

_STYLES = "p[style-name='Title'] => h1:fresh\nstrike => s"
_BLOCK = "\U000f0002"
"""Stands for a line break of ready Markdown, such as a chart's table."""


def word_document(path: Path) -> StructuredText:
    with opened(path, "Word") as package:
        [main] = package.parts("", "officeDocument")
        root, left_out = package.xml(main), list[LeftOut]()
        _write_out(package, main, root, left_out)
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as copy:
            for name in (one for one in package.zip.namelist() if one.endswith((".xml", ".rels"))):
                copy.writestr(
                    name, etree.tostring(root) if name == main else package.zip.read(name)
                )
        no_images = mammoth.images.img_element(lambda _: {})
        markup = mammoth.convert_to_html(file, style_map=_STYLES, convert_image=no_images).value
    document = from_markup(markup, is_web_page=False)
    return replace(document, text=document.text.replace(_BLOCK, "\n"), left_out=left_out)


def _write_out(package: Package, main: str, root: Element, left_out: list[LeftOut]) -> None:
    body, related = root.find("{*}body"), package.related(main)
    comments = {
        attribute(
            one, "id"
        ): f"Comment by {attribute(one, 'author') or 'someone'}: {paragraphs(one)}"
        for part in package.parts(main, "comments")
        for one in package.xml(part)
    }
    numbering = Numbering(
        *(package.xml("".join(package.parts(main, kind)[:1])) for kind in ("numbering", "styles"))
    )
    for paragraph in list(body.iter("{*}p")):
        numbering.write(paragraph)
    for equation in list(body.iter("{*}oMath")):
        holder = next(equation.iterancestors("{*}oMathPara"), equation)
        holder.addprevious(_run(body, text_of(equation)))
    for paragraph in reversed(list(body.iter("{*}p"))):  # inner ones first
        boxes = list(paragraph.iter("{*}txbxContent"))
        further = [block for box in boxes for block in box]
        texts = [
            comments.get(attribute(one, "id"), "") for one in paragraph.iter("{*}commentReference")
        ]
        texts += [one.get("string", "") for one in paragraph.iter("{*}textpath")]
        texts += (
            package.drawn(paragraph, related)
            if next(paragraph.iterancestors("{*}txbxContent"), None) is None
            else ()
        )
        for block in reversed([*further, *(_paragraph(body, text) for text in texts if text)]):
            paragraph.addnext(block)
    for one in list(body.iter("{*}oMathPara", "{*}oMath", "{*}commentReference")):
        one.getparent().remove(one)
    left_out += [LeftOut("an embedded object") for _ in body.iter("{*}OLEObject", "{*}altChunk")]
    for text in reversed(list(_margins(package, main, "header"))):
        body.insert(0, _paragraph(body, text))
    body.extend(_paragraph(body, text) for text in _margins(package, main, "footer"))


def _margins(package: Package, main: str, kind: str) -> Iterator[str]:
    """Each text once, with watermarks. A bare page number is none."""
    texts = []
    for root in map(package.xml, package.parts(main, kind)):
        texts += [
            *paragraphs(root).split("\n\n"),
            *(one.get("string", "") for one in root.iter("{*}textpath")),
        ]
    return (text for text in dict.fromkeys(texts) if re.search(r"[^\W\d]|\d{4}", text))


def _run(like: Element, text: str) -> Element:
    run = etree.Element(_named(like, "r"))
    etree.SubElement(run, _named(like, "t")).text = text.replace("\n", _BLOCK)
    return run


def _paragraph(like: Element, text: str) -> Element:
    paragraph = etree.Element(_named(like, "p"))
    paragraph.append(_run(like, text))
    return paragraph


def _named(like: Element, name: str) -> str:
    return str(like.tag).removesuffix(tag(like)) + name


class Numbering:
    """Word stores no numbers, but counts them as it shows lists, clauses and headings."""

    def __init__(self, numbering: Element, styles: Element) -> None:
        self._styles = {attribute(one, "styleId"): one for one in styles.iter("{*}style")}
        self._lists = {attribute(one, "numId"): one for one in numbering.findall("{*}num")}
        self._kinds = {
            attribute(one, "abstractNumId"): one for one in numbering.findall("{*}abstractNum")
        }
        self._counts = defaultdict[str, dict[int, int]](dict)
        self._restarted: set[tuple[str, int]] = set()

    def write(self, paragraph: Element) -> None:
        """Puts its number in front of a paragraph, which then is no item of a list."""
        key, depth = (
            self._inherited(paragraph, "numId"),
            int(self._inherited(paragraph, "ilvl") or 0),
        )
        if (level := self._level(key, depth)) is None or value_at(level, "numFmt") in (
            "bullet",
            "none",
        ):
            return
        counts = self._counts[value_at(self._lists[key], "abstractNumId")]
        restart = value_at(self._override(key, depth), "startOverride")
        if restart and (key, depth) not in self._restarted:
            self._restarted.add((key, depth))
            counts[depth] = int(restart) - 1
        for above in range(depth):
            counts.setdefault(above, self._start(key, above))
        counts[depth] = counts.get(depth, self._start(key, depth) - 1) + 1
        for deeper in [one for one in counts if one > depth]:
            del counts[deeper]

        def number(place: re.Match[str]) -> str:
            at = int(place[1]) - 1
            style = (
                ""
                if level.find("{*}isLgl") is not None
                else value_at(self._level(key, at), "numFmt")
            )
            return spelt(counts.get(at, 1), style)

        if (properties := paragraph.find("{*}pPr")) is None:
            paragraph.insert(0, properties := etree.Element(_named(paragraph, "pPr")))
        etree.strip_elements(properties, "{*}numPr")
        no_list = etree.SubElement(properties, _named(paragraph, "numPr"))
        for name in ("ilvl", "numId"):
            etree.SubElement(no_list, _named(paragraph, name), {_named(paragraph, "val"): "0"})
        if text_of(paragraph).strip():
            properties.addnext(
                _run(paragraph, re.sub(r"%(\d)", number, value_at(level, "lvlText")) + " ")
            )

    def _inherited(self, paragraph: Element, name: str) -> str:
        holder, style = paragraph, value_at(paragraph, "pPr/pStyle")
        for _ in range(10):
            if (found := value_at(holder, f"pPr/numPr/{name}")) or style not in self._styles:
                return found
            holder = self._styles[style]
            style = value_at(holder, "basedOn")
        return ""

    def _override(self, key: str, depth: int) -> Element | None:
        return _at_depth(self._lists.get(key), "{*}lvlOverride", depth)

    def _level(self, key: str, depth: int) -> Element | None:
        kind = self._kinds.get(value_at(self._lists.get(key), "abstractNumId"))
        if style := value_at(kind, "numStyleLink"):
            kind = next(
                (one for one in self._kinds.values() if value_at(one, "styleLink") == style), kind
            )
        own = _at_depth(self._override(key, depth), "{*}lvl", depth)
        return _at_depth(kind, "{*}lvl", depth) if own is None else own

    def _start(self, key: str, depth: int) -> int:
        return int(value_at(self._level(key, depth), "start") or 1)


def _at_depth(parent: Element | None, name: str, depth: int) -> Element | None:
    found = () if parent is None else parent.findall(name)
    return next((one for one in found if attribute(one, "ilvl") == str(depth)), None)
