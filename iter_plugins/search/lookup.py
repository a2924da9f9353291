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


async def open_passage(
    pipeline: Pipeline, context: CallContext, passage_id: object, *, blocking: bool
) -> Passage:
    """The passage, if this call may read it. Nothing is recorded."""
    wanted, rule = as_id(passage_id), pipeline.filter_for(context)
    if pipeline.source.has_lookup:
        passage = await off_loop(blocking, pipeline.source.get, wanted)
    else:
        passage = await _returned_before(pipeline, context, wanted, rule, blocking)
    # A filtered passage gets the same answer as a missing one, so ids cannot be probed.
    if passage is None or not matches(rule, passage.metadata):
        raise no_such_document(wanted)
    return passage


def no_such_document(wanted: str) -> InputError:
    return InputError(f"There is no document with id {wanted!r}. Use an id from a search.")


def whole_visit(source: Provider, opened: Passage, rule: Filter | None) -> Visit:
    """The reading of a passage, or of all the pieces of a document."""
    pieces = source.pieces(opened.id) if source.has_lookup else ()
    allowed = [piece for piece in pieces if matches(rule, piece.metadata)]
    if pieces and not allowed:
        raise no_such_document(opened.id)
    if len(allowed) < len(pieces):
        opened = replace(opened, text="".join(map(own_text, allowed)))
    return Visit.of(opened, allowed, source=source.name)


def visit_under(pipeline: Pipeline, passage_id: object, context: CallContext) -> Visit | None:
    """What a tool of the user's has read by this name."""
    with suppress(InputError, FilterError):
        rule = pipeline.filter_for(context)
        opened = pipeline.source.get(as_id(passage_id))
        if opened and matches(rule, opened.metadata):
            return whole_visit(pipeline.source, opened, rule)
    return None


async def _returned_before(
    pipeline: Pipeline, context: CallContext, wanted: str, rule: Filter | None, blocking: bool
) -> Passage | None:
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
    return replace(hit, text=hit.full_text or hit.text)


def check_citations(
    pipeline: Pipeline, context: CallContext, answer: str, given: Iterable[Given]
) -> list[Citation]:
    return check(answer, given, lookup_within(pipeline, context))


def lookup_within(pipeline: Pipeline, context: CallContext) -> Lookup:
    """For checking citations. What the filter now hides looks as if it were gone."""
    source, rule = pipeline.source, pipeline.filter_for(context)

    def current(name: str) -> Passage | None:
        found = source.get(name)
        try:
            return (
                whole_visit(source, found, rule)
                if found and matches(rule, found.metadata)
                else None
            )
        except InputError:
            return None

    def lookup(one: Given, name: str) -> Passage | None:
        if not source.has_lookup or one.source not in ("", source.name):
            raise LookupError
        return current(name)

    return lookup
