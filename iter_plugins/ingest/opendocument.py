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
_MOST_REPEATED = 100


def open_document(path: Path) -> StructuredText:
    with opened(path, "OpenDocument") as package:
        content, styles = package.xml("content.xml"), package.xml("styles.xml")
        writer = HtmlWriter(package, [styles, content])
        top, bottom = (
            "".join(
                dict.fromkeys(
                    writer.html(one)
                    for page in styles.iter("{*}master-page")
                    for one in page
                    if tag(one).startswith(side)
                )
            )
            for side in ("header", "footer")
        )
        markup = top + writer.html(content.find("{*}body")) + bottom
    return from_markup(markup, is_web_page=False)


class HtmlWriter:
    def __init__(self, package: Package, roots: list[Element]) -> None:
        self._package = package
        found = [
            one
            for root in roots
            for one in root.iter("{*}style", "{*}list-style", "{*}outline-style")
        ]
        self._styles = {
            (tag(one), attribute(one, "name") * (tag(one) != "outline-style")): one for one in found
        }
        self._counts = defaultdict[str, dict[int, int]](dict)
        """For each list, by its id and also by its style: the last number at each level."""

    def html(self, node: Element, lists: tuple[Element, ...] = ()) -> str:
        name = tag(node)
        if _NOT_SHOWN.fullmatch(name) or "purl.org/dc" in node.tag:
            return ""
        if name in ("s", "tab", "line-break"):
            return "<br>" if name == "line-break" else " "
        if name == "object":
            return self._object(node)
        if name == "list":
            lists = (
                (*lists, node) if tag(node.getparent()) == "list-item" else (self._started(node),)
            )
        label = self._label(node, lists)
        inner = escape(node.text or "") + "".join(
            self.html(one, lists) + escape(one.tail or "") for one in node
        )
        style = self._styles.get(("style", attribute(node, "style-name")))
        if name == "h" or "Title" in (
            attribute(node, "style-name"),
            attribute(style, "parent-style-name"),
        ):
            level = min(int(attribute(node, "outline-level") or 1), 6)
            return f"<h{level}>{label}{inner}</h{level}>"
        if name == "list-item":
            is_bare = not any(tag(one) != "list" for one in node)
            return (
                inner
                if is_bare
                else re.sub(r"<(p|h\d)>", lambda start: start[0] + (label or "- "), inner, count=1)
            )
        if name == "table-cell":
            rows, columns, copies = (
                int(attribute(node, f"number-{one}") or 1)
                for one in ("rows-spanned", "columns-spanned", "columns-repeated")
            )
            return f"<td rowspan={rows} colspan={columns}>{inner}</td>" * min(
                copies, _MOST_REPEATED
            )
        if name in ("note", "annotation"):
            kind = "Note" if name == "note" else "Comment"
            return f" ({kind}: {re.sub('</?p>', ' ', inner).strip()}) "
        if name == "a":
            return f'<a href="{escape(attribute(node, "href"))}">{inner}</a>'
        position = attribute(
            None if style is None else style.find("{*}text-properties"), "text-position"
        )
        if name == "span" and position[:1] not in ("", "0"):
            return (
                f"<sub>{inner}</sub>"
                if position.startswith(("sub", "-"))
                else f"<sup>{inner}</sup>"
            )
        return f"<{_AS_HTML[name]}>{inner}</{_AS_HTML[name]}>" if name in _AS_HTML else inner

    def _object(self, node: Element) -> str:
        """A formula, or a chart with its table."""
        name = posixpath.normpath(f"{attribute(node, 'href')}/content.xml")
        root = next(iter(node.findall("{*}math")), self._package.xml(name))
        return (
            str(etree.tostring(root, encoding="unicode"))
            if tag(root) == "math"
            else "".join(map(self.html, root.findall("{*}body")))
        )

    def _started(self, outer: Element) -> Element:
        style, earlier = attribute(outer, "style-name"), attribute(outer, "continue-list")
        goes_on = earlier or attribute(outer, "continue-numbering") == "true"
        self._counts[style] = self._counts[earlier or style] if goes_on else {}
        self._counts[attribute(outer, "id")] = self._counts[style]
        return outer

    def _label(self, node: Element, lists: tuple[Element, ...]) -> str:
        """The number of an item or a heading, which the file does not store."""
        if tag(node) == "list-item" and any(tag(one) != "list" for one in node):
            key, depth = ("list-style", attribute(lists[0], "style-name")), len(lists)
        elif tag(node) == "h" and not lists and attribute(node, "is-list-header") != "true":
            key, depth = ("outline-style", ""), int(attribute(node, "outline-level") or 1)
        else:
            return ""
        levels = {int(attribute(one, "level")): one for one in self._styles.get(key, ())}
        if not attribute(own := levels.get(depth), "num-format"):
            return ""
        counts = self._counts[key[1] or "#"]
        following = counts[depth] + 1 if depth in counts else attribute(own, "start-value") or 1
        counts[depth] = int(attribute(node, "start-value") or following)
        for deeper in [one for one in counts if one > depth]:
            del counts[deeper]
        shown = range(depth + 1 - int(attribute(own, "display-levels") or 1), depth + 1)
        numbers = (
            spelt(counts.get(at, 1), _COUNTED_AS.get(attribute(levels.get(at), "num-format"), ""))
            for at in shown
        )
        return escape(
            f"{attribute(own, 'num-prefix')}{'.'.join(numbers)}{attribute(own, 'num-suffix')} "
        )
