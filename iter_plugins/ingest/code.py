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
_LANGUAGES = {suffix: name for name, suffixes in _PARSED.items() for suffix in suffixes.split()}
_BY_LINES = (
    ".kt .kts .swift .scala .dart .lua .pl .r .jl .ex .exs .erl .hs .ml .clj .zig .m .sql .css "
    ".scss .vue .svelte .ps1 .bat .proto .tf .yaml .yml .toml .ini .cfg .gradle .cmake .mk"
)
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
_FUNCTION_VALUES = ("arrow_function", "function_expression", "function", "generator_function")
_LEADS_IN = re.compile(r"\w*comment|decorator|attribute_item")


def code_document(path: Path, encoding: str | None = None) -> StructuredText:
    text = read_text(path, encoding)
    language = _LANGUAGES.get(path.suffix.lower())
    marks = list(_scopes(text, language)) if language else []
    return StructuredText(text, marks=[*FROM_LINE_1, *marks], syntax=language or "text")


@cache
def _grammar(language: str) -> Any:
    with needs_extra("code"):
        import tree_sitter

        module = import_module(f"tree_sitter_{'typescript' if language == 'tsx' else language}")
    load = getattr(module, f"language_{language}", None) or module.language
    return tree_sitter.Language(load())


def _scopes(text: str, language: str) -> Iterator[Mark]:
    """A definition starts with the comments and decorators above it."""
    grammar, lines = _grammar(language), text.split("\n")
    root = import_module("tree_sitter").Parser(grammar).parse(text.encode()).root_node
    leading: set[int] = set()
    scopes: dict[int, tuple[list[str], bool]] = {}
    waiting: list[tuple[Any, list[str]]] = [(root, [])]
    while waiting:
        node, outer = waiting.pop()
        first, last = node.start_point[0], node.end_point[0] - (node.end_point[1] == 0)
        if _LEADS_IN.fullmatch(node.type):
            if len(lines[first]) - len(lines[first].lstrip()) == node.start_point[1]:
                leading.update(range(first, last + 1))
            continue
        if (names := _names_of(node)) and not scopes.get(first, ([], False))[1]:
            while first - 1 in leading:
                first -= 1
            scopes[first], scopes[last + 1] = (
                ([*outer, *names], True),
                scopes.get(last + 1, (outer, False)),
            )
            outer = [*outer, *names]
        if not names or _CONTAINER.fullmatch(node.type):
            waiting += [(child, outer) for child in reversed(node.named_children)]
    offsets = list(accumulate((len(line) + 1 for line in lines), initial=0))
    for row in sorted(row for row in scopes if row < len(lines)):
        end = row
        while (
            end < len(lines)
            and not lines[end].strip(" \t});")
            and (end == row or end not in scopes)
        ):
            end += 1  # a lone closing bracket stays with what it closes
        if scopes[row][1] or (end < len(lines) and (end == row or end not in scopes)):
            yield Mark(offsets[row if scopes[row][1] else end], "scope", scopes[row])


def _names_of(node: Any) -> list[str]:
    """Of what the node defines, after that of its type if it names one."""
    field = node.child_by_field_name
    if node.type in _ASSIGNMENTS:
        value = field(_ASSIGNMENTS[node.type])
        name = (
            (field("name") or field("left")) if value and value.type in _FUNCTION_VALUES else None
        )
    elif _FUNCTION.fullmatch(node.type) or _CONTAINER.fullmatch(node.type):
        if node.type.endswith("specifier") and not field("body"):
            return []
        name = field("name") or field("declarator") or field("type")
        while name and name.type.endswith("declarator") and name.named_children:
            name = name.child_by_field_name("declarator") or name.named_children[-1]
    else:
        return []
    receiver = (
        re.findall(r"\w+(?=(?:\[.*\])?\s*\)$)", field("receiver").text.decode())
        if field("receiver")
        else []
    )
    written = re.sub(r"<.*>", "", name.text.decode()[:200]) if name else ""
    return [*receiver, *filter(None, re.split(r"::|\.(?:prototype\.)?", written))]
