"""Reading source code. tree-sitter says where each definition starts and ends."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from typing import Any

from iter_plugins.core.errors import needs_extra
from iter_plugins.ingest.documents import FROM_LINE_1, read_text
from iter_plugins.ingest.records import Mark, StructuredText

_PARSED = {
    "python": ".py .pyi", "javascript": ".js .mjs .cjs .jsx", "typescript": ".ts .mts .cts",
    "tsx": ".tsx", "go": ".go", "rust": ".rs", "java": ".java", "c": ".c", "c_sharp": ".cs",
    "cpp": ".h .cc .cpp .cxx .hpp .hh", "ruby": ".rb", "php": ".php", "bash": ".sh .bash",
}  # fmt: skip
"""The suffixes of each language that tree-sitter parses."""
_LANGUAGES = {suffix: name for name, suffixes in _PARSED.items() for suffix in suffixes.split()}
_BY_LINES = (
    ".kt .kts .swift .scala .dart .lua .pl .r .jl .ex .exs .erl .hs .ml .clj .zig .m .sql .css "
    ".scss .vue .svelte .ps1 .bat .proto .tf .yaml .yml .toml .ini .cfg .gradle .cmake .mk"
)
"""The suffixes of source code that is split by its lines alone."""
SOURCE_SUFFIXES = {*_LANGUAGES, *_BY_LINES.split()}
_FUNCTION = re.compile(
    r"(?:function|generator_function|method|constructor|destructor|singleton_method|macro|property)"
    r"(?:_(?:definition|declaration|item))?|(?:type_alias|enum|annotation_type|delegate)_declaration"
    r"|type_(?:spec|alias|item)|(?:struct|enum|union)_item|enum_specifier"
)
_CONTAINER = re.compile(
    r"(?:abstract_class|class|interface|struct|record|trait|namespace)_(?:definition|declaration|specifier)"
    r"|class|module|internal_module|(?:impl|trait|mod)_item"
)
_ASSIGNMENTS = {"variable_declarator": "value", "assignment_expression": "right"}
"""For each type of node that may assign a function to a name, the field that holds the value."""
_FUNCTION_VALUES = ("arrow_function", "function_expression", "function", "generator_function")
_LEADS_IN = re.compile(r"\w*comment|decorator|attribute_item")


def code_document(path: Path, encoding: str | None = None) -> StructuredText:
    """Read source code, with marks for its definitions if its language can be parsed."""
    text = read_text(path, encoding)
    language = _LANGUAGES.get(path.suffix.lower())
    marks = list(_scopes(text, language)) if language else []
    return StructuredText(text, marks=[*FROM_LINE_1, *marks], syntax=language or "text")


@cache
def _grammar(language: str) -> Any:
    """Load tree-sitter's grammar for the language, which needs the `code` extra."""
    with needs_extra("code"):
        import tree_sitter

        module = import_module(f"tree_sitter_{'typescript' if language == 'tsx' else language}")
    load = getattr(module, f"language_{language}", None) or module.language
    return tree_sitter.Language(load())


def _scopes(text: str, language: str) -> Iterator[Mark]:
    """Yield a mark wherever a definition starts, or the code around it resumes."""
    grammar = _grammar(language)
    lines = text.split("\n")
    root = import_module("tree_sitter").Parser(grammar).parse(text.encode()).root_node
    scopes = _scopes_by_row(root, lines)
    offsets = list(accumulate((len(line) + 1 for line in lines), initial=0))
    for row in sorted(row for row in scopes if row < len(lines)):
        _, opens = scopes[row]
        if opens:
            yield Mark(offsets[row], "scope", scopes[row])
            continue
        for start in range(row, len(lines)):
            if start > row and start in scopes:
                break
            if lines[start].strip(" \t});"):  # a lone closing bracket stays with what it closes
                yield Mark(offsets[start], "scope", scopes[row])
                break


def _scopes_by_row(root: Any, lines: list[str]) -> dict[int, tuple[list[str], bool]]:
    """Return, for each row at which the scope changes, its names and whether it opens there.

    A definition starts with the comments and decorators above it.
    """
    leading_rows: set[int] = set()
    scopes: dict[int, tuple[list[str], bool]] = {}
    waiting: list[tuple[Any, list[str]]] = [(root, [])]
    while waiting:
        node, outer = waiting.pop()
        first, start_column = node.start_point
        last, end_column = node.end_point
        if end_column == 0:
            last -= 1
        if _LEADS_IN.fullmatch(node.type):
            indent = len(lines[first]) - len(lines[first].lstrip())
            if indent == start_column:
                leading_rows.update(range(first, last + 1))
            continue
        names = _names_of(node)
        is_row_taken = first in scopes and scopes[first][1]
        if names and not is_row_taken:
            while first - 1 in leading_rows:
                first -= 1
            following = scopes.get(last + 1, (outer, False))
            outer = [*outer, *names]
            scopes[first] = (outer, True)
            scopes[last + 1] = following
        if not names or _CONTAINER.fullmatch(node.type):
            waiting += [(child, outer) for child in reversed(node.named_children)]
    return scopes


def _names_of(node: Any) -> list[str]:
    """Return the name of what the node defines, after that of its type if it names one.

    The list is empty for a node that is no definition.
    """
    field = node.child_by_field_name
    if node.type in _ASSIGNMENTS:
        value = field(_ASSIGNMENTS[node.type])
        is_function = value and value.type in _FUNCTION_VALUES
        name = (field("name") or field("left")) if is_function else None
    elif _FUNCTION.fullmatch(node.type) or _CONTAINER.fullmatch(node.type):
        if node.type.endswith("specifier") and not field("body"):
            return []
        name = field("name") or field("declarator") or field("type")
        while name and name.type.endswith("declarator") and name.named_children:
            name = name.child_by_field_name("declarator") or name.named_children[-1]
    else:
        return []
    receiver_type: list[str] = []
    if receiver := field("receiver"):
        receiver_type = re.findall(r"\w+(?=(?:\[.*\])?\s*\)$)", receiver.text.decode())
    written = re.sub(r"<.*>", "", name.text.decode()[:200]) if name else ""
    return [*receiver_type, *filter(None, re.split(r"::|\.(?:prototype\.)?", written))]
