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
    """Read a .docx file as Markdown.

    Comments, headers and footers become text. Images are dropped.
    """
    with opened(path, "Word") as package:
        [main] = package.parts("", "officeDocument")
        root = package.xml(main)
        left_out = _write_out(package, main, root)
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as copy:
            for name in package.zip.namelist():
                if name.endswith((".xml", ".rels")):
                    data = etree.tostring(root) if name == main else package.zip.read(name)
                    copy.writestr(name, data)
        no_images = mammoth.images.img_element(lambda _: {})
        markup = mammoth.convert_to_html(file, style_map=_STYLES, convert_image=no_images).value
    document = from_markup(markup, is_web_page=False)
    return replace(document, text=document.text.replace(_BLOCK, "\n"), left_out=left_out)


def _write_out(package: Package, main: str, root: Element) -> list[LeftOut]:
    """Write numbers, equations, comments, drawings, headers and footers into the body as text.

    Return what cannot be written out.
    """
    body = root.find("{*}body")
    related = package.related(main)
    comments = _comments(package, main)
    numbering = Numbering(
        _first_part(package, main, "numbering"), _first_part(package, main, "styles")
    )
    for paragraph in list(body.iter("{*}p")):
        numbering.write(paragraph)
    for equation in list(body.iter("{*}oMath")):
        holder = next(equation.iterancestors("{*}oMathPara"), equation)
        holder.addprevious(_run(body, text_of(equation)))
    for paragraph in reversed(list(body.iter("{*}p"))):  # inner ones first
        blocks = [block for box in paragraph.iter("{*}txbxContent") for block in box]
        texts = [
            comments.get(attribute(reference, "id"), "")
            for reference in paragraph.iter("{*}commentReference")
        ]
        texts += _word_art(paragraph)
        is_in_text_box = next(paragraph.iterancestors("{*}txbxContent"), None) is not None
        if not is_in_text_box:
            texts += package.drawn(paragraph, related)
        blocks += [_paragraph(body, text) for text in texts if text]
        for block in reversed(blocks):
            paragraph.addnext(block)
    for written in list(body.iter("{*}oMathPara", "{*}oMath", "{*}commentReference")):
        written.getparent().remove(written)
    left_out = [LeftOut("an embedded object") for _ in body.iter("{*}OLEObject", "{*}altChunk")]
    for text in reversed(list(_margins(package, main, "header"))):
        body.insert(0, _paragraph(body, text))
    body.extend(_paragraph(body, text) for text in _margins(package, main, "footer"))
    return left_out


def _comments(package: Package, main: str) -> dict[str, str]:
    """Return the text of each comment, with its author, by its id."""
    comments: dict[str, str] = {}
    for part in package.parts(main, "comments"):
        for comment in package.xml(part):
            author = attribute(comment, "author") or "someone"
            comments[attribute(comment, "id")] = f"Comment by {author}: {paragraphs(comment)}"
    return comments


def _first_part(package: Package, main: str, kind: str) -> Element:
    """Return the first part of this kind that `main` refers to, or an empty element."""
    names = package.parts(main, kind)
    return package.xml(names[0] if names else "")


def _word_art(root: Element) -> list[str]:
    """Return the texts that are drawn along a path, such as watermarks."""
    return [drawn.get("string", "") for drawn in root.iter("{*}textpath")]


def _margins(package: Package, main: str, kind: str) -> Iterator[str]:
    """Return each text of the headers or footers once, with watermarks.

    One without a letter or four digits in a row is dropped as a page number.
    """
    texts: list[str] = []
    for root in map(package.xml, package.parts(main, kind)):
        texts += paragraphs(root).split("\n\n")
        texts += _word_art(root)
    return (text for text in dict.fromkeys(texts) if re.search(r"[^\W\d]|\d{4}", text))


def _run(like: Element, text: str) -> Element:
    """Return a new run of text in the namespace of `like`, with `_BLOCK` for line breaks."""
    run = etree.Element(_named(like, "r"))
    etree.SubElement(run, _named(like, "t")).text = text.replace("\n", _BLOCK)
    return run


def _paragraph(like: Element, text: str) -> Element:
    """Return a new paragraph with this text, in the namespace of `like`."""
    paragraph = etree.Element(_named(like, "p"))
    paragraph.append(_run(like, text))
    return paragraph


def _named(like: Element, name: str) -> str:
    """Return the tag `name` in the namespace of `like`."""
    return str(like.tag).removesuffix(tag(like)) + name


class Numbering:
    """Counts the items of lists, clauses and headings, as Word stores no numbers for them."""

    def __init__(self, numbering: Element, styles: Element) -> None:
        self._styles = {attribute(style, "styleId"): style for style in styles.iter("{*}style")}
        self._lists = {attribute(entry, "numId"): entry for entry in numbering.findall("{*}num")}
        self._definitions = {
            attribute(definition, "abstractNumId"): definition
            for definition in numbering.findall("{*}abstractNum")
        }
        self._counts: defaultdict[str, dict[int, int]] = defaultdict(dict)
        """For each list definition, the last number at each depth."""
        self._restarted: set[tuple[str, int]] = set()

    def write(self, paragraph: Element) -> None:
        """Count a numbered paragraph, write its number in front, and take it out of its list.

        Bullets are left alone. An empty paragraph is counted but gets no number.
        """
        list_id = self._inherited(paragraph, "numId")
        depth = int(self._inherited(paragraph, "ilvl") or 0)
        level = self._level(list_id, depth)
        if level is None or value_at(level, "numFmt") in ("bullet", "none"):
            return
        counts = self._count_item(list_id, depth)

        def number(placeholder: re.Match[str]) -> str:
            shown_depth = int(placeholder[1]) - 1
            is_all_decimal = level.find("{*}isLgl") is not None
            style = "" if is_all_decimal else value_at(self._level(list_id, shown_depth), "numFmt")
            return spelt(counts.get(shown_depth, 1), style)

        properties = _take_out_of_list(paragraph)
        if text_of(paragraph).strip():
            label = re.sub(r"%(\d)", number, value_at(level, "lvlText"))
            properties.addnext(_run(paragraph, f"{label} "))

    def _count_item(self, list_id: str, depth: int) -> dict[int, int]:
        """Count one more item of a list, and return the current number at each depth."""
        counts = self._counts[value_at(self._lists[list_id], "abstractNumId")]
        restart = value_at(self._override(list_id, depth), "startOverride")
        if restart and (list_id, depth) not in self._restarted:
            self._restarted.add((list_id, depth))
            counts[depth] = int(restart) - 1
        for above in range(depth):
            counts.setdefault(above, self._start(list_id, above))
        counts[depth] = counts.get(depth, self._start(list_id, depth) - 1) + 1
        for deeper in [counted for counted in counts if counted > depth]:
            del counts[deeper]
        return counts

    def _inherited(self, paragraph: Element, name: str) -> str:
        """Return a numbering property of the paragraph, or of the nearest style that sets it."""
        holder = paragraph
        style = value_at(paragraph, "pPr/pStyle")
        for _ in range(10):  # styles may be based on each other in a circle
            found = value_at(holder, f"pPr/numPr/{name}")
            if found or style not in self._styles:
                return found
            holder = self._styles[style]
            style = value_at(holder, "basedOn")
        return ""

    def _override(self, list_id: str, depth: int) -> Element | None:
        """Return what a list changes of its definition at this depth, if anything."""
        return _at_depth(self._lists.get(list_id), "{*}lvlOverride", depth)

    def _level(self, list_id: str, depth: int) -> Element | None:
        """Return the element that says how a list is numbered at this depth."""
        definition = self._definitions.get(value_at(self._lists.get(list_id), "abstractNumId"))
        if style := value_at(definition, "numStyleLink"):
            linked = (
                other
                for other in self._definitions.values()
                if value_at(other, "styleLink") == style
            )
            definition = next(linked, definition)
        own = _at_depth(self._override(list_id, depth), "{*}lvl", depth)
        return _at_depth(definition, "{*}lvl", depth) if own is None else own

    def _start(self, list_id: str, depth: int) -> int:
        """Return the number of a list's first item at this depth."""
        return int(value_at(self._level(list_id, depth), "start") or 1)


def _take_out_of_list(paragraph: Element) -> Element:
    """Switch off the paragraph's numbering, and return its element of properties."""
    properties = paragraph.find("{*}pPr")
    if properties is None:
        properties = etree.Element(_named(paragraph, "pPr"))
        paragraph.insert(0, properties)
    etree.strip_elements(properties, "{*}numPr")
    no_list = etree.SubElement(properties, _named(paragraph, "numPr"))
    for name in ("ilvl", "numId"):
        etree.SubElement(no_list, _named(paragraph, name), {_named(paragraph, "val"): "0"})
    return properties


def _at_depth(parent: Element | None, name: str, depth: int) -> Element | None:
    """Return the first child with this tag that is for this depth of a list."""
    found = () if parent is None else parent.findall(name)
    return next((child for child in found if attribute(child, "ilvl") == str(depth)), None)
