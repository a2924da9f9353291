"""A run that the caller drives by hand."""

from __future__ import annotations

import json
import uuid
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar, Token
from dataclasses import replace
from typing import Self, Unpack

from iter_plugins.core.errors import InputError
from iter_plugins.core.filters import Filter, FilterSpec, all_of, fields_named, spec_of
from iter_plugins.core.passages import Passage, as_id, well_formed
from iter_plugins.history.citations import Citation, with_footnotes
from iter_plugins.history.context import CallContext
from iter_plugins.history.conversation import conversation_of
from iter_plugins.history.given import given_in
from iter_plugins.history.records import Turn
from iter_plugins.history.run import Run
from iter_plugins.search.lookup import check_citations, open_passage, whole_visit
from iter_plugins.search.pipeline import Pipeline, SearchResult
from iter_plugins.system.blocking import off_loop, run_blocking
from iter_plugins.tools.toolset import ToolList, ToolOptions, Toolset

DUMP_VERSION = 2
"""The format version that `Session.dump` writes, and the newest that `read_dump` reads."""

_entered: ContextVar[tuple[Session, ...]] = ContextVar("iter_plugins_sessions", default=())
"""The sessions whose `with` blocks the current context has entered, outermost first."""


class Session:
    """The searches made for one question. Get one from `Searcher.session` or `Searcher.resume`.

    Threads and tasks may share it. Inside its `with` block, the retriever's own searches are part
    of it, and its filter also holds for sessions that start there.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        run: Run,
        outer: CallContext,
        default_k: Callable[[], int],
        *,
        lent_fields: Iterable[str] = (),
    ) -> None:
        """Take on the filters of `outer` and of the sessions whose blocks enclose the caller.

        `lent_fields` are filtered by the block alone, so a framework's call could lose them.
        """
        self._pipeline = pipeline
        self._run = run
        self._default_k = default_k
        self._lent_fields = lent_fields
        self._outer = self.within_blocks(pipeline, outer)
        self._tokens: list[Token[tuple[Session, ...]]] = []

    def __enter__(self) -> Self:
        """Become the innermost session, and take on the filters of the sessions around it."""
        self._outer = self.within_blocks(self._pipeline, self._outer)
        self._tokens.append(_entered.set((*_entered.get(), self)))
        self._pipeline.access.lent_fields.update(self._lent_fields)
        self._pipeline.access.open_blocks[self] = frozenset(fields_named(self.filter))
        return self

    def __exit__(self, *_: object) -> None:
        """Leave the block and clear the run's cache. The session can still be used."""
        _entered.reset(self._tokens.pop())
        if not self.is_entered:
            self._pipeline.access.open_blocks.pop(self, None)
        self._run.cache.clear()

    @property
    def id(self) -> str:
        """The id of the run in the log, for `add_verdict`."""
        return self._run.id

    @property
    def trajectory(self) -> Run:
        """A snapshot of the run so far."""
        return self._run.snapshot()

    def search(
        self, query: str, *, reasoning: str = "", k: int | None = None, filter: FilterSpec = None
    ) -> SearchResult:
        """Search with the session's history, and record the search as its next turn.

        By default, what the session was already given is withheld; see `repeats`.

        Args:
            query: The text to search for.
            reasoning: What your model thought before this search.
            k: The number of hits for this search. By default, the searcher's.
            filter: A metadata filter for this search, which applies together with the session's.
        """
        return run_blocking(self._search(query, reasoning, k, filter, blocking=True))

    async def asearch(
        self, query: str, *, reasoning: str = "", k: int | None = None, filter: FilterSpec = None
    ) -> SearchResult:
        """Search as `search` does, asynchronously. A cancelled call's hits do not count as given.

        Args:
            query: The text to search for.
            reasoning: What your model thought before this search.
            k: The number of hits for this search. By default, the searcher's.
            filter: A metadata filter for this search, which applies together with the session's.
        """
        return await self._search(query, reasoning, k, filter, blocking=False)

    def narrow(self, ids: Iterable[str]) -> None:
        """Say which hits of the latest search were passed on. The others may be returned again.

        Args:
            ids: The ids of the hits that your model was shown.

        Raises:
            InputError: If the session has made no search yet.
        """
        searched = [turn for turn in self._run.turns if turn.searches]
        if not searched:
            raise InputError("There is no search to narrow. Call search first.")
        self._run.narrow(searched[-1], 0, [as_id(passage_id) for passage_id in ids])

    def visit(self, id: str, *, reasoning: str = "") -> Passage:
        """Return a passage or a whole split document, and record that it was read.

        Parts that the filter hides are left out. An id that is unknown or wholly hidden raises
        `InputError`.

        Args:
            id: The id of a passage, or of a document that was split into passages.
            reasoning: What your model thought before opening it.
        """
        return run_blocking(self._visit(id, reasoning, blocking=True))

    async def avisit(self, id: str, *, reasoning: str = "") -> Passage:
        """Return a passage or a document as `visit` does, asynchronously.

        Args:
            id: The id of a passage, or of a document that was split into passages.
            reasoning: What your model thought before opening it.
        """
        return await self._visit(id, reasoning, blocking=False)

    def tools(self, **options: Unpack[ToolOptions]) -> list[Callable[..., str]]:
        """Return the session's tools as plain typed functions, for any agent SDK.

        Args:
            **options: The tools' names, limits and wording. See `ToolOptions`.
        """
        tools = Toolset(self._pipeline, **options)
        return ToolList(
            tools.function(tool, self.next_call, self._default_k, True) for tool in tools
        )

    def async_tools(self, **options: Unpack[ToolOptions]) -> list[Callable[..., Awaitable[str]]]:
        """Return the session's tools as coroutine functions, for any agent SDK.

        Args:
            **options: The tools' names, limits and wording. See `ToolOptions`.
        """
        tools = Toolset(self._pipeline, **options)
        return ToolList(
            tools.function(tool, self.next_call, self._default_k, False) for tool in tools
        )

    def finish(self, answer: str, *, reasoning: str = "") -> None:
        """Record the run's answer.

        Args:
            answer: The text of the answer, with its citations.
            reasoning: What your model thought before it answered.
        """
        self.next_call(reasoning).add_answer(answer)
        self._run.cache.clear()

    def citations(self, answer: str) -> list[Citation]:
        """Return the answer's citations in order, each checked against what the run was given.

        Args:
            answer: The text of the answer, with its citations.
        """
        given = given_in(self._run.searches, self._run.visits)
        return check_citations(self._pipeline, self.next_call(), answer, given)

    def with_footnotes(self, answer: str) -> str:
        """Return the answer as Markdown, with numbered citations and a list of their sources.

        Args:
            answer: The text of the answer, with its citations.
        """
        return with_footnotes(answer, self.citations(answer))

    def dump(self) -> str:
        """Return the run and its filter as JSON text, for `Searcher.resume` in any process.

        The text is not signed. Keep it where the user whom the filter restricts cannot change it.
        """
        run = self._run
        rule = all_of(self._pipeline.access.filter, self._outer.run_filter)
        state: dict[str, object] = {
            "version": DUMP_VERSION,
            "run": run.id,
            "question": run.question,
        }
        if run.conversation:
            state["conversation"] = list(run.conversation)
        state["filter"] = spec_of(rule)
        state["events"] = list(run.events())
        return json.dumps(state)

    def next_call(self, reasoning: str = "") -> CallContext:
        """For adapters: return the context of a call that becomes the session's next turn."""
        turn = Turn(uuid.uuid4().hex[:12], reasoning=well_formed(reasoning or ""))
        return replace(self._outer, run=self._run, turn=turn)

    @classmethod
    def enclosing(cls, pipeline: Pipeline) -> Session | None:
        """For adapters: return the pipeline's innermost session whose block the caller is in."""
        innermost_first = reversed(_blocks_of(pipeline))
        return next((session for session in innermost_first if session.is_entered), None)

    @classmethod
    def within_blocks(cls, pipeline: Pipeline, context: CallContext) -> CallContext:
        """For adapters: return the context with the filters of all enclosing sessions.

        A session whose block has ended adds no filter, but has its fields marked as doubtful.
        """
        for session in _blocks_of(pipeline):
            if session.is_entered:
                context = context.within(session.filter)
            else:  # a task that outlives the block may be serving anyone by now
                doubtful = context.doubtful_fields | fields_named(session.filter)
                context = replace(context, doubtful_fields=doubtful)
        return context

    @classmethod
    def for_framework(cls, pipeline: Pipeline, context: CallContext) -> CallContext:
        """For adapters: return the context as `within_blocks` does, for a framework's call.

        A framework may have carried the call out of its block. So if no session encloses it, the
        fields that blocks filter on are marked as doubtful.
        """
        if cls.enclosing(pipeline) is None:
            doubtful = context.doubtful_fields | pipeline.access.fields_in_doubt()
            context = replace(context, doubtful_fields=doubtful)
        return cls.within_blocks(pipeline, context)

    def belongs_to(self, pipeline: Pipeline) -> bool:
        """For adapters: return whether the session is of this pipeline or of a copy of it."""
        return self._pipeline.family is pipeline.family

    @property
    def is_entered(self) -> bool:
        """Whether the session's `with` block is open."""
        return bool(self._tokens)

    @property
    def filter(self) -> Filter | None:
        """The filter that the session was given, together with those of the blocks around it."""
        return self._outer.filter

    async def _search(
        self, query: str, reasoning: str, k: int | None, rule: FilterSpec, *, blocking: bool
    ) -> SearchResult:
        """Search as the session's next turn, within its filter and `rule`."""
        context = self.next_call(reasoning).within(rule)
        if k is None:
            k = self._default_k()
        return await self._pipeline.search(context, query, k, blocking=blocking)

    async def _visit(self, passage_id: str, reasoning: str, *, blocking: bool) -> Passage:
        """Record a visit as the next turn, and return the text of it that the filter allows."""
        context = self.next_call(reasoning)
        source = self._pipeline.source
        passage = await open_passage(self._pipeline, context, passage_id, blocking=blocking)
        rule = self._pipeline.filter_for(context)
        visit = await off_loop(blocking, whole_visit, source, passage, rule)
        context.add_visits([visit])
        return replace(passage, text=visit.text)


def _blocks_of(pipeline: Pipeline) -> list[Session]:
    """Return the pipeline's sessions that this context has entered. Some may have ended since."""
    return [session for session in _entered.get() if session.belongs_to(pipeline)]


def read_dump(state: str | bytes) -> tuple[Run, FilterSpec]:
    """Return the run and the filter in the text that `Session.dump` returned.

    Raises `InputError` if the text is no dump, or has a newer format than this release reads.
    """
    try:
        stored = json.loads(state)
        version = stored["version"]
        if version <= DUMP_VERSION:
            run = Run(stored["run"], stored["question"])
            run.conversation = conversation_of(stored.get("conversation"))
            for event in stored["events"]:
                run.apply(event)
            return run, {**stored["filter"]}
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"This is not the text of a session ({error!r}). Give resume what session.dump() "
            "returned, unchanged."
        ) from None
    raise InputError(
        f"The session has format version {version}, and this release reads up to {DUMP_VERSION}. "
        "Upgrade iter-plugins."
    )
