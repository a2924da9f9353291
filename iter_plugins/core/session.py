"""A run that the caller drives by hand."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, Token
from typing import Self

from iter_plugins.core.errors import InputError
from iter_plugins.core.filters import FilterSpec, all_of
from iter_plugins.core.passages import Passage, as_id
from iter_plugins.core.ranking import Ranker, SearchResult
from iter_plugins.core.run import Place, Run
from iter_plugins.core.seen import Seen
from iter_plugins.history.trajectory import Trajectory, Turn, line_of_turns

_open: ContextVar[tuple[Session, ...]] = ContextVar("iter_plugins_sessions", default=())


class Session:
    """The searches made for one question. Get one from `Searcher.session`."""

    def __init__(
        self, ranker: Ranker, question: str, rule: FilterSpec = None, simulated: bool = False
    ) -> None:
        if not isinstance(question, str):
            raise InputError(f"The main question must be text, not {type(question).__name__}.")
        self._run = Run(ranker, uuid.uuid4().hex[:16], question, simulated)
        self._filter = all_of(rule)
        self._answer: str | None = None
        self._tokens: list[Token[tuple[Session, ...]]] = []

    def __enter__(self) -> Self:
        self._tokens.append(_open.set((*_open.get(), self)))
        return self

    def __exit__(self, *_: object) -> None:
        _open.reset(self._tokens.pop())
        self._run.run_cache.clear()

    @property
    def trajectory(self) -> Trajectory:
        run = self._run
        turns = line_of_turns(run.turns, run.last)
        return Trajectory(run.id, run.question, turns, self._answer, run.simulated)

    def search(
        self, query: str, *, reasoning: str = "", k: int | None = None, filter: FilterSpec = None
    ) -> SearchResult:
        """Search for what this session has not been given yet."""
        with self._next_turn(reasoning) as place:
            [result] = place.within(filter).search([query], k).values()
        return result

    def narrow(self, ids: Iterable[str]) -> None:
        """Say which hits of the latest search were passed on. The others may be returned again."""
        searched = [turn for turn in self.trajectory.turns if turn.searches]
        if not searched:
            raise InputError("There is no search to narrow. Call search first.")
        self._run.narrow(searched[-1], 0, [as_id(passage_id) for passage_id in ids])

    def visit(self, id: str, *, reasoning: str = "") -> Passage:
        """Open a passage, and record that it was read."""
        with self._next_turn(reasoning) as place:
            passage = place.find(id)
            place.visit(passage)
        return passage

    def finish(self, answer: str, *, reasoning: str = "") -> None:
        """Record the answer."""
        with self._next_turn(reasoning) as place:
            self._run.finish(place.turn, answer)
        self._answer = answer
        self._run.run_cache.clear()

    @contextmanager
    def _next_turn(self, reasoning: str = "") -> Iterator[Place]:
        run = self._run
        with run.lock:
            past = self.trajectory
            seen = Seen(
                given={hit.id for search in past.searches for hit in search.hits},
                read={visit.id for visit in past.visits},
            )
            turn = Turn(str(len(run.turns) + 1), run.last, reasoning or "")
            yield Place(run, turn, seen=seen, filter=self._filter)


@contextmanager
def session_place(ranker: Ranker) -> Iterator[Place | None]:
    """The next turn of the `with` block that the caller is in, if there is one."""
    for session in reversed(_open.get()):
        # A task that outlives the block keeps its context, but is no part of the session.
        if session._run.ranker is ranker and session._tokens:
            with session._next_turn() as place:
                yield place
            return
    yield None
