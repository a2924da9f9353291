"""Reading HTML: the page's own content as Markdown, with its anchors."""

from __future__ import annotations

import codecs
import html
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, product
from pathlib import Path
from urllib.parse import quote, unquote

from html_to_markdown import ConversionOptions, PreprocessingOptions, convert
from selectolax.lexbor import LexborHTMLParser, LexborNode

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_DOCUMENT_CHARS
from iter_plugins.ingest import grids
from iter_plugins.ingest.documents import read_text
from iter_plugins.ingest.records import LeftOut, Mark, StructuredText
from iter_plugins.system.files import read_bytes
from iter_plugins.text.markup import LINK, bracketed

_OPTIONS = ConversionOptions(
    compact_tables=True,
    extract_metadata=False,
    skip_images=True,
    hidden_content="reachable",
    # Its own clean-up also drops forms, and some sites put the whole page in one.
    preprocessing=PreprocessingOptions(enabled=False),
)
_HEADINGS = "h1, h2, h3, h4, h5, h6"
_NEVER_SHOWN = (
    "script, style, template, datalist, svg :is(title, desc, defs, metadata), annotation, "
    "annotation-xml, rp"
)
_FURNITURE = (
    "nav, [role=navigation], [role=search], .navbar, .navheader, .navfooter, .breadcrumb, "
    ".breadcrumbs, .headerlink, .mw-editsection, .sr-only, .visually-hidden, .katex-html"
)
_NAVIGATION = re.compile(
    r"(site-?|page-?|sphinx)?(nav(bar|header|footer|igation)?|sidebar|breadcrumbs?|footer|toc|menu)"
    r"|banner|contentinfo|pagination|cookie-?(banner|consent|notice)"
    r"|table-?of-?contents|toctree-wrapper",
    re.IGNORECASE,
)
_BOXES = ".note, .tip, .warning, .caution, .important, .admonition, aside, blockquote, td, th"
# Private-use characters carry our marks through the converter.
_OPEN, _CLOSE = "\U000f0000", "\U000f0001"
_MARK = re.compile(rf"(?:^[ >*+-]*)?{_OPEN}(anchor|depth)=([^{_CLOSE}]*){_CLOSE}\n*", re.MULTILINE)
# The converter's own option for this also joins the lines of code.
_SOURCE_LINES = re.compile(r"(<pre\b.*?</pre>)|\n\s*", re.DOTALL)
_SELF_CLOSED = re.compile(
    rb"<(?!(?:br|hr|img|input|meta|link|col|area|wbr)\b)([a-zA-Z][\w:-]*+)((?:\s[^<>]*)?)/>"
)
_ESCAPED_ITEM = re.compile(r"^(\d*)\\(?=[-.)] )", re.MULTILINE)
_DEEPEST, _MOST_SPANNED = 100, 1_000
_MATH = {"mfrac": "{}/{}", "msup": "{}^{}", "msub": "{}_{}", "msubsup": "{}_{}^{}",
         "munder": "{}_{}", "mover": "{}^{}", "munderover": "{}_{}^{}",
         "mroot": "{1}\u221a{0}"}  # fmt: skip


def html_document(path: Path, encoding: str | None = None) -> StructuredText:
    data = read_bytes(path, MAX_DOCUMENT_CHARS)
    is_xml = ".xhtml" in path.name.lower() or b"<?xml" in data[:100] or b"DTD XHTML" in data[:300]
    if encoding:  # otherwise the page's own declaration counts
        data = codecs.BOM_UTF8 + read_text(path, encoding).encode()
    document = from_markup(data, is_xml=is_xml)
    if document.text.count("\ufffd") > data.count("\ufffd".encode()):
        raise InputError(
            f"{path} is not in the encoding that it declares. Save it as UTF-8, or name its "
            "encoding with encoding= (--encoding)."
        )
    return document


def from_markup(
    markup: str | bytes, *, is_xml: bool = False, is_web_page: bool = True
) -> StructuredText:
    if is_xml and isinstance(markup, bytes):  # to an HTML parser, <script/> never ends
        markup = _SELF_CLOSED.sub(rb"<\1\2></\1>", markup)
    page = LexborHTMLParser(markup, encoding=isinstance(markup, bytes))
    heading = page.css_first("head > title") or page.css_first("h1")
    title = " ".join(heading.text().split()) if heading else ""
    if (root := page.body) is None:
        return StructuredText("", title)
    _flatten(root)
    for node in reversed(root.css(_NEVER_SHOWN)):
        node.decompose()
    left_out = list(_dropped_navigation(root)) if is_web_page else []
    _write_out(root)
    for table in reversed(root.css("table")):
        _mend_table(table)
    _mark_structure(root)
    markdown = convert(_SOURCE_LINES.sub(r"\1 ", root.inner_html or ""), _OPTIONS).content or ""
    markdown = _ESCAPED_ITEM.sub(r"\1", markdown)
    parts, marks, offset = _MARK.split(LINK.sub(_bare_link, markdown).lstrip()), [], 0
    for text, kind, value in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
        offset += len(text)
        is_depth = kind == "depth"
        marks.append(
            Mark(offset, "depth", int(value))
            if is_depth
            else Mark(offset, "anchor", unquote(value))
        )
    return StructuredText("".join(parts[::3]).rstrip(), title, marks=marks, left_out=left_out)


def _flatten(root: LexborNode) -> None:
    """Tags that were never closed nest deeper than the converter goes."""
    waiting, deep = [(root, 0)], []
    while waiting:
        node, depth = waiting.pop()
        is_deep = depth >= _DEEPEST and any(True for child in node.iter())
        deep += [node] * (is_deep and (depth > _DEEPEST + 3 or node.tag in ("div", "font", "span")))
        waiting += [(child, depth + 1) for child in node.iter()]
    for node in deep:  # outermost first, so that each node moves once
        if node.tag not in ("font", "span", "b", "i", "u", "a", "em", "strong"):
            node.insert_before(_node("<br>"))
        node.unwrap()


def _dropped_navigation(root: LexborNode) -> Iterator[LeftOut]:
    """Only what is marked as navigation, or is mostly links. In doubt, text stays."""
    main = root.css_first("main, [role=main], article")
    inside = {node.mem_id for node in main.traverse()} if main else set()
    half, marked = _length(root) / 2, {node.mem_id for node in root.css(_FURNITURE)}
    # Innermost first, so that no node is touched after its parent has gone.
    for node in reversed(root.css(f"{_FURNITURE}, div, ul, ol, table, header, footer, aside")):
        names = " ".join(node.attributes.get(one) or "" for one in ("class", "id", "role")).split()
        is_named = any(map(_NAVIGATION.fullmatch, names)) or node.tag in (
            "header",
            "footer",
            "aside",
        )
        is_outside = bool(main) and node.mem_id not in inside
        is_marked = node.mem_id in marked
        if not (is_marked or is_named or is_outside) or node.css_first(
            "main, [role=main], article, h1"
        ):
            continue
        length, linked = _length(node), sum(map(_length, node.css("a[href]")))
        if (is_marked and length <= max(half, 2 * linked, 200)) or linked > (
            0.6 if is_named else 0.9
        ) * length:
            yield LeftOut("navigation", node.text(separator=" "))
            node.decompose()


def _write_out(root: LexborNode) -> None:
    """What a browser shows by other means than text in a line."""
    for node in reversed(root.css("math, svg, sup, sub, input, select, button, label, li[value]")):
        text, before = (
            " ".join(node.text(separator=" ").split()),
            (node.prev and node.prev.text()) or "",
        )
        kind, value = node.attributes.get("type") or "", node.attributes.get("value") or ""
        if node.tag in ("button", "label"):
            node.insert_before(" "), node.insert_after(" "), node.unwrap()  # type: ignore[func-returns-value]
        elif node.tag == "li":
            _replace(node, f"<p>{html.escape(value)}. {node.inner_html}</p>")
        elif node.tag in ("sup", "sub"):
            is_glued = re.search(r"\w$|\)$" if node.tag == "sup" else r"\d$", before[-1:])
            if is_glued and re.match(r"(?!(?:st|nd|rd|th|TM|e|er|re|o|a)$)[-+\u2212\w]", text):
                node.replace_with(("^" if node.tag == "sup" else "_") + bracketed(node.text()))
        elif kind in ("checkbox", "radio"):
            node.replace_with("[x] " if "checked" in node.attributes else "[ ] ")
        elif node.tag == "select":
            options = [
                o.text(strip=True) + " (selected)" * ("selected" in o.attributes)
                for o in node.css("option")
            ]
            node.replace_with(f" {', '.join(options)} ")
        elif node.tag == "input":
            is_shown = kind not in ("hidden", "password")
            node.replace_with(f" {value or node.attributes.get('placeholder') or ''} " * is_shown)
        else:
            node.replace_with(f" {_formula(node) if node.tag == 'math' else text} ")


def _formula(node: LexborNode) -> str:
    parts = [_formula(child) for child in node.iter()]
    if (form := _MATH.get(node.tag or "")) and form.count("{") == len(parts):
        return form.format(*map(bracketed, parts))
    inner = " ".join(parts) if parts else node.text(strip=True)
    return f"\u221a{bracketed(inner)}" if node.tag == "msqrt" else inner


def _mend_table(table: LexborNode) -> None:
    """One that only lays out the page is taken apart. A merged cell stands in each of its rows."""
    groups = [table, *(one for one in table.iter() if one.tag in ("thead", "tbody", "tfoot"))]
    rows = [one for group in groups for one in group.iter() if one.tag == "tr"]
    cells = [[one for one in row.iter() if one.tag in ("td", "th")] for row in rows]
    is_layout = len(table.css("table")) > 1 or table.attributes.get("role") == "presentation"
    if (
        is_layout
        or max(map(len, cells), default=0) < 2
        or (len(rows) == 1 and table.css_first(f"{_HEADINGS}, p + p"))
    ):
        parts = (
            f"<div>{one.inner_html}</div>"
            for one in [*(c for c in table.iter() if c.tag == "caption"), *chain(*cells)]
        )
        _replace(table, f"<div>{''.join(parts)}</div>")
    elif table.css_first("[rowspan], [colspan]"):
        grid = defaultdict[int, dict[int, str]](dict)
        for top, row in enumerate(cells):
            left = 0
            for cell in row:
                while left in grid[top]:
                    left += 1
                height, width = (_span(cell, name) for name in ("rowspan", "colspan"))
                is_label = not grids.is_amount(cell.text(strip=True))
                for down, across in product(range(min(height, len(cells) - top)), range(width)):
                    is_own = not (down or across) or (
                        is_label and (not across or (top < 2 and len(row) > 1))
                    )
                    grid[top + down][left + across] = (cell.inner_html or "").strip() * is_own
        lines = [
            [line.get(at, "") for at in range(max(line, default=-1) + 1)]
            for _, line in sorted(grid.items())
        ]
        markup = "".join(f"<tr><td>{'<td>'.join(line)}" for line in grids.joined_header(lines))
        caption = "".join(one.html or "" for one in table.iter() if one.tag == "caption")
        _replace(table, f"<table>{caption}{markup}</table>")


def _span(cell: LexborNode, name: str) -> int:
    value = (cell.attributes.get(name) or "").strip()
    return min(max(int(value), 1), _MOST_SPANNED) if value.isdecimal() and len(value) < 9 else 1


def _mark_structure(root: LexborNode) -> None:
    """Terms become headings, and the title of a box stops being one."""
    for node in root.css(f":is({_BOXES}) :is({_HEADINGS})"):
        _replace(node, f"<p><b>{html.escape(node.text())}</b></p>")
    for node in root.css(f"{_HEADINGS}, dt"):
        if (anchor := _anchor_of(node)) and not _ancestors(node, "table"):
            _insert_mark(node, "anchor", quote(anchor, safe="").replace("_", "%5F"))
    for node in reversed(root.css("dl")):
        if not _ancestors(node, "table") and not _ancestors(node, "li"):
            depth = _ancestors(node, "dl")
            for term in (child for child in list(node.iter()) if child.tag == "dt"):
                _insert_mark(term, "depth", depth + 1)
                _replace(term, f"<h6>{html.escape(' '.join(term.text().split()))}</h6>")
            node.insert_child(_node(f"<p>{_OPEN}depth={depth}{_CLOSE}</p>"))
            for wrapper in [*(child for child in node.iter() if child.tag == "dd"), node]:
                wrapper.unwrap()


def _anchor_of(node: LexborNode) -> str:
    """Its own id, or that of something in it or of the section that it opens."""
    inner = node.css_first("[id], a[name]")
    own = node.id or (inner and (inner.id or inner.attributes.get("name")))
    while not own and node.tag != "dt" and node.parent and node.parent.tag != "body":
        before = node.prev
        while before is not None and not before.text().strip():
            before = before.prev
        if before is not None:
            break
        node = node.parent
        own = node.id
    return own or ""


def _ancestors(node: LexborNode, tag: str) -> int:
    count, above = 0, node.parent
    while above is not None:
        count, above = count + (above.tag == tag), above.parent
    return count


def _insert_mark(before: LexborNode, kind: str, value: object) -> None:
    before.insert_before(_node(f"<p>{_OPEN}{kind}={value}{_CLOSE}</p>"))


def _replace(node: LexborNode, markup: str) -> None:
    node.replace_with(_node(markup))


def _node(markup: str) -> LexborNode:
    node = LexborHTMLParser(markup, is_fragment=True).root
    assert node is not None
    return node


def _length(node: LexborNode) -> int:
    return len(node.text(strip=True))


def _bare_link(match: re.Match[str]) -> str:
    """Without its tooltip."""
    return f"[{match[2]}]({match[3]})" if match[2].strip() else ""
