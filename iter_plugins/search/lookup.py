"""Opening a passage by its id, within the call's filter."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from iter_plugins.core.errors import FilterError, InputError
from iter_plugins.core.filters import Filter, matches
from iter_plugins.core.passages import Passage, as_id
from iter_plugins.history.citations import Citation, Lookup, check
from iter_plugins.history.context import CallContext, History
from iter_plugins.history.given import Given
from iter_plugins.history.records import Visit
from iter_plugins.ingest.splitting import own_text
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.search.select import Selector
from iter_plugins.sources.provider import Provider
from iter_plugins.system.blocking import off_loop

_REFIND_DEPTH = 100
"""How many hits are asked for when a query is repeated to find a passage again."""


async def open_passage(
    pipeline: Pipeline, context: CallContext, passage_id: object, *, blocking: bool
) -> Passage:
    """Return the passage if this call may read it, or raise InputError. Nothing is recorded.

    A source without lookup opens only what it gave before, and may be searched again for that.
    """
    wanted = as_id(passage_id)
    rule = pipeline.filter_for(context)
    if pipeline.source.has_lookup:
        passage = await off_loop(blocking, pipeline.source.get, wanted)
    else:
        passage = await _returned_before(pipeline, context, wanted, rule, blocking)
    # A filtered passage gets the same answer as a missing one, so ids cannot be probed.
    if passage is None or not matches(rule, passage.metadata):
        raise no_such_document(wanted)
    return passage


def no_such_document(wanted: str) -> InputError:
    """Return the error for an id that is missing, or hidden by the filter."""
    return InputError(f"There is no document with id {wanted!r}. Use an id from a search.")


def whole_visit(source: Provider, opened: Passage, rule: Filter | None) -> Visit:
    """Return the record of reading a passage, or all chunks of a document within the filter.

    Only chunks are checked against the filter. Raises InputError if it hides every one.
    """
    pieces = source.pieces(opened.id) if source.has_lookup else ()
    allowed = [piece for piece in pieces if matches(rule, piece.metadata)]
    if pieces and not allowed:
        raise no_such_document(opened.id)
    if len(allowed) < len(pieces):
        opened = replace(opened, text="".join(map(own_text, allowed)))
    return Visit.of(opened, allowed, source=source.name)


def visit_under(pipeline: Pipeline, passage_id: object, context: CallContext) -> Visit | None:
    """Return the record of what a tool of the user's has read by this id.

    None if there is no such passage, or the call may not read it.
    """
    with suppress(InputError, FilterError):
        rule = pipeline.filter_for(context)
        opened = pipeline.source.get(as_id(passage_id))
        if opened and matches(rule, opened.metadata):
            return whole_visit(pipeline.source, opened, rule)
    return None


async def _returned_before(
    pipeline: Pipeline, context: CallContext, wanted: str, rule: Filter | None, blocking: bool
) -> Passage | None:
    """Return a passage that an earlier search gave, or None, for a source without lookup.

    If the run lacks its text, the queries that found it are sent to the source again.
    """
    for search in reversed(context.run.searches):
        for hit in search.openable:
            if hit.id == wanted and hit.text and search.source in ("", pipeline.source.name):
                return _whole_page(hit)
    # Returned before a restart or for an earlier question: ask the store the same again.
    for query in context.queries_behind(wanted):
        history = History(context.run.question)
        result, _ = await pipeline.rank(
            query, history, rule, Selector(_REFIND_DEPTH), blocking=blocking
        )
        for hit in [*result.hits, *result.copies]:
            if hit.id == wanted:
                return _whole_page(hit)
    return None


def _whole_page(hit: Passage) -> Passage:
    """Return the hit with the full text of its page, if the source gave that."""
    return replace(hit, text=hit.full_text or hit.text)


def check_citations(
    pipeline: Pipeline, context: CallContext, answer: str, given: Iterable[Given]
) -> list[Citation]:
    """Return the answer's citations, checked against what was given and what the source holds."""
    return check(answer, given, lookup_within(pipeline, context))


def lookup_within(pipeline: Pipeline, context: CallContext) -> Lookup:
    """Return the function by which cited passages are read as they are now.

    It gives None for a passage that is gone or that the filter now hides, and raises LookupError
    for one that this source cannot look up.
    """
    source = pipeline.source
    rule = pipeline.filter_for(context)

    def lookup(given: Given, passage_id: str) -> Passage | None:
        if not source.has_lookup or given.source not in ("", source.name):
            raise LookupError
        found = source.get(passage_id)
        with suppress(InputError):
            if found and matches(rule, found.metadata):
                return whole_visit(source, found, rule)
        return None

    return lookup
