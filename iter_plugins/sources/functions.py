"""A plain search function, such as a web search, as a store."""

from __future__ import annotations

import copy
import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from iter_plugins.core.errors import InputError, IterError
from iter_plugins.core.passages import TEXT_FIELDS, URL_FIELDS
from iter_plugins.sources.caps import ReturnedError
from iter_plugins.sources.identity import Found
from iter_plugins.sources.narrowing import Narrowing
from iter_plugins.sources.provider import Plan
from iter_plugins.sources.wrapped import Store, Traits, call_settings
from iter_plugins.system.blocking import off_loop

SIZE_NAMES = (
    "k", "top_k", "top_k_results", "similarity_top_k", "num_results", "max_results", "n_results",
    "num_search_results", "limit", "count", "num", "top_n", "max_documents",
)  # fmt: skip
_SEARCH_ENGINES = re.compile(
    "bm25|tfidf|knn|svm|elastic|opensearch|solr|vespa|qdrant|weaviate|milvus", re.IGNORECASE
)
_TEXT_KEYS = (*TEXT_FIELDS, "snippet", "body", "description", "raw_content", "summary", "title")
_EMPTY_RESPONSE_KEYS = {"searchInformation", "search_metadata", "query"}
_LIST_KEYS = ("results", "organic", "organic_results", "items", "documents", "hits", "data", "web")
_FAILED = re.compile(
    r"\s*(?:[\w.]*(?:Error|Exception|Timeout)\w*(?:\(.*\)\s*\Z|: )|ERROR\b)", re.DOTALL
)
_NOTHING_FOUND = re.compile(r"(?i)no (?:good |relevant )?(?:\w+ ){0,2}results? (?:\w+ )?found")


def is_search_engine(retriever: object) -> bool:
    """By its class's name. An engine ranks for itself, and does not charge for each result."""
    return bool(_SEARCH_ENGINES.search(type(retriever).__name__))


class FunctionStore(Store):
    """`function` takes the query first. `coroutine` is its async twin, if it has one."""

    def __init__(
        self,
        function: Callable[..., Any],
        settings: Mapping[str, Any],
        coroutine: Callable[..., Any] | None = None,
    ) -> None:
        self._function, self._coroutine, self._settings = function, coroutine, dict(settings)
        name = name_of(function)
        _, *parameters = inspect.signature(function).parameters.values() or [None]
        defaults = {one.name: one.default for one in parameters if one}
        if not any(one and one.kind is one.VAR_KEYWORD for one in parameters):
            refuse_undelivered(name, settings.keys() - defaults.keys())
        known = defaults | self._settings
        self._size_name = next((one for one in SIZE_NAMES if one in known), None)
        size = known.get(self._size_name or "")
        self.traits = Traits(
            name,
            size if isinstance(size, int) else None,
            bool(self._size_name),
            names_filter="filter" in defaults,
            subject=subject_of(name, inspect.getdoc(getattr(function, "func", function))),
        )

    async def ask(
        self,
        text: str,
        size: int | None,
        plan: Plan,
        narrowing: Narrowing | None,
        *,
        blocking: bool,
    ) -> Sequence[Found]:
        settings = call_settings(self._settings, plan)
        if size and self._size_name:
            settings[self._size_name] = size
        function = self._coroutine if self._coroutine and not blocking else self._function
        is_async = inspect.iscoroutinefunction(function)
        output = await off_loop(blocking or is_async, lambda: function(text, **settings))
        if inspect.isawaitable(output) and blocking:
            getattr(output, "close", lambda: None)()
            raise IterError(f"{self.traits.name} is async. Use asearch, ainvoke or aretrieve.")
        return results_in(await output if inspect.isawaitable(output) else output, self.traits.name)


def name_of(function: Any) -> str:
    """With its class for a method, as many clients have a `search`."""
    function = getattr(function, "func", function)
    name = getattr(function, "__name__", type(function).__name__)
    return f"{type(function.__self__).__name__}.{name}" if inspect.ismethod(function) else name


def subject_of(name: str, description: str | None) -> str:
    """For the search tool's description: the first sentence of the source's own, or its name."""
    sentence = re.split(r"(?<=\.)\s|\n\s*\n", (description or "").strip())[0]
    if sentence:
        return " ".join(sentence.split())[:300].rstrip(".") + "."
    return f"Search with {name}." if name.replace(".", "_").isidentifier() else ""


def holds_results(value: Any) -> bool:
    """Whether it is a list of results or a response with one, as opposed to one result."""
    fields = _fields_of(value)
    return isinstance(value, list) or any(isinstance(fields.get(key), list) for key in _LIST_KEYS)


def with_results(output: Any, items: Sequence[Any]) -> Any:
    """A copy of what a function returned, with these items in place of its list of results."""
    if isinstance(output, str):
        return json.dumps(with_results(json.loads(output), items), ensure_ascii=False)
    if isinstance(output, list | tuple) and not hasattr(output, "_fields"):
        return type(output)(items)
    if isinstance(output, Iterator):
        return iter(items)
    fields = _fields_of(output)
    key = next((key for key in _LIST_KEYS if key in fields), None)
    if key is None:
        return output
    inner = with_results(fields[key], items)
    if hasattr(output, "_fields"):
        return output._replace(**{key: inner})
    changed = copy.copy(output)
    (changed if isinstance(changed, Mapping) else vars(changed))[key] = inner  # type: ignore[index]
    return changed


def refuse_undelivered(name: str, settings: Iterable[str]) -> None:
    if lost := sorted(settings):
        raise InputError(
            f"{name} would ignore {', '.join(lost)}. Set that on the object itself before you wrap "
            "it, or use our own filter= on the wrapper."
        )


def found_nothing(text: str) -> bool:
    return bool(_NOTHING_FOUND.match(text))


def results_in(output: Any, name: str) -> list[Found]:
    """A list, or a response that holds one, also as JSON text."""
    if isinstance(output, str):
        with suppress(ValueError):
            output = json.loads(output) if output.lstrip().startswith(("[", "{")) else output
    if isinstance(output, str) and found_nothing(output):
        return []
    while not isinstance(output, str | list | tuple | None) or hasattr(output, "_fields"):
        fields = _fields_of(output)
        if isinstance(output, BaseException) or (
            fields.get("error") and not any(map(fields.get, _LIST_KEYS))
        ):
            raise ReturnedError(f"{name} failed: {fields.get('error') or output!r:.300}")
        if (key := next((key for key in _LIST_KEYS if key in fields), None)) is not None:
            output = fields[key]
        elif isinstance(output, Iterator):
            output = list(output)
        elif fields and fields.keys() & _EMPTY_RESPONSE_KEYS:
            output = []
        else:
            raise IterError(f"{name} returned no list of results, but: {output!r:.300}")
    results = [output] if isinstance(output, str) else output or []
    if len(results) == 1 and isinstance(results[0], str) and _FAILED.match(results[0]):
        raise ReturnedError(f"{name} failed: {results[0]:.300}")
    return [_found(one, name)._replace(item=one) for one in results if one != ""]


def _found(result: Any, name: str) -> Found:
    if isinstance(result, tuple) and len(result) == 2 and not hasattr(result, "_fields"):
        result = result[0]  # with its score
    if isinstance(result, str):
        return Found(None, result, {}, result)
    if hasattr(result, "page_content"):  # LangChain's document
        return Found(result.id, result.page_content, result.metadata, result)
    if hasattr(node := getattr(result, "node", result), "get_content"):  # LlamaIndex's node
        has_id = "id_" in node.model_fields_set  # it makes up a new one for a node without
        return Found(
            node.node_id if has_id else None,
            node.get_content(),
            node.metadata,
            result,
            node.ref_doc_id,
        )
    fields = dict(_fields_of(result))
    key = next(
        (key for key in _TEXT_KEYS if fields.get(key) and isinstance(fields[key], str)), None
    )
    url = next(filter(None, map(fields.get, URL_FIELDS)), None)
    if key is None and not url and fields.keys().isdisjoint(_TEXT_KEYS):
        raise ReturnedError(
            f"{name} returned {result!r:.200}. A result is a document, a string, or a dict with "
            'its text under "content" or "text".'
        )
    text = "" if key is None else fields[key] if key == "title" else fields.pop(key)
    inner = fields.pop("metadata") if isinstance(fields.get("metadata"), Mapping) else {}
    metadata = {key: value for key, value in fields.items() if key != "raw_content"} | {**inner}
    if url:
        metadata.setdefault("url", url)
    page = fields.get("raw_content")
    full_text = page if isinstance(page, str) else ""
    return Found(None if url else fields.get("id"), text, metadata, result, full_text=full_text)


def _fields_of(value: Any) -> Mapping[str, Any]:
    if hasattr(value, "_fields"):  # a named tuple
        return dict(zip(value._fields, value, strict=True))
    return value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
