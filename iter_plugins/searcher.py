"""The plain Python entry point, on which both retrievers are built."""

from __future__ import annotations

import copy
import os
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack

from iter_plugins.core.errors import InputError, check_count, needs_extra
from iter_plugins.core.filters import Filter, FilterSpec, all_of, fields_named
from iter_plugins.core.limits import MAX_K, MAX_QUESTION_CHARS, USUAL_K
from iter_plugins.core.passages import Passage, well_formed
from iter_plugins.encoders.loading import Model
from iter_plugins.encoders.profiles import QueryFormat, Repeats, built_in_profile
from iter_plugins.history.context import CallContext
from iter_plugins.history.conversation import conversation_of
from iter_plugins.history.jobs import open_block
from iter_plugins.history.log import LogWriter
from iter_plugins.history.reader import Tracker, VisitTools
from iter_plugins.history.run import Run, collect
from iter_plugins.index.index import Index
from iter_plugins.index.opening import open_or_create
from iter_plugins.ranking.weights import RankerChoice, weights_for
from iter_plugins.search.access import Access, FilterFunction
from iter_plugins.search.lookup import visit_under
from iter_plugins.search.pipeline import Pipeline, SearchResult
from iter_plugins.search.plan import prepare
from iter_plugins.session import Session, read_dump
from iter_plugins.sources.base import Source
from iter_plugins.sources.functions import FunctionStore
from iter_plugins.sources.index import IndexSource
from iter_plugins.sources.provider import Provider, UsersSource
from iter_plugins.sources.wrapped import StoreSource
from iter_plugins.system.blocking import run_blocking
from iter_plugins.text.words import Language, analyzer_for
from iter_plugins.tools.snippets import snippet

if TYPE_CHECKING:
    from sentence_transformers import CrossEncoder

_Retriever = TypeVar("_Retriever")


class SearchOptions(TypedDict, total=False):
    """The options that `Searcher.wrap` and both retrievers pass on to `Searcher`.

    A ranking option that is left out, or None, comes from the model's profile.
    """

    repeats: Repeats | None
    """"hide" withholds what the run was given, "hide-read" what it opened, "show" nothing."""
    context_weight: float | None
    """How much the main question counts beside the sub-query. 0 is off."""
    lexical_weight: float | None
    """How much BM25 counts beside the dense score. 0 is off."""
    query_format: QueryFormat | None
    """How history is written for the encoder; see docs/models.md."""
    instruction: str | None
    """Replaces the instruction of a model that takes one."""
    use_reasoning: bool | None
    """False leaves the agent's reasoning out."""
    ranker: str | os.PathLike[str]
    """"auto" ranks by the run's signals, "blend" without them. Or a file from `learn --ranker`."""
    language: Language | None
    """Whose stemmer and stop words BM25 uses. An index keeps the one that it was made with."""
    query_model: str | os.PathLike[str] | None
    """A query encoder trained against this index. By default, the one that `learn` adopted."""
    reranker: str | os.PathLike[str] | CrossEncoder | None
    """A cross-encoder, or its hub id or folder, to reorder the best unseen hits."""
    require_filter: str | Sequence[str] | None
    """Fields such as "tenant". A search or visit without a condition on each raises."""
    log: str | os.PathLike[str] | None
    """A file to which runs are appended."""


class Searcher:
    """Searches an index with the history of each run. One searcher serves many runs at once.

    Options left at None come from the model's profile.

    Args:
        index: An `Index`, a `Source` of your own, or a search function as for `wrap`.
        k: Hits per search.
        repeats: "hide" withholds passages that the run was given, "hide-read" only those that it
            opened, "show" none.
        context_weight: How much the main question counts beside the sub-query. 0 is off.
        lexical_weight: How much BM25 counts beside the dense score. 0 is off.
        query_format: How history is written for the encoder; see docs/models.md.
        instruction: Replaces the instruction of a model that takes one.
        use_reasoning: False leaves the agent's reasoning out.
        ranker: "auto" ranks by the signals of docs/ranking.md, with the weights that `learn`
            adopted or else the shipped ones. "blend" uses none. Or a file from `learn --ranker`.
        language: Whose stemmer BM25 uses on a source of your own. An index has its own.
        query_model: A query encoder trained against this index. By default, the one that
            `iter-plugins learn` adopted; `index.model` is the index's own.
        reranker: A cross-encoder, or its hub id or folder, to reorder the best unseen hits.
        filter: A metadata filter for every search and visit.
        require_filter: Fields such as "tenant". A search or visit without a condition on each
            raises `FilterError`.
        log: A file to which runs are appended.
    """

    def __init__(
        self,
        index: Index | Source | Provider | Callable[..., Any],
        k: int = USUAL_K,
        *,
        repeats: Repeats | None = None,
        context_weight: float | None = None,
        lexical_weight: float | None = None,
        query_format: QueryFormat | None = None,
        instruction: str | None = None,
        use_reasoning: bool | None = None,
        ranker: RankerChoice = "auto",
        language: Language | None = None,
        query_model: str | os.PathLike[str] | None = None,
        reranker: str | os.PathLike[str] | CrossEncoder | None = None,
        filter: FilterSpec = None,
        require_filter: str | Sequence[str] | None = None,
        log: str | os.PathLike[str] | None = None,
    ) -> None:
        check_count("k", k, MAX_K)
        self.k = k
        """The number of hits per search."""
        self.index = index if isinstance(index, Index) else None
        """The index that is searched, or None over a function or a source of your own."""
        source = _source_of(index, query_model)
        profile = source.profile.changed(
            repeats=repeats,
            context_weight=context_weight,
            lexical_weight=lexical_weight,
            query_format=query_format,
            instruction=instruction,
            use_reasoning=use_reasoning,
        )
        if self.index is not None:
            self.index.check_language(language)
        analyzer = source.analyzer or analyzer_for(language or "english")
        folder = None if self.index is None else self.index.backend.folder
        weights = weights_for(ranker, folder)
        access = Access.of(filter, require_filter)
        self._bound: Filter | None = None
        """The filter from `with_filter`. A session of the copy holds the whole retriever to it."""
        self.pipeline = Pipeline(
            source, profile, access, analyzer, weights, snippet_for_log=snippet if log else None
        )
        """For adapters, and no part of the public API."""
        self._log = LogWriter(log) if log else None
        if reranker is not None:
            with needs_extra("torch"):
                from iter_plugins.encoders.reranker import Reranker

            self.pipeline = replace(self.pipeline, reranker=Reranker(reranker))

    @classmethod
    def wrap(
        cls,
        function: Callable[..., Any],
        *,
        search_kwargs: Mapping[str, Any] | None = None,
        max_fetch: int = MAX_K,
        k: int | None = None,
        metered: bool = True,
        filter: FilterSpec = None,
        **options: Unpack[SearchOptions],
    ) -> Self:
        """Return a searcher that adds history to a search function, such as a web search.

        Args:
            function: A sync or async function that takes the query first, and returns documents,
                strings, or dicts with a URL and content.
            search_kwargs: Arguments that are passed to the function on every search.
            max_fetch: The most results that the function is ever asked for.
            k: Hits per search. By default, the function's own `max_results`, `k` or the like.
            metered: False if results cost nothing, so that many more than k may be asked for.
            filter: A metadata filter for every search and visit.
            **options: See `SearchOptions`.
        """
        if not callable(function):
            raise InputError(f"wrap takes a search function, not {type(function).__name__}.")
        source = StoreSource(FunctionStore(function, search_kwargs or {}), max_fetch, metered)
        return cls(source, source.own_k if k is None else k, filter=filter, **options)

    def with_filter(self, filter: FilterSpec) -> Self:
        """Return a cheap copy that holds a further filter, in any thread, task or framework.

        Args:
            filter: A metadata filter, which applies together with this searcher's own.
        """
        bound = copy.copy(self)
        bound._bound = all_of(self._bound, filter)  # noqa: SLF001
        bound.pipeline = replace(self.pipeline, access=self.pipeline.access.with_filter(filter))
        return bound

    def session(
        self, question: str, *, filter: FilterSpec = None, conversation: Sequence[Any] | None = None
    ) -> Session:
        """Start the run for one main question, and return its session for a `with` block.

        Args:
            question: The main question, which the session's searches serve.
            filter: A metadata filter for every search and visit of the session.
            conversation: The chat's earlier messages, as `{"role": "user", "content": "..."}`.
        """
        outer = CallContext().within(filter)
        return self.start_session(question, outer, lambda: self.k, conversation, lends_filter=False)

    def resume(self, state: str) -> Session:
        """Return a session that goes on from a dump. Its filter applies with the searcher's.

        Args:
            state: The text that `Session.dump` returned.

        Raises:
            InputError: If the text is no dump, or has a newer format than this release reads.
        """
        run, rule = read_dump(state)
        outer = CallContext().within(rule)
        return Session(self.pipeline, self._attached(run), outer, lambda: self.k)

    def search(
        self, query: str, *, k: int | None = None, filter: FilterSpec = None
    ) -> SearchResult:
        """Make one search without history. It is not logged.

        Inside a session's `with` block, that session's filter applies too.

        Args:
            query: The text to search for.
            k: The number of hits for this search. By default, the searcher's.
            filter: A metadata filter for this search, which applies together with the searcher's.
        """
        return run_blocking(self._search(query, k, filter, blocking=True))

    async def asearch(
        self, query: str, *, k: int | None = None, filter: FilterSpec = None
    ) -> SearchResult:
        """Search as `search` does, asynchronously.

        Args:
            query: The text to search for.
            k: The number of hits for this search. By default, the searcher's.
            filter: A metadata filter for this search, which applies together with the searcher's.
        """
        return await self._search(query, k, filter, blocking=False)

    # What follows is for adapters, and no part of the public API.

    def start_run(self, run_id: str, question: str, earlier: Sequence[Any] | None = None) -> Run:
        """For adapters: return a new run, connected to the log and to any `runs_started` block.

        `earlier` holds the chat's earlier messages. An overlong question is cut.
        """
        if not isinstance(question, str):
            raise InputError(f"The main question must be text, not {type(question).__name__}.")
        text = _main_question(question)
        return self._attached(Run(run_id, text, conversation=conversation_of(earlier, text)))

    def start_session(
        self,
        question: str,
        outer: CallContext,
        default_k: Callable[[], int],
        earlier: Sequence[Any] | None = None,
        *,
        lends_filter: bool = True,
    ) -> Session:
        """For adapters: start a run within the filters of `outer`, and return its session.

        Inside a `research` block, the run joins that block's job. `lends_filter` is set where a
        framework calls the retriever inside the session's block.
        """
        run = self.start_run(uuid.uuid4().hex[:16], question, earlier)
        _prepare(self.pipeline, question, run.conversation)
        # A with_filter copy holds its own filter, which no call through it can lose.
        lent_fields = fields_named(outer.filter) if lends_filter else ()
        outer = outer.within(self._bound)
        if (research := open_block()) is not None:
            rule = all_of(self.pipeline.access.filter, outer.run_filter)
            research.join(run.id, self.pipeline.source.name, rule, lambda: run)
        return Session(self.pipeline, run, outer, default_k, lent_fields=lent_fields)

    def narrowed(self, rule: FilterSpec | FilterFunction, *, is_own: bool = False) -> Self:
        """For adapters: return a copy with a further filter, or filter function of a config.

        `is_own` marks the retriever's own filter, which its sessions need not pass on.
        """
        if not (callable(rule) or is_own):
            return self.with_filter(rule)
        access = self.pipeline.access
        access = access.with_function(rule) if callable(rule) else access.with_filter(rule)
        bound = copy.copy(self)
        bound.pipeline = replace(self.pipeline, access=access)
        return bound

    def tracker(
        self,
        visit_tools: VisitTools = (),
        choose_question: Callable[[Sequence[Any]], str] | None = None,
    ) -> Tracker:
        """For adapters: return a tracker, which follows agents' runs for this searcher."""
        id_arguments: dict[str, str | None]
        if isinstance(visit_tools, str):
            id_arguments = {visit_tools: None}
        elif isinstance(visit_tools, Mapping):
            id_arguments = dict(visit_tools)
        else:
            id_arguments = dict.fromkeys(visit_tools)
        return Tracker(
            self.pipeline.source.name,
            self.start_run,
            partial(visit_under, self.pipeline),
            self.pipeline.access.from_config,
            log=self._log and self._log.path,
            prepare=partial(_prepare, self.pipeline),
            warn_of_lost_reasoning=self.pipeline.warn_of_lost_reasoning,
            choose_question=choose_question,
            users_visit_tools=id_arguments,
        )

    def _attached(self, run: Run) -> Run:
        """Return the run, connected to the log and to an open `runs_started` block, if any."""
        if self._log:
            run.on_event = partial(self._log.write, run.id)
            run.log = self._log.path
            run.keeps_details = True
        collect(run)
        return run

    async def _search(
        self, query: str, k: int | None, rule: FilterSpec, *, blocking: bool
    ) -> SearchResult:
        """Search without history, within `rule` and the filters of all enclosing sessions."""
        context = Session.within_blocks(self.pipeline, CallContext().within(rule))
        if k is None:
            k = self.k
        return await self.pipeline.search(context, query, k, blocking=blocking)


def retriever_of_passages(
    passages: Iterable[Passage],
    make_retriever: Callable[[Index], _Retriever],
    *,
    path: str | os.PathLike[str] | None,
    model: Model,
    language: Language | None,
    split: bool | None,
) -> _Retriever:
    """Open or create the index at `path`, add the passages to it, and return its retriever.

    The retriever is made first, so that a wrong option fails before any passage is encoded.
    """
    with open_or_create(path, model, language=language) as index:
        retriever = make_retriever(index)
        index.add(list(passages), split=split)
    return retriever


def _main_question(text: str) -> str:
    """Return the text stripped, cut to the longest question, and as well-formed Unicode."""
    return well_formed(text.strip()[:MAX_QUESTION_CHARS])


def _prepare(pipeline: Pipeline, question: str, earlier: Sequence[Any]) -> None:
    """Start encoding the main question, so that the first search need not wait for it."""
    text = _main_question(question)
    prepare(text, conversation_of(earlier, text), pipeline.profile, pipeline.source)


def _source_of(index: object, query_model: str | os.PathLike[str] | None) -> Provider:
    """Return the provider that searches an index, a `Source` or a search function.

    For all but an index, `query_model` must name a built-in profile, which is set on the provider.
    """
    if isinstance(index, Index):
        return IndexSource(index, query_model)
    if callable(index):
        index = StoreSource(FunctionStore(index, {}))
    if isinstance(index, Source):
        index = UsersSource(index)
    if not isinstance(index, Provider):
        raise InputError(
            f"Expected an Index or a Source, not {type(index).__name__}. Open an index with "
            "Index.open(path), or give your own store to IterRetriever.wrap."
        )
    if query_model is not None:
        profile = built_in_profile(str(query_model))
        if profile is None:
            raise InputError(
                "A wrapped store embeds its own queries, so query_model can only name the "
                "published model that it uses, such as ITER's. For another, give query_format=."
            )
        index.profile = profile
    return index
