"""`iter-plugins search`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from iter_plugins.cli import options
from iter_plugins.cli.output import say, say_json
from iter_plugins.core.passages import checked_query
from iter_plugins.index.index import Index
from iter_plugins.searcher import Searcher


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
    reranker: options.Reranker = None,
    device: options.Device = None,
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
        reranker=reranker,
    )
    searcher = Searcher(Index.open(index, device=device), k, filter=rule, log=log, **settings)
    with searcher.session(question) as session:
        results = [(query, session.search(query)) for query in queries]
    if as_json:
        searches = [{"query": q, **asdict(result, dict_factory=_public)} for q, result in results]
        say_json({"searches": searches})
        return
    for query, result in results:
        say(query, "bold")
        for rank, hit in enumerate(result.hits, 1):
            say(f"{rank:3}. {hit.score:.3f}  {hit.id}  {hit.title}")
            say(f"     {' '.join(hit.text[:150].split())}")
        if not result.hits:
            say("     Nothing new." if result.already_seen else "     No results.")
        if result.already_seen:
            say(f"     Already seen: {', '.join(hit.id for hit in result.already_seen)}", "dim")


def _public(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {
        name: value for name, value in fields if name not in ("original", "part", "text_digest")
    }
