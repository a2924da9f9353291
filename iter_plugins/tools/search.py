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
from iter_plugins.tools.snippets import SNIPPET_TOKENS, match_score, snippet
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
"""The most further candidates that are fetched to make up for earlier leads that come up again."""
_MOST_NAMED = 8
"""The most words that the note on words which no passage holds names."""
COPIES_NAMED = 3
"""The most folded copies that a reply names."""
_SEEN_NAMED = 4
"""The most passages that a reply names as already seen."""
_REMINDER_TOKENS = 28
"""The length of the snippet of a best match that was already seen."""

# These four hold unless the developer has chosen; docs/results.md has the trial behind them.
_HITS = 6
"""The hits for each query."""
_LEADS = 5
"""The leads for each query."""
_SHARE_OF_HITS = 0.72
"""The share of a query's room that its hits may take, where there are leads to list."""
_ROOM_OF_A_QUERY = 1_750
"""The characters for a call with one query. The room grows with the square root of their number."""

_SHORTEST_TOKENS = 16
"""The least length of the best hit's snippet, and the length of a lead's."""
_SHORT_TOKENS = 48
"""The length of the snippets of the later hits."""
_WHOLE_TOKENS = 170
"""The greatest length of the snippets of the first `_WHOLE_HITS` hits."""
_WHOLE_HITS = 1
"""How many of the best hits may get a long snippet."""
_LEAST_ROOM = 120
"""With fewer characters left than this, the call's further queries are not run."""
_NEARLY_ALL = 0.8
"""The share of the weight of the query's words with which a hit counts as having all of them."""
_NEAR_THE_BEST = 0.85
"""The share of the first hit's weight of query words with which another keeps up with it."""
_AS_ABOVE = "(as above)"


class PaperArguments(BaseModel):
    query: Annotated[Queries, Field(description="One or more queries.")]


class SearchArguments(PaperArguments):
    where: Conditions = []


async def search(call: ToolCall, arguments: PaperArguments) -> ToolResult:
    """Search for each of the model's queries, and record in its run what the reply shows."""
    check_count("k", call.k, MAX_K)
    queries = [query for query in arguments.query if query.strip()] or [""]
    if len(queries) > MAX_QUERIES_PER_CALL:
        raise InputError(f"Give 1 to {MAX_QUERIES_PER_CALL} queries, not {len(queries)}.")
    queries = list(dict.fromkeys(map(checked_query, queries)))
    asked = Where.parse(getattr(arguments, "where", []), call.style.exposed)

    async def work(
        history: History, rule: Filter | None, blocking: bool
    ) -> tuple[ToolResult, list[Search]]:
        reply = await _search_all(call, queries, asked, history, rule, blocking=blocking)
        reply = reply.cut_to(call.most_characters)
        return reply, list(reply.searches)

    return await call.pipeline.record(call.context, work, blocking=call.blocking)


async def _search_all(
    call: ToolCall,
    queries: Sequence[str],
    conditions: list[Where],
    history: History,
    rule: Filter | None,
    *,
    blocking: bool,
) -> ToolResult:
    """Run the queries one after another, and return their replies within one budget.

    Later queries may be left out for lack of room, with a note. Raises `InputError` if the
    conditions are in doubt or let nothing through.
    """
    backend = call.pipeline.source.backend
    if backend:
        conditions = checked_in_index(backend, rule, conditions)
    texts: list[str] = []
    searches: list[Search] = []
    room = _room_for(call, len(queries))
    for number, query in enumerate(queries):
        remaining = len(queries) - number
        if searches and room < _LEAST_ROOM and _may_drop(call):
            texts.append(f"No room for {remaining} more queries. Ask them again.")
            break
        # A later query of the call has the earlier ones as history, and never their hits.
        turns = [*history.turns, Turn("", searches=searches)] if searches else history.turns
        so_far = replace(history, turns=turns)
        taken = {hit.key for earlier in searches for hit in earlier.hits}
        selector = _selector(call, history, searches)
        rank = partial(call.pipeline.rank, query, so_far, rule, selector, taken, blocking=blocking)
        result, pool = await rank(where=rule_of(conditions))
        if conditions and not backend:
            passages = _passages_of(pool)
            settled = settled_by(passages, conditions)
            if any(is_in_doubt(rule_of(conditions), passage) for passage in passages):
                conditions = settled
                result, pool = await rank(where=rule_of(conditions))
        if not pool.candidates and not searches:
            check_candidates(_passages_of(pool), conditions)
        if call.style.interface == "paper":
            text, search = _paper_reply(call, query, result)
        else:
            opening = [f"Results for {_quoted(query, 50)}:"] if len(queries) > 1 else []
            opening += _notes(call, result, pool, rule)
            text, search = _reply_within(room // remaining, opening, call, query, result, pool)
        searches.append(replace(search, where=[condition.text for condition in conditions]))
        texts.append(text)
        room -= len(text) + 2
    cited = artifact(searches, call.style.metadata)
    return ToolResult("\n\n".join(texts), searches, artifact=cited)


def _room_for(call: ToolCall, query_count: int) -> int:
    """Return the characters that the call's queries share."""
    style = call.style
    if isinstance(call.k, UsualK) and not (style.reply_tokens or style.snippet_tokens):
        return min(style.room, int(_ROOM_OF_A_QUERY * query_count**0.5))
    return style.room


BY_MEANING = "Search the knowledge base by meaning, when you do not know its exact words."
BY_WORDS = "Search the knowledge base by keywords, with the best matches first."


def description_of(subject: str, *, hides_repeats: bool = True, has_leads: bool = True) -> str:
    """Return the search tool's description, which starts with the sentence `subject`."""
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
    """Return all that the source gave within the run's filter, whatever `where` says."""
    candidates = [*pool.candidates, *pool.ruled_out]
    return [
        Hit(**vars(candidate.passage) | {"original": candidate.original})
        for candidate in candidates
    ]


def _may_drop(call: ToolCall) -> bool:
    """Return whether hits and queries may be left out to keep within the budget.

    They may not with the "paper" interface, nor if the developer set k but not `reply_tokens`.
    """
    is_free = isinstance(call.k, UsualK) or call.style.reply_tokens is not None
    return is_free and call.style.interface != "paper"


def _selector(call: ToolCall, history: History, own: Sequence[Search]) -> Selector:
    """Return what selects the next query's hits and leads. `own` are the call's searches so far."""
    if call.style.interface == "paper":
        return Selector(call.k, folds_copies=False)
    withheld = withheld_keys(history.seen, call.pipeline.profile.repeats)
    past = [search for turn in history.turns for search in turn.searches]
    shown = [hit for search in past for hit in search.hits if hit.key in withheld]
    shown += [hit for search in own for hit in search.hits]
    listed = history.seen.listed | {lead.document_id for search in own for lead in search.leads}
    return ByDocument(
        _HITS if isinstance(call.k, UsualK) else call.k,
        leads=_LEADS if call.style.leads is None else call.style.leads,
        shown={hit.document_id for hit in shown},
        listed=listed,
        spare=min(len(listed), _MOST_LISTED_PASSED) if call.pipeline.source.backend else 0,
    )


def _paper_reply(call: ToolCall, query: str, result: SearchResult) -> tuple[str, Search]:
    """Return the text for one query as the papers' agents saw it, and its record."""
    search = result.as_search(query, call.context.position)
    size = call.style.snippet_tokens or SNIPPET_TOKENS
    search.snippets = [_opening(hit, call.pipeline.source.tokens, size) for hit in result.hits]
    blocks = [
        f"{heading(hit, {})}\n{defused(shown.text)}".rstrip()
        for hit, shown in zip(result.hits, search.snippets, strict=True)
    ]
    outcome = "Results" if blocks else "No results"
    opening = f"{outcome} for {json.dumps(query, ensure_ascii=False)}:"
    if result.already_seen:
        seen = [entry(hit, hit.title) for hit in result.already_seen]
        note = f"Already seen, and still readable with {call.names['document']}:"
        blocks.append("\n".join([note, *seen]))
    return "\n\n".join([opening, *blocks]), search


def _reply_within(
    room: int, opening: list[str], call: ToolCall, query: str, result: SearchResult, pool: Pool
) -> tuple[str, Search]:
    """Return the text for one query in about `room` characters, and the record of what it shows.

    `opening` are the lines above the hits. Where hits may be dropped, those that do not fit or are
    far behind the first become leads.
    """
    style = call.style
    reminders = _reminders(result, pool.focus)
    left = room - sum(map(len, opening + reminders))
    has_leads = any(style.leads or not _is_in_thread(lead, pool) for lead in result.leads)
    for_leads = int(room * (1 - _SHARE_OF_HITS)) if has_leads else 0
    first_weak = _far_behind(result.hits, pool.focus) if _may_drop(call) else None
    blocks, snippets = _hit_blocks(call, result.hits[:first_weak], pool.focus, left - for_leads)
    left -= sum(len(block) + 2 for block in blocks)

    hits = result.hits[: len(blocks)]
    wanted = [*result.hits[len(blocks) :], *result.leads][: style.leads]
    leads, lines = _lead_lines(call, wanted, pool, left)

    search = replace(result, hits=hits, leads=leads).as_search(query, call.context.position)
    search.snippets = snippets
    closing = ["Leads:", *lines, *reminders] if lines else reminders
    return "\n\n".join(filter(None, ["\n".join(opening), *blocks, "\n".join(closing)])), search


def _hit_blocks(
    call: ToolCall, hits: Sequence[Hit], focus: Focus, room: int
) -> tuple[list[str], list[Snippet]]:
    """Return the text and the snippet of each hit, as far as they fit in `room` characters.

    The first is always shown, and so are all if none may be dropped.
    """
    may_drop = _may_drop(call)
    blocks: list[str] = []
    snippets: list[Snippet] = []
    last_header: dict[str, str] = {}
    for rank, hit in enumerate(hits):
        places = 2 if may_drop else len(hits) - rank
        tokens = call.style.snippet_tokens or _snippet_tokens(rank, room // (places + 1))
        shown = snippet(hit, focus, tokens)
        bare = shown._replace(text=without_repeated_header(shown.text, hit, last_header))
        block = _block(hit, bare, call.style.metadata, hits[rank - 1] if rank else None)
        if blocks and len(block) > room and may_drop:
            break
        blocks.append(block)
        snippets.append(shown)
        room -= len(block) + 2
    return blocks, snippets


def _snippet_tokens(rank: int, characters: int) -> int:
    """Return the length of the snippet of the hit at this rank, given its share of the room."""
    least = _SHORT_TOKENS if rank else _SHORTEST_TOKENS
    most = _WHOLE_TOKENS if rank < _WHOLE_HITS else _SHORT_TOKENS
    return max(least, min(characters // CHARACTERS_A_TOKEN, most))


def _lead_lines(
    call: ToolCall, wanted: Sequence[Hit], pool: Pool, room: int
) -> tuple[list[Hit], list[str]]:
    """Return the wanted leads that are listed in `room` characters, and a line for each.

    If the developer has set `leads`, the room binds only with `reply_tokens`. If not, messages in
    threads are left out.
    """
    style = call.style
    leads: list[Hit] = []
    lines: list[str] = []
    label_counts = Counter(map(_label_of, wanted))
    for lead in wanted:
        is_in_thread = _is_in_thread(lead, pool)
        if is_in_thread and style.leads is None:
            continue  # a thread's title says nothing of one message
        title, section = _label_of(lead)
        is_told_apart = title and label_counts[title, section] == 1 and not is_in_thread
        words = "" if is_told_apart else _matching_words(lead, pool.focus)
        line = entry(lead, title, section, words)
        if len(line) > room and (style.leads is None or style.reply_tokens):
            break
        leads.append(lead)
        lines.append(line)
        room -= len(line) + 1
    return leads, lines


def _far_behind(hits: Sequence[Hit], focus: Focus) -> int | None:
    """Return the rank from which no hit has nearly as much of the query as the first.

    The hits from there on are worth a lead, but no excerpt. The result is None unless the first
    has nearly all of the query.
    """
    weights = {term: focus.weights[term] for term in focus.held_by(focus.query)}
    total = sum(weights.values()) or 1
    held = (focus.held_by(hit.indexed_text) for hit in hits)
    shares = [sum(weights.get(term, 0) for term in terms) / total for terms in held]
    if not hits or shares[0] < _NEARLY_ALL:
        return None
    return 1 + max(at for at, share in enumerate(shares) if share >= _NEAR_THE_BEST * shares[0])


def _notes(call: ToolCall, result: SearchResult, pool: Pool, rule: Filter | None) -> list[str]:
    """Return the notes above a query's hits: no results, a cut-off, or words that nothing holds."""
    source = call.pipeline.source
    lacking: Collection[Term] = ()
    counts = pool.counts.counts(pool.terms.query).sum((0, 1))
    unheld = [term for term, count in zip(pool.terms.query, counts, strict=True) if not count]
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
    if words := _lacking_words(pool, lacking):
        notes.append(f"No passage holds: {one_line(', '.join(words), 400)}")
    return notes


def _quoted(query: str, most: int) -> str:
    """Return the query in quotation marks, cut at about `most` characters."""
    return json.dumps(one_line(query, most), ensure_ascii=False)


def _lacking_words(pool: Pool, lacking: Collection[Term]) -> list[str]:
    """Return the first few of the query's words whose terms are all lacking.

    A code counts only as a whole, and a word that is part of a candidate's text or id is left out.
    """
    if not lacking:
        return []
    found = []
    for word in pool.terms.text.split():
        terms = pool.analyzer.codes(word) or pool.analyzer.terms(word)
        if terms and all(term in lacking for term in terms):
            bare = word.strip("\"'?!,.;:()[]")[:80]
            # It may be the start of a longer name.
            passages = (candidate.passage for candidate in pool.candidates)
            texts = (f"{passage.id} {passage.titled_text}".lower() for passage in passages)
            if not any(bare.lower() in text for text in texts):
                found.append(bare)
    return list(dict.fromkeys(found))[:_MOST_NAMED]


def _is_in_thread(hit: Hit, pool: Pool) -> bool:
    """Return whether the hit is a message whose title another candidate shares."""
    if not hit.is_message:
        return False
    return sum(candidate.passage.title == hit.title for candidate in pool.candidates) > 1


def _label_of(lead: Hit) -> tuple[str, str]:
    """Return the title and the section by which a lead is listed. A first piece has section ""."""
    # A document's first section seldom says more than its title.
    is_first = lead.id.endswith("#1")
    return title_of(lead), "" if is_first else section_of(lead)


def _matching_words(lead: Hit, focus: Focus) -> str:
    """Return a lead's best line. A row loses its figures, which would lack their header."""
    lines = snippet(lead, focus, _SHORTEST_TOKENS).text.split("\n")
    best = max(lines, key=lambda line: match_score(line, focus))
    if table_header_at(lead.text, lead.text.find(best.strip(". "))) is not None:
        return " ".join(word for word in best.split() if re.search(r"[^\W\d]", word))
    return best


def _reminders(result: SearchResult, focus: Focus) -> list[str]:
    """Return the lines that name the first few folded copies and passages already seen.

    If the best match of all was seen before, they show why it matches, as it may not have then.
    """
    lines = []
    if copies := result.copies:
        count = f"{len(copies)} {'copy' if len(copies) == 1 else 'copies'}"
        ids = ", ".join(shown_id(copy.id) for copy in copies[:COPIES_NAMED])
        lines.append(f"{count} folded: {ids}")
    if seen := result.already_seen[:_SEEN_NAMED]:
        names = [shown_id(hit.id) for hit in seen]
        if focus.weights and all(hit.score < seen[0].score for hit in result.hits):
            names[0] += f' ("{one_line(snippet(seen[0], focus, _REMINDER_TOKENS).text)}")'
        lines.append(f"Already seen: {', '.join(names)}")
    return lines


def _block(hit: Hit, shown: Snippet, fields: Sequence[str] | None, above: Hit | None) -> str:
    """Return a hit's text: its heading, the section that the snippet is from, and the snippet.

    The title and fields that it shares with the hit `above` it are not repeated.
    """
    cited = untold(hit, citation(hit, fields), shown.text)
    path = str(cited.pop("section", "")).split(" > ")
    if shown.heading and shown.heading not in path[-1] and shown.heading not in hit.title:
        path = [shown.heading]  # a later section of the same piece
    title = None
    if above and len(title_of(hit)) > len(_AS_ABOVE) and hit.title == above.title:
        title = _AS_ABOVE
        known = citation(above, fields)
        cited = {name: value for name, value in cited.items() if known.get(name) != value}
    text = shown.text
    if section := one_line(" > ".join(path[-2:])):
        needs_own_line = (
            hit.is_code
            or table_header_at(hit.text, len(hit.text)) is not None
            or text.startswith("|")
        )
        text = f"{section}:\n{text}" if needs_own_line else f"{section}: {text}"
    return f"{heading(hit, cited, title)}\n{defused(text)}".rstrip()


def _opening(hit: Hit, tokens: Tokens, size: int) -> Snippet:
    """Return the hit's first `size` tokens as its snippet."""
    text = " ".join(hit.text[: size * 32].split())
    start = tokens.head(text, size)
    return Snippet("", f"{start} ..." if len(start) < len(text) else start)
