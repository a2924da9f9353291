"""Following an agent: its transcript decides what the history is and what counts as seen."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from iter_plugins.core.errors import InputError
from iter_plugins.core.passages import Hit, Passage, digest
from iter_plugins.core.ranking import Ranker
from iter_plugins.core.run import Place, Run
from iter_plugins.core.seen import Seen, shown_in
from iter_plugins.core.tools import ERROR_PREFIX, Tools, ids_in, queries_answered_in, queries_in
from iter_plugins.history.trajectory import Search, Turn
from iter_plugins.history.transcript import Call, Transcript

VisitTools = str | Sequence[str] | Mapping[str, str]
_LOST = "?"
"""Stands for a previous turn that is neither in the transcript nor in memory."""


@dataclass(eq=False)
class Follower:
    """One retriever, with the tools through which agents reach it: name to argument name."""

    ranker: Ranker
    users_visit_tools: dict[str, str | None] = field(default_factory=dict)
    search_tools: dict[str, str | None] = field(default_factory=dict)
    our_visit_tools: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, ranker: Ranker, visit_tools: VisitTools) -> Follower:
        if isinstance(visit_tools, str):
            visit_tools = [visit_tools]
        named = visit_tools if isinstance(visit_tools, Mapping) else dict.fromkeys(visit_tools)
        return cls(ranker, dict(named))

    def offers(self, tools: Tools) -> None:
        self.search_tools[tools.search_name] = "query"
        self.our_visit_tools.add(tools.document_name)

    def lone_place(self) -> Place:
        return Place(Run(self.ranker))


class AgentRun:
    """What one retriever knows of one agent's work on one question."""

    def __init__(self, follower: Follower, key: str, question: str) -> None:
        self.key = key
        self.answered = False
        self._follower = follower
        self._run = Run(follower.ranker, digest(key, follower.ranker.source.name), question)
        self._shown: dict[tuple[str, int], tuple[str, set[str]]] = {}
        self._unrecorded: set[tuple[str, int]] = set()

    def place(self, transcript: Transcript, position: int, query: str | None = None) -> Place:
        """The place of one call of the transcript's last step. `query` marks it as a search."""
        if query is not None:
            call = transcript.steps[-1].calls[position]
            self._follower.search_tools.setdefault(call.name, call.argument_holding(query))
        with self._run.lock:
            turn = self._follow(transcript)
            seen = self._seen(transcript)
        return Place(
            self._run,
            turn,
            position,
            seen,
            queries_behind=lambda wanted: _queries_behind(transcript, wanted),
        )

    def place_without_transcript(
        self, turn_id: str, position: int = 0, reasoning: str = "", visible: str = ""
    ) -> Place:
        """For callers that make no tool calls. Earlier hits count if `visible` has their text."""
        run = self._run
        with run.lock:
            turn = run.turns.setdefault(turn_id, Turn(turn_id, run.last, reasoning))
            earlier = run.before(turn)
        hits = {hit.id: hit for t in earlier for search in t.searches for hit in search.hits}
        given = shown_in(visible, list(hits.values())) if visible else set()
        read = {visit.id for past in earlier for visit in past.visits}
        return Place(run, turn, position, Seen(given, read))

    def call_ended(self, place: Place, call: Call, output: str) -> None:
        """Learn from a finished call of the user's own tool: what it opened, and what it showed."""
        if call.name in self._follower.users_visit_tools:
            for passage in self._opened_by(place, call):
                place.visit(passage)
        shown = self._shown_by(place.turn, place.call, output)
        returned = [hit.id for hit in _hits_of(place.turn, place.call)]
        # If none is there, the tool has reworded or stored them, and which ones it used is unknown.
        if shown and len(shown) < len(set(returned)):
            self._run.narrow(place.turn, place.call, [i for i in returned if i in shown])

    def finish(self, answer: str, transcript: Transcript | None = None) -> None:
        """Record the answer, which is the transcript's last step if there is one."""
        run = self._run
        with run.lock:
            turn = self._follow(transcript) if transcript else Turn("answer", run.last)
            if run.logged:
                run.finish(turn, answer)
                self.answered = True

    def _follow(self, transcript: Transcript) -> Turn:
        run = self._run
        after = None if transcript.shows_question else run.last or _LOST
        for step in transcript.steps:
            turn = run.turns.setdefault(step.id, Turn(step.id, after, step.reasoning))
            if not step.watched:
                for position, call in enumerate(step.calls):
                    self._recover(turn, position, call)
            after = step.id
        return turn

    def _recover(self, turn: Turn, position: int, call: Call) -> None:
        """Rebuild the record of a call that an earlier process or invocation made and logged."""
        follower, run = self._follower, self._run
        if call.output is None or call.output.startswith(ERROR_PREFIX):
            return
        if call.name in follower.search_tools:
            if any(search.call == position for search in turn.searches):
                return
            hits = [Hit(id=shown, text="") for shown in ids_in(call.output)]
            if not hits:
                self._unrecorded.add((turn.id, position))
            for query in self._queries_of(call):
                turn.add_search(Search(query, hits, call=position))
        elif call.name in follower.our_visit_tools:
            for opened in ids_in(call.output)[:1]:
                turn.add_visit(Passage(id=opened, text=call.output.partition("\n")[2]))
        elif call.name in follower.users_visit_tools:
            for passage in self._opened_by(Place(run, turn), call):
                turn.add_visit(passage)
        else:
            return
        run.logged.update(past.id for past in [*run.before(turn), turn])

    def _seen(self, transcript: Transcript) -> Seen:
        seen = Seen()
        for step in transcript.steps[:-1]:
            turn = self._run.turns[step.id]
            for position, call in enumerate(step.calls):
                if call.output is None:
                    continue
                seen.given |= self._shown_by(turn, position, call.output)
                if (turn.id, position) in self._unrecorded:
                    seen.unrecorded.append(call.output)
                if call.name in self._follower.our_visit_tools:
                    seen.read.update(ids_in(call.output)[:1])
                elif call.name in self._follower.users_visit_tools:
                    seen.read |= shown_in(call.output, turn.visits)
        return seen

    def _shown_by(self, turn: Turn, position: int, output: str) -> set[str]:
        hits = _hits_of(turn, position)
        if not hits:
            return set()
        known = self._shown.get((turn.id, position))
        if known is None or known[0] != output:
            labelled = {hit.id for hit in hits if f"[docid: {hit.id}]" in output}
            known = self._shown[turn.id, position] = (output, labelled or shown_in(output, hits))
        return known[1]

    def _opened_by(self, place: Place, call: Call) -> list[Passage]:
        """The user's tool may name a passage by its id, or by its title, URL or other metadata."""
        wanted = call.argument(self._follower.users_visit_tools[call.name])
        hits = [h for t in self._run.before(place.turn) for s in t.searches for h in s.hits]
        opened: dict[str, Passage] = {}
        for name in wanted if isinstance(wanted, list) else [wanted]:
            with suppress(InputError):
                passage = place.find(name)
                opened[passage.id] = passage
                continue
            opened |= {h.id: h for h in hits if name in (h.title, *h.metadata.values())}
        return list(opened.values())

    def _queries_of(self, call: Call) -> list[str]:
        argument = call.argument(self._follower.search_tools[call.name])
        return [q.strip() for q in queries_in(argument) if isinstance(q, str) and q.strip()]


def _queries_behind(transcript: Transcript, wanted: str) -> list[str]:
    outputs = [call.output or "" for step in transcript.steps for call in step.calls]
    showing = [o for o in [*transcript.earlier_outputs, *outputs] if wanted in ids_in(o)]
    return [query for output in showing for query in queries_answered_in(output)]


def _hits_of(turn: Turn, position: int) -> list[Hit]:
    return [hit for search in turn.searches if search.call == position for hit in search.hits]
