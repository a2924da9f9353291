"""Reading HTML: the page's own content as Markdown, with its anchors."""

from __future__ import annotations

import html
import re
from pathlib import Path
from urllib.parse import quote, unquote

from html_to_markdown import ConversionOptions, PreprocessingOptions, convert
from selectolax.lexbor import LexborHTMLParser, LexborNode

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_DOCUMENT_CHARS
from iter_plugins.ingest.records import Mark, StructuredText
from iter_plugins.system.files import read_bytes
from iter_plugins.text.markup import LINK

_OPTIONS = ConversionOptions(
    compact_tables=True,
    extract_metadata=False,
    skip_images=True,
    hidden_content="reachable",
    # Its own clean-up also drops forms, and some sites put the whole page in one.
    preprocessing=PreprocessingOptions(enabled=False),
)
_HEADINGS = "h1, h2, h3, h4, h5, h6"
_NEVER_CONTENT = (
    "script, style, template, noscript, svg, button, select, nav, [role=navigation], "
    "[role=search], [role=banner], [role=contentinfo], .headerlink, .mw-editsection, .sr-only, "
    ".visually-hidden"
)
_NAVIGATION = re.compile(
    r"(site-?|page-?|sphinx)?(nav(bar|header|footer|igation)?|sidebar|breadcrumbs?|footer|toc)"
    r"|pagination|cookie-?(banner|consent|notice)|table-?of-?contents|toctree-wrapper",
    re.IGNORECASE,
)
_BOXES = ".note, .tip, .warning, .caution, .important, .admonition, aside, blockquote, td, th"
# Private-use characters carry our marks through the converter.
_OPEN, _CLOSE = "\U000f0000", "\U000f0001"
_MARK = re.compile(rf"(?:^[ >*+-]*)?{_OPEN}(anchor|depth)=([^{_CLOSE}]*){_CLOSE}\n*", re.MULTILINE)
# The converter's own option for this also joins the lines of code.
_SOURCE_LINES = re.compile(r"(<pre\b.*?</pre>)|\n\s*", re.DOTALL)
_LAST_HEADINGS = re.compile(r"(?:\n+(?:#{1,6} .*|---))+\Z")


def html_document(path: Path) -> StructuredText:
    data = read_bytes(path, MAX_DOCUMENT_CHARS)
    page = LexborHTMLParser(data, encoding=True)
    document = from_page(page)
    if document.text.count("\ufffd") > data.count("\ufffd".encode()):
        raise InputError(f"{path} is not in the encoding that it declares. Save it as UTF-8.")
    return document


def from_page(page: LexborHTMLParser, *, is_web_page: bool = True) -> StructuredText:
    heading = page.css_first("head > title") or page.css_first("h1")
    title = " ".join(heading.text().split()) if heading else ""
    marked = page.css("main, [role=main]")
    root = marked[0] if len(marked) == 1 else page.body
    if root is None:
        return StructuredText("", title)
    if is_web_page:
        _drop_navigation(root, is_main=len(marked) == 1)
    _mark_structure(root)
    markdown = convert(_SOURCE_LINES.sub(r"\1 ", root.inner_html or ""), _OPTIONS).content or ""
    parts, marks, offset = _MARK.split(LINK.sub(_bare_link, markdown).lstrip()), [], 0
    for text, kind, value in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
        offset += len(text)
        is_depth = kind == "depth"
        marks.append(
            Mark(offset, "depth", int(value))
            if is_depth
            else Mark(offset, "anchor", unquote(value))
        )
    text = "".join(parts[::3]).rstrip()
    end = _LAST_HEADINGS.search(text, max(0, len(text) - 1000))
    return StructuredText(text[: end.start()] if end else text, title, marks=marks)


def _drop_navigation(root: LexborNode, *, is_main: bool) -> None:
    for node in reversed(root.css(_NEVER_CONTENT)):
        node.decompose()
    half = _length(root) / 2
    # Innermost first, so that no node is touched after its parent has gone.
    for node in reversed(root.css("div, ul, ol, dl, table, header, footer, aside")):
        names = f"{node.attributes.get('class') or ''} {node.id or ''}".split()
        is_named = any(map(_NAVIGATION.fullmatch, names))
        is_frame = node.tag in ("header", "footer", "aside") and not is_main
        if node.mem_id == root.mem_id or not (is_named or not is_main):
            continue
        links = node.css("a[href]")
        if not (is_named or is_frame or len(links) >= 3):
            continue
        length, linked = _length(node), sum(map(_length, links))
        if (
            (is_named and length < half)
            or (is_frame and linked > 0.2 * length and not node.css_first("h1"))
            or (linked > 0.9 * length and (is_named or not node.css_first("th")))
        ):
            node.decompose()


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
