"""`iter-plugins search`."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from iter_plugins.cli import options
from iter_plugins.cli.output import say, say_json
from iter_plugins.core.passages import Hit, checked_query
from iter_plugins.core.places import citation
from iter_plugins.index.index import Index
from iter_plugins.search.pipeline import SearchResult
from iter_plugins.searcher import Searcher
from iter_plugins.tools.snippets import snippet

_HIT_FIELDS = ("id", "title", "text", "metadata", "score", "signals")


def search(
    index: Annotated[Path, Argument(help="The index folder.")],
    queries: Annotated[list[str], Argument(help="One query, or the sub-queries of one run.")],
    question: Annotated[str, Option(help="The main question behind the queries.")] = "",
    k: options.K = 10,
    filter: Annotated[str | None, Option(help='As JSON, such as {"year": 2024}.')] = None,
    repeats: options.Repeats = None,
    context_weight: options.ContextWeight = None,
    lexical_weight: options.LexicalWeight = None,
    query_format: options.QueryFormat = None,
    log: Annotated[Path | None, Option(help="Append the run to this log.")] = None,
    query_model: options.QueryModel = None,
    ranker: options.Ranker = None,
    reranker: options.Reranker = None,
    device: options.Device = None,
    model: options.ModelFolder = None,
    as_json: options.AsJson = False,
) -> None:
    """Search an index. Each query knows what the ones before it returned."""
    queries = [checked_query(query) for query in queries]
    rule = options.json_object("--filter", filter or "{}")
    settings = options.given(
        repeats=repeats,
        context_weight=context_weight,
        lexical_weight=lexical_weight,
        query_format=query_format,
        query_model=query_model,
        ranker=ranker,
        reranker=reranker,
    )
    searcher = Searcher(
        Index.open(index, device=device, model=model), k, filter=rule, log=log, **settings
    )
    with searcher.session(question) as session:
        session.next_call().run.keeps_details = True
        results = [(query, session.search(query)) for query in queries]
    if as_json:
        say_json({"searches": [_as_json(query, result) for query, result in results]})
        return
    for query, result in results:
        _say_result(query, result)


def _say_result(query: str, result: SearchResult) -> None:
    say(query, "bold")
    for rank, hit in enumerate(result.hits, 1):
        cited = "  ".join(f"{name}: {value}" for name, value in citation(hit).items())
        say(f"{rank:3}. {hit.score:.3f}  {hit.id}  {hit.title}")
        if cited:
            say(f"     {cited}", "dim")
        say(textwrap.indent(snippet(hit, result.focus).text, "     "))
    if not result.hits:
        say("     Nothing new." if result.already_seen else "     No results.")
    if result.already_seen:
        say(f"     Already seen: {', '.join(hit.id for hit in result.already_seen)}", "dim")


def _as_json(query: str, result: SearchResult) -> dict[str, Any]:
    """Return a query's result as the dict that `--json` prints."""

    def shown(hit: Hit) -> dict[str, Any]:
        fields = {name: getattr(hit, name) for name in _HIT_FIELDS}
        return fields | {"snippet": snippet(hit, result.focus).text, "citation": citation(hit)}

    return {
        "query": query,
        "hits": [shown(hit) for hit in result.hits],
        "already_seen": [shown(hit) for hit in result.already_seen],
        "copies": [hit.id for hit in result.copies],
        "encoded_query": result.encoded_query,
    }
