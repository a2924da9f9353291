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
_CONTENT = "main, [role=main], article"
_NAVIGATION = re.compile(
    r"(site-?|page-?|sphinx)?(nav(bar|header|footer|igation)?|sidebar|breadcrumbs?|footer|toc|menu)"
    r"|banner|contentinfo|pagination|cookie-?(banner|consent|notice)"
    r"|table-?of-?contents|toctree-wrapper",
    re.IGNORECASE,
)
_BOXES = ".note, .tip, .warning, .caution, .important, .admonition, aside, blockquote, td, th"
# Private-use characters carry our marks through the converter.
_OPEN = "\U000f0000"
_CLOSE = "\U000f0001"
_MARK = re.compile(rf"(?:^[ >*+-]*)?{_OPEN}(anchor|depth)=([^{_CLOSE}]*){_CLOSE}\n*", re.MULTILINE)
# The converter's own option for this also joins the lines of code.
_SOURCE_LINES = re.compile(r"(<pre\b.*?</pre>)|\n\s*", re.DOTALL)
_SELF_CLOSED = re.compile(
    rb"<(?!(?:br|hr|img|input|meta|link|col|area|wbr)\b)([a-zA-Z][\w:-]*+)((?:\s[^<>]*)?)/>"
)
_ESCAPED_ITEM = re.compile(r"^(\d*)\\(?=[-.)] )", re.MULTILINE)
_SCRIPT = re.compile(r"(?!(?:st|nd|rd|th|TM|e|er|re|o|a)$)[-+\u2212\w]")
"""Matches raised or lowered text, unless it is the ending of an ordinal or a trade mark."""
_DEEPEST = 100
"""The depth of nesting from which elements are unwrapped."""
_MOST_SPANNED = 1_000
"""The most rows, or columns, that one cell may span."""
_MATH = {"mfrac": "{}/{}", "msup": "{}^{}", "msub": "{}_{}", "msubsup": "{}_{}^{}",
         "munder": "{}_{}", "mover": "{}^{}", "munderover": "{}_{}^{}",
         "mroot": "{1}\u221a{0}"}  # fmt: skip
"""How each MathML element is written in one line, from its children."""


def html_document(path: Path, encoding: str | None = None) -> StructuredText:
    """Read an HTML file as Markdown, without its navigation.

    Raise InputError if it is not in the encoding that it declares.
    """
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
    """Convert HTML to Markdown with marks. Navigation is removed only from a web page."""
    if is_xml and isinstance(markup, bytes):  # to an HTML parser, <script/> never ends
        markup = _SELF_CLOSED.sub(rb"<\1\2></\1>", markup)
    page = LexborHTMLParser(markup, encoding=isinstance(markup, bytes))
    heading = page.css_first("head > title") or page.css_first("h1")
    title = " ".join(heading.text().split()) if heading else ""
    root = page.body
    if root is None:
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
    text, marks = _extract_marks(LINK.sub(_bare_link, markdown).lstrip())
    return StructuredText(text.rstrip(), title, marks=marks, left_out=left_out)


def _extract_marks(markdown: str) -> tuple[str, list[Mark]]:
    """Return the Markdown without the marks that were written into it, and those marks."""
    parts = _MARK.split(markdown)
    texts = parts[::3]
    marks: list[Mark] = []
    offset = 0
    for text, kind, value in zip(texts, parts[1::3], parts[2::3], strict=False):
        offset += len(text)
        if kind == "depth":
            marks.append(Mark(offset, "depth", int(value)))
        else:
            marks.append(Mark(offset, "anchor", unquote(value)))
    return "".join(texts), marks


def _flatten(root: LexborNode) -> None:
    """Unwrap elements that nest deeper than the converter goes, as unclosed tags do."""
    waiting = [(root, 0)]
    deep: list[LexborNode] = []
    while waiting:
        node, depth = waiting.pop()
        is_deep = depth >= _DEEPEST and any(True for child in node.iter())
        if is_deep and (depth > _DEEPEST + 3 or node.tag in ("div", "font", "span")):
            deep.append(node)
        waiting += [(child, depth + 1) for child in node.iter()]
    for node in deep:  # outermost first, so that each node moves once
        if node.tag not in ("font", "span", "b", "i", "u", "a", "em", "strong"):
            node.insert_before(_node("<br>"))
        node.unwrap()


def _dropped_navigation(root: LexborNode) -> Iterator[LeftOut]:
    """Remove and yield what is marked as navigation or is mostly links. In doubt, text stays.

    Nodes are removed only as the generator is consumed.
    """
    main = root.css_first(_CONTENT)
    inside = {node.mem_id for node in main.traverse()} if main else set()
    half_of_page = _length(root) / 2
    marked = {node.mem_id for node in root.css(_FURNITURE)}
    # Innermost first, so that no node is touched after its parent has gone.
    for node in reversed(root.css(f"{_FURNITURE}, div, ul, ol, table, header, footer, aside")):
        is_named = _is_named_as_navigation(node)
        is_outside = bool(main) and node.mem_id not in inside
        is_marked = node.mem_id in marked
        if not (is_marked or is_named or is_outside) or node.css_first(f"{_CONTENT}, h1"):
            continue
        length = _length(node)
        linked_length = sum(map(_length, node.css("a[href]")))
        is_furniture = is_marked and length <= max(half_of_page, 2 * linked_length, 200)
        most_linked_share = 0.6 if is_named else 0.9
        if is_furniture or linked_length > most_linked_share * length:
            yield LeftOut("navigation", node.text(separator=" "))
            node.decompose()


def _is_named_as_navigation(node: LexborNode) -> bool:
    """Return whether the node's tag, class, id or role is one that navigation often has."""
    names = " ".join(node.attributes.get(key) or "" for key in ("class", "id", "role")).split()
    return any(map(_NAVIGATION.fullmatch, names)) or node.tag in ("header", "footer", "aside")


def _write_out(root: LexborNode) -> None:
    """Replace formulas, raised and lowered text, form controls and item numbers by plain text."""
    for node in reversed(root.css("math, svg, sup, sub, input, select, button, label, li[value]")):
        kind = node.attributes.get("type") or ""
        value = node.attributes.get("value") or ""
        if node.tag in ("button", "label"):
            node.insert_before(" ")
            node.insert_after(" ")
            node.unwrap()
        elif node.tag == "li":
            _replace(node, f"<p>{html.escape(value)}. {node.inner_html}</p>")
        elif node.tag in ("sup", "sub"):
            _write_out_script(node)
        elif kind in ("checkbox", "radio"):
            node.replace_with("[x] " if "checked" in node.attributes else "[ ] ")
        elif node.tag == "select":
            options = map(_option_text, node.css("option"))
            node.replace_with(f" {', '.join(options)} ")
        elif node.tag == "input":
            shown = value or node.attributes.get("placeholder") or ""
            node.replace_with("" if kind in ("hidden", "password") else f" {shown} ")
        elif node.tag == "math":
            node.replace_with(f" {_formula(node)} ")
        else:
            node.replace_with(f" {_spaced_text(node)} ")


def _write_out_script(node: LexborNode) -> None:
    """Write a superscript with ^, or a subscript with _, if it would run into what it follows."""
    is_raised = node.tag == "sup"
    before = (node.prev and node.prev.text()) or ""
    is_glued = re.search(r"\w$|\)$" if is_raised else r"\d$", before[-1:])
    if is_glued and _SCRIPT.match(_spaced_text(node)):
        sign = "^" if is_raised else "_"
        node.replace_with(sign + bracketed(node.text()))


def _option_text(option: LexborNode) -> str:
    """Return an option's text, followed by "(selected)" if it is."""
    text = option.text(strip=True)
    return f"{text} (selected)" if "selected" in option.attributes else text


def _spaced_text(node: LexborNode) -> str:
    """Return the node's text in one line, with a space between the texts of its children."""
    return " ".join(node.text(separator=" ").split())


def _formula(node: LexborNode) -> str:
    """Return a MathML element in one line."""
    parts = [_formula(child) for child in node.iter()]
    if (form := _MATH.get(node.tag or "")) and form.count("{") == len(parts):
        return form.format(*map(bracketed, parts))
    inner = " ".join(parts) if parts else node.text(strip=True)
    return f"\u221a{bracketed(inner)}" if node.tag == "msqrt" else inner


def _mend_table(table: LexborNode) -> None:
    """Take apart a table that only lays out the page, and resolve the merged cells of others.

    Either replaces the table in the page.
    """
    groups = [table, *_children(table, "thead", "tbody", "tfoot")]
    rows = [_children(row, "td", "th") for group in groups for row in _children(group, "tr")]
    is_layout = (
        len(table.css("table")) > 1
        or table.attributes.get("role") == "presentation"
        or max(map(len, rows), default=0) < 2
        or (len(rows) == 1 and table.css_first(f"{_HEADINGS}, p + p"))
    )
    if is_layout:
        parts = [*_children(table, "caption"), *chain(*rows)]
        markup = "".join(f"<div>{part.inner_html}</div>" for part in parts)
        _replace(table, f"<div>{markup}</div>")
    elif table.css_first("[rowspan], [colspan]"):
        lines = grids.joined_header(_unmerged(rows))
        markup = "".join(f"<tr><td>{'<td>'.join(line)}" for line in lines)
        captions = "".join(caption.html or "" for caption in _children(table, "caption"))
        _replace(table, f"<table>{captions}{markup}</table>")


def _unmerged(rows: list[list[LexborNode]]) -> list[list[str]]:
    """Return the HTML of each place in a table with merged cells.

    A label is repeated in each row that it spans, and in a header in each column too. An amount
    is written once.
    """
    grid: defaultdict[int, dict[int, str]] = defaultdict(dict)
    for top, row in enumerate(rows):
        is_header = top < 2 and len(row) > 1
        left = 0
        for cell in row:
            while left in grid[top]:
                left += 1
            height = min(_span(cell, "rowspan"), len(rows) - top)
            width = _span(cell, "colspan")
            content = (cell.inner_html or "").strip()
            is_label = not grids.is_amount(cell.text(strip=True))
            for down, across in product(range(height), range(width)):
                is_first = down == 0 and across == 0
                is_repeated = is_label and (across == 0 or is_header)
                grid[top + down][left + across] = content if is_first or is_repeated else ""
    return [
        [line.get(at, "") for at in range(max(line, default=-1) + 1)]
        for _, line in sorted(grid.items())
    ]


def _children(node: LexborNode, *tags: str) -> list[LexborNode]:
    return [child for child in node.iter() if child.tag in tags]


def _span(cell: LexborNode, name: str) -> int:
    """Return the cell's "rowspan" or "colspan" within its limits, or 1 if it is not a number."""
    value = (cell.attributes.get(name) or "").strip()
    return min(max(int(value), 1), _MOST_SPANNED) if value.isdecimal() and len(value) < 9 else 1


def _mark_structure(root: LexborNode) -> None:
    """Mark anchors, turn terms into headings, and turn the headings of boxes into bold text."""
    for node in root.css(f":is({_BOXES}) :is({_HEADINGS})"):
        _replace(node, f"<p><b>{html.escape(node.text())}</b></p>")
    for node in root.css(f"{_HEADINGS}, dt"):
        if (anchor := _anchor_of(node)) and not _count_ancestors(node, "table"):
            _insert_mark(node, "anchor", quote(anchor, safe="").replace("_", "%5F"))
    for node in reversed(root.css("dl")):
        if not _count_ancestors(node, "table") and not _count_ancestors(node, "li"):
            depth = _count_ancestors(node, "dl")
            for term in _children(node, "dt"):
                _insert_mark(term, "depth", depth + 1)
                _replace(term, f"<h6>{html.escape(' '.join(term.text().split()))}</h6>")
            node.insert_child(_node(f"<p>{_OPEN}depth={depth}{_CLOSE}</p>"))
            for wrapper in [*_children(node, "dd"), node]:
                wrapper.unwrap()


def _anchor_of(node: LexborNode) -> str:
    """Return the node's id, or that of something in it or of the section that it opens."""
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


def _count_ancestors(node: LexborNode, tag: str) -> int:
    count = 0
    above = node.parent
    while above is not None:
        if above.tag == tag:
            count += 1
        above = above.parent
    return count


def _insert_mark(before: LexborNode, kind: str, value: object) -> None:
    """Insert a paragraph that carries a mark through the converter."""
    before.insert_before(_node(f"<p>{_OPEN}{kind}={value}{_CLOSE}</p>"))


def _replace(node: LexborNode, markup: str) -> None:
    """Replace the node in its page by the root of this HTML fragment."""
    node.replace_with(_node(markup))


def _node(markup: str) -> LexborNode:
    """Parse a fragment of HTML, and return its root."""
    node = LexborHTMLParser(markup, is_fragment=True).root
    assert node is not None
    return node


def _length(node: LexborNode) -> int:
    """Return the number of characters in the node's texts, each stripped of outer spaces."""
    return len(node.text(strip=True))


def _bare_link(match: re.Match[str]) -> str:
    """Return a Markdown link without its tooltip, or an empty string if it has no text."""
    return f"[{match[2]}]({match[3]})" if match[2].strip() else ""
