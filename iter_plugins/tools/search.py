"""The tool `search`: hits with their snippets, leads, and notes on what is lacking."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

from pydantic import BaseModel, Field

from iter_plugins.core.errors import InputError, check_count
from iter_plugins.core.filters import Filter
from iter_plugins.core.limits import MAX_K, MAX_QUERIES_PER_CALL, UsualK
from iter_plugins.core.passages import Hit, checked_query
from iter_plugins.core.places import citation
from iter_plugins.core.where import Where, is_in_doubt
from iter_plugins.history.context import History
from iter_plugins.history.records import Search, Snippet, Turn
from iter_plugins.ranking.terms import Focus, Pool
from iter_plugins.search.pipeline import SearchResult
from iter_plugins.search.select import Selector, withheld_keys
from iter_plugins.text.markup import table_header_at
from iter_plugins.text.tokens import Tokens
from iter_plugins.text.words import Term
from iter_plugins.tools.arguments import Conditions, Queries
from iter_plugins.tools.base import CHARACTERS_A_TOKEN, Tool, ToolCall, ToolResult
from iter_plugins.tools.hints import check_candidates, checked_in_index, rule_of, settled_by
from iter_plugins.tools.leads import ByDocument
from iter_plugins.tools.snippets import SNIPPET_TOKENS, snippet
from iter_plugins.tools.text import (
    artifact,
    defused,
    entry,
    heading,
    one_line,
    section_of,
    shown_id,
    title_of,
    untold,
    without_repeated_header,
)

_MOST_LISTED_PASSED = 24
_MOST_NAMED = 8
COPIES_NAMED, _SEEN_NAMED = 3, 4
_REMINDER_TOKENS = 28
# Unless the developer has chosen; docs/results.md has the trial behind them.
_HITS, _LEADS, _SHARE_OF_HITS, _ROOM_OF_A_QUERY = 6, 5, 0.72, 1_750
_SHORTEST_TOKENS, _SHORT_TOKENS, _WHOLE_TOKENS, _WHOLE_HITS = 16, 48, 170, 1
_LEAST_ROOM = 120
_NEARLY_ALL = 0.8
"""Of the weight of the query's words."""
_NEAR_THE_BEST = 0.85
_AS_ABOVE = "(as above)"


class PaperArguments(BaseModel):
    query: Annotated[Queries, Field(description="One or more queries.")]


class SearchArguments(PaperArguments):
    where: Conditions = []


async def search(call: ToolCall, arguments: PaperArguments) -> ToolResult:
    check_count("k", call.k, MAX_K)
    queries = [query for query in arguments.query if query.strip()] or [""]
    if len(queries) > MAX_QUERIES_PER_CALL:
        raise InputError(f"Give 1 to {MAX_QUERIES_PER_CALL} queries, not {len(queries)}.")
    queries = list(dict.fromkeys(map(checked_query, queries)))
    asked = Where.parse(getattr(arguments, "where", []), call.style.exposed)
    source = call.pipeline.source

    async def work(
        history: History, rule: Filter | None, blocking: bool
    ) -> tuple[ToolResult, list[Search]]:
        backend = source.backend
        conditions = checked_in_index(backend, rule, asked) if backend else asked
        texts, searches, room = [], list[Search](), call.style.room
        if isinstance(call.k, UsualK) and not (
            call.style.reply_tokens or call.style.snippet_tokens
        ):
            room = min(room, int(_ROOM_OF_A_QUERY * len(queries) ** 0.5))
        for number, query in enumerate(queries):
            if searches and room < _LEAST_ROOM and _may_drop(call):
                texts.append(f"No room for {len(queries) - number} more queries. Ask them again.")
                break
            # A later query of the call has the earlier ones as history, and never their hits.
            turns = [*history.turns, Turn("", searches=searches)] if searches else history.turns
            so_far, taken = replace(history, turns=turns), {h.key for s in searches for h in s.hits}
            selector = _selector(call, history, searches)
            rank = partial(
                call.pipeline.rank, query, so_far, rule, selector, taken, blocking=blocking
            )
            result, pool = await rank(where=rule_of(conditions))
            if conditions and not backend:
                settled = settled_by(_passages_of(pool), conditions)
                if any(is_in_doubt(rule_of(conditions), one) for one in _passages_of(pool)):
                    conditions = settled
                    result, pool = await rank(where=rule_of(conditions))
            if not pool.candidates and not searches:
                check_candidates(_passages_of(pool), conditions)
            if call.style.interface == "paper":
                text, search = _as_in_the_papers(call, query, result)
            else:
                opening = [f"Results for {_quoted(query, 50)}:"] * (len(queries) > 1)
                opening += _notes(call, result, pool, rule)
                share = room // (len(queries) - number)
                text, search = _within(share, opening, call, query, result, pool)
            searches.append(replace(search, where=[one.text for one in conditions]))
            texts.append(text)
            room -= len(text) + 2
        cited = artifact(searches, call.style.metadata)
        reply = ToolResult("\n\n".join(texts), searches, artifact=cited).cut_to(
            call.most_characters
        )
        return reply, list(reply.searches)

    return await call.pipeline.record(call.context, work, blocking=call.blocking)


BY_MEANING = "Search the knowledge base by meaning, when you do not know its exact words."
BY_WORDS = "Search the knowledge base by keywords, with the best matches first."


def description_of(subject: str, *, hides_repeats: bool = True, has_leads: bool = True) -> str:
    new = " that you have not seen yet" if hides_repeats else ""
    leads = ", and further leads" if has_leads else ""
    return f"{subject} Give all your queries at once. Returns excerpts{new}{leads}."


SEARCH = Tool(
    "search",
    "search",
    description_of(BY_MEANING),
    SearchArguments,
    search,
    query_argument="query",
)


def _passages_of(pool: Pool) -> list[Hit]:
    """All that the source gave within the filter, whatever `where` says."""
    candidates = [*pool.candidates, *pool.ruled_out]
    return [Hit(**vars(one.passage) | {"original": one.original}) for one in candidates]


def _may_drop(call: ToolCall) -> bool:
    """A k of the developer's holds against the usual budget, but not against one of theirs."""
    is_free = isinstance(call.k, UsualK) or call.style.reply_tokens is not None
    return is_free and call.style.interface != "paper"


def _selector(call: ToolCall, history: History, own: Sequence[Search]) -> Selector:
    """`own` are the call's earlier searches."""
    if call.style.interface == "paper":
        return Selector(call.k, folds_copies=False)
    withheld = withheld_keys(history.seen, call.pipeline.profile.repeats)
    hits = [hit for turn in history.turns for s in turn.searches for hit in s.hits]
    shown = [*(hit for hit in hits if hit.key in withheld), *(h for s in own for h in s.hits)]
    listed = history.seen.listed | {lead.document_id for s in own for lead in s.leads}
    return ByDocument(
        _HITS if isinstance(call.k, UsualK) else call.k,
        leads=_LEADS if call.style.leads is None else call.style.leads,
        shown={hit.document_id for hit in shown},
        listed=listed,
        spare=min(len(listed), _MOST_LISTED_PASSED) if call.pipeline.source.backend else 0,
    )


def _as_in_the_papers(call: ToolCall, query: str, result: SearchResult) -> tuple[str, Search]:
    search = result.as_search(query, call.context.position)
    size = call.style.snippet_tokens or SNIPPET_TOKENS
    search.snippets = [_opening(hit, call.pipeline.source.tokens, size) for hit in result.hits]
    blocks = [
        f"{heading(hit, {})}\n{defused(shown.text)}".rstrip()
        for hit, shown in zip(result.hits, search.snippets, strict=True)
    ]
    opening = (
        f"{'Results' if blocks else 'No results'} for {json.dumps(query, ensure_ascii=False)}:"
    )
    if result.already_seen:
        seen = [entry(hit, hit.title) for hit in result.already_seen]
        blocks.append(
            "\n".join([f"Already seen, and still readable with {call.names['document']}:", *seen])
        )
    return "\n\n".join([opening, *blocks]), search


def _within(
    room: int, opening: list[str], call: ToolCall, query: str, result: SearchResult, pool: Pool
) -> tuple[str, Search]:
    """The text for one query. Hits that do not fit become leads, and only what fits is recorded."""
    style, focus = call.style, pool.focus
    reminders = _reminders(result, focus)
    left, for_leads = room - sum(map(len, opening + reminders)), int(room * (1 - _SHARE_OF_HITS))
    for_leads *= any(style.leads or not _is_in_thread(lead, pool) for lead in result.leads)
    blocks, snippets = list[str](), list[Snippet]()
    last_header: dict[str, str] = {}
    weak = _far_behind(result.hits, focus) if _may_drop(call) else None
    for rank, hit in enumerate(result.hits[:weak]):
        places = 2 if _may_drop(call) else len(result.hits) - rank
        tokens = (left - for_leads) // (places + 1) // CHARACTERS_A_TOKEN
        most = _WHOLE_TOKENS if rank < _WHOLE_HITS else _SHORT_TOKENS
        least = _SHORT_TOKENS if rank else min(max(tokens, _SHORTEST_TOKENS), _SHORT_TOKENS)
        shown = snippet(hit, focus, style.snippet_tokens or max(least, min(tokens, most)))
        bare = shown._replace(text=without_repeated_header(shown.text, hit, last_header))
        block = _block(hit, bare, style.metadata, result.hits[rank - 1] if rank else None)
        if blocks and len(block) > left - for_leads and _may_drop(call):
            break
        blocks.append(block)
        snippets.append(shown)
        left -= len(block) + 2
    hits, leads, lines = result.hits[: len(blocks)], list[Hit](), list[str]()
    wanted = [*result.hits[len(blocks) :], *result.leads][: style.leads]
    if weak is not None and style.leads is None:
        wanted = wanted[:_LEADS]
    labels = Counter(map(_label_of, wanted))
    for lead in wanted:
        if _is_in_thread(lead, pool) and style.leads is None:
            continue  # a thread's title says nothing of one message
        label = _label_of(lead)
        is_told_apart = label[0] and labels[label] == 1 and not _is_in_thread(lead, pool)
        line = entry(lead, *label, "" if is_told_apart else _matching_words(lead, focus))
        if len(line) > left and (style.leads is None or style.reply_tokens):
            break
        leads.append(lead)
        lines.append(line)
        left -= len(line) + 1
    search = replace(result, hits=hits, leads=leads).as_search(query, call.context.position)
    search.snippets = snippets
    lists = ["Leads:"] * bool(lines) + lines + reminders
    return "\n\n".join(filter(None, ["\n".join(opening), *blocks, "\n".join(lists)])), search


def _far_behind(hits: Sequence[Hit], focus: Focus) -> int | None:
    """The place from which no hit has nearly as much of the query as the first.

    None unless the first has nearly all of it. The rest are then worth a lead, but no excerpt.
    """
    weights = {term: focus.weights[term] for term in focus.held_by(focus.query)}
    total = sum(weights.values()) or 1
    held = (focus.held_by(hit.indexed_text) for hit in hits)
    shares = [sum(weights.get(term, 0) for term in terms) / total for terms in held]
    if not hits or shares[0] < _NEARLY_ALL:
        return None
    return 1 + max(at for at, share in enumerate(shares) if share >= _NEAR_THE_BEST * shares[0])


def _notes(call: ToolCall, result: SearchResult, pool: Pool, rule: Filter | None) -> list[str]:
    source, lacking = call.pipeline.source, set[Term]()
    is_held = pool.counts.counts(pool.terms.query).sum((0, 1))
    unheld = [term for term, held in zip(pool.terms.query, is_held, strict=True) if not held]
    if unheld and source.backend:
        lacking = source.backend.lacking(unheld, rule)
    notes = []
    if not result.hits:
        has_seen = result.already_seen or result.copies
        notes.append(
            "No new results. You have seen the best matches." if has_seen else "No results."
        )
    if result.cut_off_at:
        notes.append(
            f"Only the best {result.cut_off_at:,} results could be checked against the conditions, "
            "so there may be more. Put what you need into the query."
        )
    if words := _spelt(pool, lacking):
        notes.append(f"No passage holds: {one_line(', '.join(words), 400)}")
    return notes


def _quoted(query: str, most: int) -> str:
    return json.dumps(one_line(query, most), ensure_ascii=False)


def _spelt(pool: Pool, lacking: Collection[Term]) -> list[str]:
    """The lacking words as the query has them. A code is lacking if it is as a whole."""
    found = []
    for word in pool.terms.text.split() if lacking else ():
        terms = pool.analyzer.codes(word) or pool.analyzer.terms(word)
        if terms and all(term in lacking for term in terms):
            bare = word.strip("\"'?!,.;:()[]")[:80]
            # It may be the start of a longer name.
            if not any(bare.lower() in one.passage.titled_text.lower() for one in pool.candidates):
                found.append(bare)
    return list(dict.fromkeys(found))[:_MOST_NAMED]


def _is_in_thread(hit: Hit, pool: Pool) -> bool:
    return hit.is_message and sum(one.passage.title == hit.title for one in pool.candidates) > 1


def _label_of(lead: Hit) -> tuple[str, str]:
    return title_of(lead), section_of(lead) if _is_later(lead) else ""


def _matching_words(lead: Hit, focus: Focus) -> str:
    """Of a row, only the words: its figures would lack their header."""
    lines = snippet(lead, focus, _SHORTEST_TOKENS).text.split("\n")
    best = max(lines, key=lambda line: sum(focus.weights[t] for t in focus.held_by(line)))
    if table_header_at(lead.text, lead.text.find(best.strip(". "))) is not None:
        return " ".join(word for word in best.split() if re.search(r"[^\W\d]", word))
    return best


def _is_later(piece: Hit) -> bool:
    """A document's first section seldom says more than its title."""
    return not piece.id.endswith("#1")


def _reminders(result: SearchResult, focus: Focus) -> list[str]:
    """If the best match of all was given before, it shows why, as it may not have then."""
    lines = []
    if copies := result.copies:
        count = f"{len(copies)} {'copy' if len(copies) == 1 else 'copies'}"
        lines.append(f"{count} folded: {', '.join(shown_id(c.id) for c in copies[:COPIES_NAMED])}")
    if seen := result.already_seen[:_SEEN_NAMED]:
        names = [shown_id(hit.id) for hit in seen]
        if focus.weights and all(hit.score < seen[0].score for hit in result.hits):
            names[0] += f' ("{one_line(snippet(seen[0], focus, _REMINDER_TOKENS).text)}")'
        lines.append(f"Already seen: {', '.join(names)}")
    return lines


def _block(hit: Hit, snippet: Snippet, fields: Sequence[str] | None, above: Hit | None) -> str:
    """Its heading, then the section that the snippet is from, then the snippet."""
    cited, title = untold(hit, citation(hit, fields), snippet.text), None
    path = str(cited.pop("section", "")).split(" > ")
    if snippet.heading and snippet.heading not in path[-1] and snippet.heading not in hit.title:
        path = [snippet.heading]  # a later section of the same piece
    if above and len(title_of(hit)) > len(_AS_ABOVE) and hit.title == above.title:
        known, title = citation(above, fields), _AS_ABOVE
        cited = {name: value for name, value in cited.items() if known.get(name) != value}
    section = one_line(" > ".join(path[-2:]))
    separator = (
        ":\n"
        if hit.is_code
        or table_header_at(hit.text, len(hit.text)) is not None
        or snippet.text.startswith("|")
        else ": "
    )
    text = defused(section + separator + snippet.text if section else snippet.text)
    return f"{heading(hit, cited, title)}\n{text}".rstrip()


def _opening(hit: Hit, tokens: Tokens, size: int) -> Snippet:
    text = " ".join(hit.text[: size * 32].split())
    start = tokens.head(text, size)
    return Snippet("", start + " ..." * (len(start) < len(text)))
