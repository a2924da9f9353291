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
from iter_plugins.sources.caps import ReturnedError, TextlessResultError
from iter_plugins.sources.identity import Found
from iter_plugins.sources.narrowing import Narrowing
from iter_plugins.sources.provider import Plan
from iter_plugins.sources.wrapped import Store, Traits, call_settings
from iter_plugins.system.blocking import off_loop

SIZE_NAMES = (
    "k", "top_k", "top_k_results", "similarity_top_k", "num_results", "max_results", "n_results",
    "num_search_results", "limit", "count", "num", "top_n", "max_documents",
)  # fmt: skip
"""The usual names of the setting for the number of results. The first that is present counts."""
_SEARCH_ENGINES = re.compile(
    "bm25|tfidf|knn|svm|elastic|opensearch|solr|vespa|qdrant|weaviate|milvus", re.IGNORECASE
)
_TEXT_KEYS = (*TEXT_FIELDS, "snippet", "body", "description", "raw_content", "summary", "title")
"""The keys under which a result may have its text, in order of preference."""
_EMPTY_RESPONSE_KEYS = {"searchInformation", "search_metadata", "query"}
"""A response with one of these keys and no list is a search that found nothing."""
_LIST_KEYS = ("results", "organic", "organic_results", "items", "documents", "hits", "data", "web")
"""The keys under which a response may have its results, in order of preference."""
_FAILED = re.compile(
    r"\s*(?:[\w.]*(?:Error|Exception|Timeout)\w*(?:\(.*\)\s*\Z|: )|ERROR\b)", re.DOTALL
)
"""Matches an error that a function has returned as text."""
_NOTHING_FOUND = re.compile(r"(?i)no (?:good |relevant )?(?:\w+ ){0,2}results? (?:\w+ )?found")


def is_search_engine(retriever: object) -> bool:
    """Return whether the class's name is that of a search engine.

    An engine ranks for itself, and does not charge for each result.
    """
    return bool(_SEARCH_ENGINES.search(type(retriever).__name__))


class FunctionStore(Store):
    """A search function as a store.

    `function` takes the query first. `coroutine` is its async twin, if it has one.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        settings: Mapping[str, Any],
        coroutine: Callable[..., Any] | None = None,
    ) -> None:
        """Read the traits from the signature. Raises InputError for a setting that it lacks."""
        self._function = function
        self._coroutine = coroutine
        self._settings = dict(settings)
        name = name_of(function)
        after_query = list(inspect.signature(function).parameters.values())[1:]
        defaults = {parameter.name: parameter.default for parameter in after_query}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in after_query):
            refuse_undelivered(name, settings.keys() - defaults.keys())
        known = defaults | self._settings
        self._size_name = next((key for key in SIZE_NAMES if key in known), None)
        size = known.get(self._size_name or "")
        self.traits = Traits(
            name,
            size=size if isinstance(size, int) else None,
            can_widen=bool(self._size_name),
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
        """Call the function, and return its results. `size` counts only if it has such a setting.

        `narrowing` is not used. Raises IterError if a blocking call meets an async function.
        """
        settings = call_settings(self._settings, plan)
        if size and self._size_name:
            settings[self._size_name] = size
        function = self._coroutine if self._coroutine and not blocking else self._function
        is_async = inspect.iscoroutinefunction(function)
        output = await off_loop(blocking or is_async, lambda: function(text, **settings))
        if inspect.isawaitable(output):
            if blocking:
                getattr(output, "close", lambda: None)()
                raise IterError(f"{self.traits.name} is async. Use asearch, ainvoke or aretrieve.")
            output = await output
        return results_in(output, self.traits.name)


def name_of(function: Any) -> str:
    """Return the function's name. A method's includes its class, as many clients have `search`."""
    function = getattr(function, "func", function)
    name = getattr(function, "__name__", type(function).__name__)
    return f"{type(function.__self__).__name__}.{name}" if inspect.ismethod(function) else name


def subject_of(name: str, description: str | None) -> str:
    """Return a sentence for the search tool: the description's first, or one with the name.

    It is empty if there is no description and the name is no identifier, such as a lambda's.
    """
    sentence = re.split(r"(?<=\.)\s|\n\s*\n", (description or "").strip())[0]
    if sentence:
        return " ".join(sentence.split())[:300].rstrip(".") + "."
    return f"Search with {name}." if name.replace(".", "_").isidentifier() else ""


def holds_results(value: Any) -> bool:
    """Return whether the value is a list of results or a response with one, not one result."""
    fields = _fields_of(value)
    return isinstance(value, list) or any(isinstance(fields.get(key), list) for key in _LIST_KEYS)


def with_results(output: Any, items: Sequence[Any]) -> Any:
    """Return a copy of a function's output with these items in place of its list of results.

    JSON text stays text, and an output without such a list is returned as it is.
    """
    if isinstance(output, str):
        return json.dumps(with_results(json.loads(output), items), ensure_ascii=False)
    if isinstance(output, list | tuple) and not hasattr(output, "_fields"):
        return type(output)(items)
    if isinstance(output, Iterator):
        return iter(items)
    fields = _fields_of(output)
    key = _list_key(fields)
    if key is None:
        return output
    inner = with_results(fields[key], items)
    if hasattr(output, "_fields"):
        return output._replace(**{key: inner})
    changed = copy.copy(output)
    changed_fields: Any = changed if isinstance(changed, Mapping) else vars(changed)
    changed_fields[key] = inner
    return changed


def refuse_undelivered(name: str, settings: Iterable[str]) -> None:
    """Raise InputError if `settings`, which are those that `name` would ignore, has any."""
    if lost := sorted(settings):
        raise InputError(
            f"{name} would ignore {', '.join(lost)}. Set that on the object itself before you wrap "
            "it, or use our own filter= on the wrapper."
        )


def found_nothing(text: str) -> bool:
    """Return whether the text is a tool's way of saying that it found no results."""
    return bool(_NOTHING_FOUND.match(text))


def results_in(output: Any, name: str) -> list[Found]:
    """Return the results in a function's output: a list or a response with one, also as JSON.

    Other text is one result, unless it says that nothing was found. Raises ReturnedError if the
    output is an error in place of results.
    """
    if isinstance(output, str) and output.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            output = json.loads(output)
    if isinstance(output, str) and found_nothing(output):
        return []
    while not isinstance(output, str | list | tuple | None) or hasattr(output, "_fields"):
        output = _unwrapped(output, name)
    if isinstance(output, str):
        output = [output]
    results = output or []
    if len(results) == 1 and isinstance(results[0], str) and _FAILED.match(results[0]):
        raise ReturnedError(f"{name} failed: {results[0]:.300}")
    return [_found(result, name)._replace(item=result) for result in results if result != ""]


def _unwrapped(response: Any, name: str) -> Any:
    """Return what a response holds: its list of results, or another response around that.

    Raises ReturnedError if it holds an error, and IterError if it is of no known form.
    """
    fields = _fields_of(response)
    if isinstance(response, BaseException) or (
        fields.get("error") and not any(map(fields.get, _LIST_KEYS))
    ):
        raise ReturnedError(f"{name} failed: {fields.get('error') or response!r:.300}")
    if key := _list_key(fields):
        return fields[key]
    if isinstance(response, Iterator):
        return list(response)
    if fields and fields.keys() & _EMPTY_RESPONSE_KEYS:
        return []
    raise IterError(f"{name} returned no list of results, but: {response!r:.300}")


def _list_key(fields: Mapping[str, Any]) -> str | None:
    """Return the key under which a response has its results, if it has one."""
    return next((key for key in _LIST_KEYS if key in fields), None)


def _found(result: Any, name: str) -> Found:
    """Read one result: a string, a framework's document or node, or a record with fields."""
    if isinstance(result, tuple) and len(result) == 2 and not hasattr(result, "_fields"):
        result = result[0]  # the second is its score
    if isinstance(result, str):
        return Found(None, result, {}, result)
    if hasattr(result, "page_content"):  # LangChain's document
        return Found(result.id, result.page_content, result.metadata, result)
    node = getattr(result, "node", result)
    if hasattr(node, "get_content"):  # LlamaIndex's node
        has_id = "id_" in node.model_fields_set  # it makes up a new one for a node without
        node_id = node.node_id if has_id else None
        return Found(node_id, node.get_content(), node.metadata, result, node.ref_doc_id)
    return _found_in_record(result, name)


def _found_in_record(result: Any, name: str) -> Found:
    """Read a dict or a plain object. Its fields other than the text become the metadata.

    One with a URL gets no id. Raises TextlessResultError if it has no text field and no URL.
    """
    fields = dict(_fields_of(result))
    text_keys = (key for key in _TEXT_KEYS if fields.get(key) and isinstance(fields[key], str))
    text_key = next(text_keys, None)
    url = next(filter(None, map(fields.get, URL_FIELDS)), None)
    if text_key is None and not url and fields.keys().isdisjoint(_TEXT_KEYS):
        raise TextlessResultError(
            f"{name} returned {result!r:.200}. A result is a document, a string, or a dict with "
            'its text under "content" or "text".'
        )
    if text_key is None:
        text = ""
    elif text_key == "title":
        text = fields[text_key]  # it stays in the metadata too
    else:
        text = fields.pop(text_key)
    inner = fields.pop("metadata") if isinstance(fields.get("metadata"), Mapping) else {}
    page = fields.pop("raw_content", None)
    metadata = {**fields, **inner}
    if url:
        metadata.setdefault("url", url)
    full_text = page if isinstance(page, str) else ""
    return Found(None if url else fields.get("id"), text, metadata, result, full_text=full_text)


def _fields_of(value: Any) -> Mapping[str, Any]:
    """Return the fields of a named tuple, a mapping or a plain object. Anything else has none."""
    if hasattr(value, "_fields"):  # a named tuple
        return dict(zip(value._fields, value, strict=True))
    return value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
