"""The tool `search`: hits with their snippets, leads, and notes on how well anything matched."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Annotated, Any, cast

import numpy as np
from pydantic import BaseModel, Field

from iter_plugins.core.errors import InputError, check_count
from iter_plugins.core.filters import Filter
from iter_plugins.core.limits import MAX_K, MAX_QUERIES_PER_CALL
from iter_plugins.core.passages import Hit, checked_query, json_safe
from iter_plugins.history.context import History
from iter_plugins.history.records import Search, Snippet, Turn
from iter_plugins.history.transcript import queries_in
from iter_plugins.ranking.terms import Focus, Pool
from iter_plugins.search.pipeline import SearchResult
from iter_plugins.search.select import Selector, withheld_keys
from iter_plugins.sources.index import IndexSource
from iter_plugins.text.tokens import Tokens
from iter_plugins.text.words import Term
from iter_plugins.tools.base import Tool, ToolCall, ToolResult
from iter_plugins.tools.leads import ByDocument
from iter_plugins.tools.snippets import snippet
from iter_plugins.tools.text import citation, defused, entry, heading, one_line, section_of

_MOST_LISTED_PASSED = 24
_MOST_NAMED = 8
# Fitted on the train splits with two encoders; docs/results.md has the method.
_ENOUGH_TOGETHER, _ENOUGH_BY_MEANING, _ENOUGH_BY_WORDS = 0.8, 0.5, 0.3
COPIES_NAMED = 5
_REMINDER_TOKENS = 28


class SearchArguments(BaseModel):
    query: Annotated[
        str | list[str], Field(description="What to search for, or a list of queries.")
    ]


async def search(call: ToolCall, arguments: SearchArguments) -> ToolResult:
    check_count("k", call.k, MAX_K)
    queries = queries_in(arguments.query)
    if not 0 < len(queries) <= MAX_QUERIES_PER_CALL:
        raise InputError(f"Give 1 to {MAX_QUERIES_PER_CALL} queries, not {len(queries)}.")
    queries = list(dict.fromkeys(map(checked_query, queries)))

    async def work(
        history: History, rule: Filter | None, blocking: bool
    ) -> tuple[ToolResult, list[Search]]:
        texts, searches = [], list[Search]()
        for query in queries:
            # A later query of the call has the earlier ones as history, and never their hits.
            turns = [*history.turns, Turn("", searches=searches)] if searches else history.turns
            so_far, taken = replace(history, turns=turns), {h.key for s in searches for h in s.hits}
            selector = _selector(call, history, searches)
            result, pool = await call.pipeline.rank(
                query, so_far, rule, selector, taken, blocking=blocking
            )
            searches.append(result.as_search(query, call.context.position))
            texts.append(_text(call, result, pool, rule, searches[-1]))
        artifact = _artifact(searches, call.style.metadata)
        return ToolResult("\n\n".join(texts), searches, artifact=artifact), searches

    return await call.pipeline.record(call.context, work, blocking=call.blocking)


SEARCH = Tool(
    "search",
    "search",
    "Search the knowledge base. Returns the docid, the title and an excerpt of each result. "
    "Further leads, and what you were given before, may be listed by docid and title only.",
    SearchArguments,
    search,
    query_argument="query",
)


def _selector(call: ToolCall, history: History, own: Sequence[Search]) -> Selector:
    """`own` are the call's earlier searches."""
    if call.style.interface == "paper":
        return Selector(call.k, folds_copies=False)
    withheld = withheld_keys(history.seen, call.pipeline.profile.repeats)
    hits = [hit for turn in history.turns for s in turn.searches for hit in s.hits]
    shown = [*(hit for hit in hits if hit.key in withheld), *(h for s in own for h in s.hits)]
    listed = history.seen.listed | {lead.document_id for s in own for lead in s.leads}
    is_index = isinstance(call.pipeline.source, IndexSource)
    return ByDocument(
        call.k,
        leads=call.style.leads,
        shown={hit.document_id for hit in shown},
        listed=listed,
        spare=min(len(listed), _MOST_LISTED_PASSED) * is_index,
    )


def _text(
    call: ToolCall, result: SearchResult, pool: Pool, rule: Filter | None, recorded: Search
) -> str:
    """It also puts the snippets that it shows into the record."""
    style, source = call.style, call.pipeline.source
    if style.interface == "paper":
        recorded.snippets = [_opening(h, source.tokens, style.snippet_tokens) for h in result.hits]
        result, fields = replace(result, focus=Focus()), cast(Any, ())
    else:
        recorded.snippets = [snippet(hit, pool.focus, style.snippet_tokens) for hit in result.hits]
        is_held = pool.counts.counts(pool.terms.query).sum((0, 1))
        unheld = [term for term, held in zip(pool.terms.query, is_held, strict=True) if not held]
        lacking = (
            source.reader.lacking(unheld, rule)
            if unheld and isinstance(source, IndexSource)
            else ()
        )
        notes: Any = {"is_weak": _is_weak(pool, lacking), "lacking": _spelt(pool, lacking)}
        result, fields = replace(result, focus=pool.focus, **notes), style.metadata
    shown = zip(result.hits, recorded.snippets, strict=True)
    blocks = [hit_block(hit, lines, fields) for hit, lines in shown]
    return describe(recorded.query, result, blocks, call.names["document"])


def _artifact(searches: Sequence[Search], fields: Sequence[str] | None) -> dict[str, Any]:
    def cited(hit: Hit) -> dict[str, Any]:
        where = citation(hit, fields)
        return {"id": hit.id, "title": hit.title, "score": hit.score, "citation": where}

    hits = [
        cited(hit) | {"metadata": json_safe(hit.metadata), "snippet": shown.text}
        for one in searches
        for hit, shown in zip(one.hits, one.snippets, strict=True)
    ]
    return {"hits": hits, "leads": [cited(lead) for one in searches for lead in one.leads]}


def _is_weak(pool: Pool, lacking: Collection[Term]) -> bool:
    """Whether no candidate is close to the query, in words or in meaning."""
    terms, counts = pool.terms.query, pool.counts
    if not terms or not pool.candidates:
        return False
    # A word that only another tenant holds must weigh as one that nobody holds.
    rarity = np.where([t in lacking for t in terms], counts.highest_rarity, counts.rarity(terms))
    covered = float((counts.counts(terms).any(1) @ rarity).max() / rarity.sum())
    if "similarity" not in pool.candidates[0].scores:
        return covered < _ENOUGH_BY_WORDS
    similarity = float(pool.named("similarity").max())
    return similarity < _ENOUGH_BY_MEANING and covered + similarity < _ENOUGH_TOGETHER


def _spelt(pool: Pool, lacking: Collection[Term]) -> list[str]:
    """The lacking words as the query has them. A code is lacking if it is as a whole."""
    found = []
    for word in pool.terms.text.split() if lacking else ():
        terms = pool.analyzer.codes(word) or pool.analyzer.terms(word)
        if terms and all(term in lacking for term in terms):
            found.append(word.strip("\"'?!,.;:()[]")[:80])
    return list(dict.fromkeys(found))[:_MOST_NAMED]


def describe(query: str, result: SearchResult, hits: Sequence[str], document_name: str) -> str:
    """`hits` are the blocks that show each hit."""
    quoted = json.dumps(query, ensure_ascii=False)
    if hits:
        opening = [f"Results for {quoted}:"]
    elif result.already_seen or result.copies:
        opening = [f"No new results for {quoted}: you have seen its best matches. Try other words."]
    else:
        opening = [f"No results for {quoted}."]
    if result.is_weak:
        opening.append("Nothing matches well: the answer may not be here, or be in other words.")
    if result.lacking:
        opening.append(f"No passage holds: {one_line(', '.join(result.lacking), 400)}")
    copies = f"{len(result.copies)} {'copy' if len(result.copies) == 1 else 'copies'}"
    shown = {hit.document_id for hit in result.hits}
    lists = {
        f"Leads, readable with {document_name}:": [
            entry(lead, "(as above)" if lead.document_id in shown else lead.title, section_of(lead))
            for lead in result.leads
        ],
        f"{copies} of what you were given, folded:": [
            entry(copy, copy.title) for copy in result.copies[:COPIES_NAMED]
        ],
        f"Already seen, and still readable with {document_name}:": _seen_entries(result),
    }
    blocks = ["\n".join([title, *lines]) for title, lines in lists.items() if lines]
    return "\n\n".join(["\n".join(opening), *hits, *blocks])


def _seen_entries(result: SearchResult) -> list[str]:
    """One for each document. If the best match of all is here, it shows why, as it may not have."""
    documents = {hit.document_id: hit for hit in reversed(result.already_seen)}
    best_first = [hit for hit in result.already_seen if documents[hit.document_id] is hit]
    lines = [entry(hit, hit.title) for hit in best_first]
    if lines and result.focus.weights and all(h.score < best_first[0].score for h in result.hits):
        reminder = snippet(best_first[0], result.focus, _REMINDER_TOKENS).text
        lines[0] += f' ("{one_line(reminder)}")'
    return lines


def hit_block(hit: Hit, snippet: Snippet, fields: Sequence[str] | None) -> str:
    """Its heading, then the section that the snippet is from, then the snippet."""
    cited = citation(hit, fields)
    path = str(cited.pop("section", "")).split(" > ")
    if snippet.heading and snippet.heading not in path[-1] and snippet.heading not in hit.title:
        path = [snippet.heading]  # a later section of the same piece
    section = one_line(" > ".join(path[-2:]))
    separator = ":\n" if snippet.text.startswith("|") else ": "
    text = defused(section + separator + snippet.text if section else snippet.text)
    return f"{heading(hit, cited)}\n{text}".rstrip()


def _opening(hit: Hit, tokens: Tokens, size: int) -> Snippet:
    text = " ".join(hit.text[: size * 32].split())
    start = tokens.head(text, size)
    return Snippet("", start + " ..." * (len(start) < len(text)))
