"""Reading OpenDocument text, by way of HTML. An element that is not known here keeps its text."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from html import escape
from pathlib import Path

from lxml import etree

from iter_plugins.ingest.drawings import Element, Package, attribute, opened, tag
from iter_plugins.ingest.html import from_markup
from iter_plugins.ingest.numbers import spelt
from iter_plugins.ingest.records import StructuredText

_AS_HTML = {"p": "p", "table": "table", "table-row": "tr", "text-box": "div", "list-header": "div"}
_NOT_SHOWN = re.compile(
    r"tracked-changes|binary-data|desc|image|creator(-initials)?|sender-initials|date-string|page-(number|count)"
    r"|note-citation|number|covered-table-cell|.*-(source|decls)|categories"
)
_COUNTED_AS = {"a": "lowerLetter", "A": "upperLetter", "i": "lowerRoman", "I": "upperRoman"}
"""Word's name for each of OpenDocument's number formats."""
_MOST_REPEATED = 100
"""The most copies that are written of a repeated table cell."""


def open_document(path: Path) -> StructuredText:
    """Read an .odt file as Markdown, with its headers and footers."""
    with opened(path, "OpenDocument") as package:
        content = package.xml("content.xml")
        styles = package.xml("styles.xml")
        writer = HtmlWriter(package, [styles, content])
        headers = _margins(writer, styles, "header")
        footers = _margins(writer, styles, "footer")
        markup = headers + writer.html(content.find("{*}body")) + footers
    return from_markup(markup, is_web_page=False)


def _margins(writer: HtmlWriter, styles: Element, kind: str) -> str:
    """Return the HTML of each different "header" or "footer" of the pages."""
    margins = [
        writer.html(child)
        for page in styles.iter("{*}master-page")
        for child in page
        if tag(child).startswith(kind)
    ]
    return "".join(dict.fromkeys(margins))


class HtmlWriter:
    """Writes OpenDocument elements as HTML, counting list items and headings as it goes."""

    def __init__(self, package: Package, roots: list[Element]) -> None:
        self._package = package
        self._styles: dict[tuple[str, str], Element] = {}
        """By tag and name. The one outline style goes without its name."""
        for root in roots:
            for style in root.iter("{*}style", "{*}list-style", "{*}outline-style"):
                name = "" if tag(style) == "outline-style" else attribute(style, "name")
                self._styles[tag(style), name] = style
        self._counts: defaultdict[str, dict[int, int]] = defaultdict(dict)
        """For each list, by its id and also by its style: the last number at each level."""

    def html(self, node: Element, lists: tuple[Element, ...] = ()) -> str:
        """Return an element as HTML. `lists` are the lists around it, outermost first.

        It counts list items and headings, so a second call numbers on. What is not shown, such as
        tracked changes, gives an empty string.
        """
        name = tag(node)
        if _NOT_SHOWN.fullmatch(name) or "purl.org/dc" in node.tag:
            return ""
        if name in ("s", "tab"):
            return " "
        if name == "line-break":
            return "<br>"
        if name == "object":
            return self._object(node)
        if name == "list":
            if tag(node.getparent()) == "list-item":
                lists = (*lists, node)
            else:
                self._start_list(node)
                lists = (node,)
        label = self._label(node, lists)
        children = "".join(self.html(child, lists) + escape(child.tail or "") for child in node)
        return self._wrapped(node, label, escape(node.text or "") + children)

    def _wrapped(self, node: Element, label: str, inner: str) -> str:
        """Return the HTML of an element, given its number and the HTML of its content."""
        name = tag(node)
        style_name = attribute(node, "style-name")
        style = self._styles.get(("style", style_name))
        if name == "h" or "Title" in (style_name, attribute(style, "parent-style-name")):
            level = min(int(attribute(node, "outline-level") or 1), 6)
            return f"<h{level}>{label}{inner}</h{level}>"
        if name == "list-item":
            if not _has_own_content(node):
                return inner
            return re.sub(r"<(p|h\d)>", lambda start: start[0] + (label or "- "), inner, count=1)
        if name == "table-cell":
            rows = int(attribute(node, "number-rows-spanned") or 1)
            columns = int(attribute(node, "number-columns-spanned") or 1)
            copies = min(int(attribute(node, "number-columns-repeated") or 1), _MOST_REPEATED)
            return f"<td rowspan={rows} colspan={columns}>{inner}</td>" * copies
        if name in ("note", "annotation"):
            kind = "Note" if name == "note" else "Comment"
            return f" ({kind}: {re.sub('</?p>', ' ', inner).strip()}) "
        if name == "a":
            return f'<a href="{escape(attribute(node, "href"))}">{inner}</a>'
        if name == "span" and style is not None:
            position = attribute(style.find("{*}text-properties"), "text-position")
            if position.startswith(("sub", "-")):
                return f"<sub>{inner}</sub>"
            if position and not position.startswith("0"):
                return f"<sup>{inner}</sup>"
        if name in _AS_HTML:
            return f"<{_AS_HTML[name]}>{inner}</{_AS_HTML[name]}>"
        return inner

    def _object(self, node: Element) -> str:
        """Return an embedded formula as MathML, or an embedded chart's content as HTML."""
        name = posixpath.normpath(f"{attribute(node, 'href')}/content.xml")
        root = next(iter(node.findall("{*}math")), self._package.xml(name))
        if tag(root) == "math":
            return str(etree.tostring(root, encoding="unicode"))
        return "".join(map(self.html, root.findall("{*}body")))

    def _start_list(self, outer: Element) -> None:
        """Set up the counts of an outermost list, which may continue those of an earlier one."""
        style = attribute(outer, "style-name")
        earlier = attribute(outer, "continue-list")
        goes_on = earlier or attribute(outer, "continue-numbering") == "true"
        self._counts[style] = self._counts[earlier or style] if goes_on else {}
        self._counts[attribute(outer, "id")] = self._counts[style]

    def _label(self, node: Element, lists: tuple[Element, ...]) -> str:
        """Count a list item or a heading and return its number, which the file does not store.

        Any other element, or one that is not numbered, gives an empty string.
        """
        if tag(node) == "list-item" and _has_own_content(node):
            style_tag = "list-style"
            style_name = attribute(lists[0], "style-name")
            depth = len(lists)
        elif tag(node) == "h" and not lists and attribute(node, "is-list-header") != "true":
            style_tag = "outline-style"
            style_name = ""
            depth = int(attribute(node, "outline-level") or 1)
        else:
            return ""
        style = self._styles.get((style_tag, style_name), ())
        levels = {int(attribute(level, "level")): level for level in style}
        own = levels.get(depth)
        if not attribute(own, "num-format"):
            return ""
        counts = self._counts[style_name or "#"]
        following = counts[depth] + 1 if depth in counts else (attribute(own, "start-value") or 1)
        counts[depth] = int(attribute(node, "start-value") or following)
        for deeper in [counted for counted in counts if counted > depth]:
            del counts[deeper]
        first_shown = depth + 1 - int(attribute(own, "display-levels") or 1)
        numbers: list[str] = []
        for shown in range(first_shown, depth + 1):
            number_style = _COUNTED_AS.get(attribute(levels.get(shown), "num-format"), "")
            numbers.append(spelt(counts.get(shown, 1), number_style))
        prefix = attribute(own, "num-prefix")
        suffix = attribute(own, "num-suffix")
        return escape(f"{prefix}{'.'.join(numbers)}{suffix} ")


def _has_own_content(item: Element) -> bool:
    """Return whether a list item holds anything but further lists."""
    return any(tag(child) != "list" for child in item)
