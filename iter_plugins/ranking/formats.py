"""The text that an encoder gets for a search. Serving and training both call `format_query`."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence

from iter_plugins.encoders.profiles import Profile
from iter_plugins.history.records import Search, Turn, origin_of
from iter_plugins.text.tokens import Tokens

_EMPTY = "<empty>"
_DOCUMENT_TOKENS = 64
"""How many tokens of each opened document the history quotes."""
_NOTE_TOKENS = 128
"""The most tokens of the note on each opened document."""
_FIND_NEW = (
    "retrieve documents relevant to the current sub-query that provide NEW information "
    "not yet found."
)
_TRIED = "the sub-queries already tried in previous interactions"
_GIVEN = "Given the main question, the current sub-query, and"

# Released weights were trained on subquery, history, reasoning and history+reasoning:
# those four must not change by a byte.
INSTRUCTIONS = {
    "subquery": "Given a web search query, retrieve relevant passages that answer the query",
    "question": "Given the main question and the current sub-query, retrieve documents relevant "
    "to the current sub-query.",
    "history": f"{_GIVEN} {_TRIED}, {_FIND_NEW}",
    "history-first": f"{_GIVEN} {_TRIED}, {_FIND_NEW}",
    "history+documents": f"{_GIVEN} {_TRIED} with the documents read, {_FIND_NEW}",
    "history+notes": f"{_GIVEN} {_TRIED} with notes on what was read, {_FIND_NEW}",
    "history+documents+notes": f"{_GIVEN} {_TRIED} with the documents read and notes on them, "
    f"{_FIND_NEW}",
    "reasoning": "Given a user's reasoning followed by a web search query, retrieve relevant "
    "passages that answer the query while incorporating the user's reasoning",
    "history+reasoning": "Given the main question, the agent's reasoning and the current "
    f"sub-query it led to, and {_TRIED}, {_FIND_NEW}",
}

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
_PLANNING = re.compile(
    r"\b(let's|let (me|us)|(i|we)('ll| will| need| should| must| can| could)|next step"
    r"|search\w*|get_document|tool\w*|docid)\b",
    re.IGNORECASE,
)


def format_query(
    profile: Profile,
    tokens: Tokens,
    subquery: str,
    question: str = "",
    reasoning: str = "",
    earlier: Sequence[Turn] = (),
) -> str:
    """Write a search in the profile's format, prefix included, cut to its token limit.

    An over-long query loses its oldest history first, then the start of its reasoning, then the end
    of its question. The sub-query always stays whole, even over the limit, and stands in for a
    missing question.
    """
    name = profile.query_format
    prefix = prefix_of(profile)
    if name == "subquery":
        return prefix + subquery
    history = _history(name, tokens, earlier, reasoning) if name.startswith("history") else []
    question = question or subquery
    if not profile.reads_reasoning:
        reasoning = ""
    reasoning = reasoning.strip() if name == "reasoning" else _collapse(reasoning)

    def write(question: str, reasoning: str, history: Sequence[str]) -> str:
        return prefix + _layout(name, subquery, question, reasoning, history)

    def least_cut(size: int, text_after: Callable[[int], str]) -> int:
        """Return the smallest cut whose text fits the token limit, or `size` if none does."""

        def fits(cut: int) -> bool:
            return tokens.count(text_after(cut)) <= profile.query_tokens

        return bisect_left(range(size), True, key=fits)

    text = write(question, reasoning, history)
    if tokens.count(text) <= profile.query_tokens:
        return text
    cut = least_cut(len(history), lambda n: write(question, reasoning, history[n:]))
    history = history[cut:]
    if history:
        return write(question, reasoning, history)
    cut = least_cut(len(reasoning), lambda n: write(question, reasoning[n:], []))
    reasoning = reasoning[cut:]
    if reasoning:
        return write(question, reasoning.lstrip(), [])
    size = len(question)
    cut = least_cut(size, lambda n: write(question[: size - n], "", []))
    return write(question[: size - cut], "", [])


def prefix_of(profile: Profile) -> str:
    """Return the text that stands before every query, with the instruction filled in."""
    instruction = profile.instruction or INSTRUCTIONS[profile.query_format]
    return profile.query_prefix.replace("{instruction}", instruction)


def reads_question(query_format: str) -> bool:
    """Return whether queries in this format hold the main question."""
    return query_format not in ("subquery", "reasoning")


def format_of(texts: Sequence[str]) -> str:
    """Return the name of the format that these queries are written in."""

    def has_line(start: str) -> bool:
        return any(f"\n{start}" in f"\n{text}" for text in texts)

    if not has_line("Main Question: "):
        return "reasoning" if has_line("Reasoning: ") else "subquery"
    if not has_line("Previous Interactions:"):
        return "question"
    if texts[0].split("\n")[1].startswith("Previous Interactions:"):
        return "history-first"
    line_starts = {
        "documents": "Visited Documents: ",
        "notes": "Visited Document Notes: ",
        "reasoning": "Current Reasoning: ",
    }
    additions = [name for name, start in line_starts.items() if has_line(start)]
    return "+".join(["history", *additions])


def _layout(name: str, subquery: str, question: str, reasoning: str, history: Sequence[str]) -> str:
    """Return the query's text in the format `name`, without a prefix or a token limit."""
    if name == "reasoning":
        return f"Reasoning: {reasoning or 'Empty'}\n\nQuery: {subquery}"
    lines = [f"Main Question: {question}"]
    if name == "history+reasoning":
        lines.append(f"Current Reasoning: {reasoning or _EMPTY}")
    lines.append(f"Current Subquery: {subquery}")
    if name != "question":
        lines.append("Previous Interactions:" if history else f"Previous Interactions: {_EMPTY}")
        lines.extend(f"Previous SubQuery {n}: {entry}" for n, entry in enumerate(history, 1))
    if name == "history-first":
        lines.append(lines.pop(1))
    return "\n".join(lines)


def _history(name: str, tokens: Tokens, turns: Sequence[Turn], reasoning: str) -> list[str]:
    """Return an entry for each earlier search, oldest first. Calls of `find` are left out."""
    searches = [search for turn in turns for search in turn.searches if search.pattern is None]
    has_documents = "documents" in name
    has_notes = "notes" in name
    if not (has_documents or has_notes):
        return [search.query for search in searches]
    # Both are keyed by the id() of the search that led to the visit.
    documents: dict[int, list[str]] = defaultdict(list)
    notes: dict[int, list[str]] = defaultdict(list)
    for position, turn in enumerate(turns, 1):
        next_reasoning = turns[position].reasoning if position < len(turns) else reasoning
        for visit in turn.visits:
            origin = origin_of(turns[:position], visit)
            if origin is None:
                continue
            key = id(origin.search)
            documents[key].append(tokens.head(_collapse(visit.titled_text), _DOCUMENT_TOKENS))
            if note := tokens.head(_findings(next_reasoning), _NOTE_TOKENS):
                label = "" if has_documents else f"[docs_id:{visit.id}] "
                notes[key].append(label + note)

    def entry(search: Search) -> str:
        lines = [search.query]
        if has_documents:
            lines.append(f"Visited Documents: {' ; '.join(documents[id(search)]) or _EMPTY}")
        if has_notes:
            lines.append(f"Visited Document Notes: {' ; '.join(notes[id(search)]) or _EMPTY}")
        return "\n".join(lines)

    return [entry(search) for search in searches]


def _findings(reasoning: str) -> str:
    """Return the sentences that say what was learnt, without planning and tool talk."""
    sentences = _SENTENCE_END.split(reasoning)
    kept = [sentence for sentence in sentences if not _PLANNING.search(sentence)]
    return _collapse(" ".join(kept))


def _collapse(text: str) -> str:
    """Return the text with each run of white space as one space, and none at its ends."""
    return " ".join(text.split())
