"""Rebuilding a run from an agent's transcript, which decides what counts as seen."""

from __future__ import annotations

import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from iter_plugins.core.errors import FilterError
from iter_plugins.core.filters import Filter, spec_of
from iter_plugins.core.passages import Passage, digest, well_formed
from iter_plugins.history import guessing
from iter_plugins.history.context import CallContext, Seen
from iter_plugins.history.jobs import Research
from iter_plugins.history.records import Json, Search, Step, Turn, Visit
from iter_plugins.history.run import Run, run_lock
from iter_plugins.history.transcript import Call, Reply, Transcript, queries_in, thoughts_in

VisitTools = str | Sequence[str] | Mapping[str, str]
RECORD_VERSION = 2
"""The version of the tool records that are written, and the newest that is read."""
_LOST = "?"
"""Stands for a previous turn that is neither in the transcript nor in memory."""


@dataclass(eq=False)
class Tracker:
    """What it takes to follow agents for one retriever. Its filtered copies share it."""

    source_name: str
    start_run: Callable[[str, str, Sequence[Any]], Run]
    """Makes a run from its id, its question and the messages before that."""
    lookup: Callable[[str, CallContext], Visit | None]
    """Returns all that is under an id, within a call's filters."""
    filter_from: Callable[[Mapping[str, Any]], Filter | None] = lambda config: None
    """Returns what the retriever's filter function makes of a config."""
    log: object = None
    """The path of its log. An agent's retrievers share a run if they share this."""
    prepare: Callable[[str, Sequence[Any]], None] = lambda question, earlier: None
    """Is called when a model that can search gets a question, with the messages before that."""
    warn_of_lost_reasoning: Callable[[], None] = lambda: None
    auto_attach: bool = True
    choose_question: Callable[[Sequence[Any]], str] | None = None
    users_visit_tools: dict[str, str | None] = field(default_factory=dict)
    """Each tool's name, with that of the argument that matters where it is known."""
    search_tools: dict[str, str | None] = field(default_factory=dict)
    """Each search tool's name, with that of its query's argument where it is known."""
    our_visit_tools: set[str] = field(default_factory=set)

    def add_tool(self, name: str, query_argument: str | None) -> None:
        """Register one of our tools: for search if it takes a query, or else to open passages."""
        if query_argument:
            self.search_tools[name] = query_argument
        else:
            self.our_visit_tools.add(name)

    def configured(self, context: CallContext, config: Mapping[str, Any]) -> CallContext:
        """Return the context with the filter that the config gives, unless it has one already.

        If the filter function raises FilterError, the context is returned unchanged.
        """
        with suppress(FilterError):
            return replace(context, from_config=context.from_config or self.filter_from(config))
        return context

    def reader_in_block(self, research: Research, rule: Filter | None) -> TranscriptReader:
        """Return the reader for a `research` block's searches outside any framework's run.

        There is one for each filter, made and joined to the job on first use.
        """
        key = digest(research.id, spec_of(rule))
        if (self, key) not in research.readers:
            research.readers[self, key] = TranscriptReader(
                self, key, research.job.question, research, rule
            )
        reader: TranscriptReader = research.readers[self, key]
        return reader

    def is_ours(self, call: Call) -> bool:
        """Return whether the call is of a tool that searches this retriever, or is one of ours."""
        return call.name in self.search_tools or call.name in self.our_visit_tools

    def record_of(self, call: Call) -> Mapping[str, Any] | None:
        """Return the call's record if the tool is ours and the version is readable, or None."""
        record = call.record or {}
        is_readable = record.get("version") in range(1, RECORD_VERSION + 1)
        return record if self.is_ours(call) and is_readable else None


def tool_record(text: str, searches: Sequence[Search] = (), visits: Sequence[Visit] = ()) -> Json:
    """Return the record that our tools put beside their text, from which history is read."""
    return {
        "version": RECORD_VERSION,
        "checksum": _checksum(text),
        "searches": [
            replace(search, encoded_query="").record(with_text=search.is_whole)
            for search in searches
        ],
        "visits": [visit.record() for visit in visits],
    }


class TranscriptReader:
    """Keeps one retriever's run in step with one agent's transcript.

    `key` names the agent's work on the question. Readers of one key share their run, so the
    history outlives a retriever that is built anew for each search.
    """

    def __init__(
        self,
        tracker: Tracker,
        key: str,
        question: str,
        research: Research | None = None,
        rule: Filter | None = None,
        earlier: Sequence[Any] = (),
        run_id: str | None = None,
    ) -> None:
        """Join the run of `key` in the job, or start it.

        `rule` is the retriever's filter in this run, `earlier` has the messages before the
        question, and `run_id` is set after a resume.
        """
        self.key = key
        self.source_name = tracker.source_name
        self.research = research or Research()
        self.tracker = tracker
        run_id = run_id or digest(key, self.source_name)
        if any(run.id == run_id for run in list(self.research.runs.values())):
            run_id = digest(run_id, str(tracker.log))
        self.run = self.research.join(
            (key, tracker.log),
            self.source_name,
            rule,
            lambda: tracker.start_run(run_id, question, earlier),
        )
        self._recovered: set[str] = set()
        self._unrecorded: set[tuple[str, int]] = set()
        self._seen_by_call: dict[tuple[str, int], tuple[str, Seen]] = {}

    def context(
        self, transcript: Transcript, position: int, query: str | None = None
    ) -> CallContext:
        """Bring the run in step, and return the context of the last reply's call at `position`.

        Giving a `query` registers the user's tool as one that searches.
        """
        if query is not None:
            call = transcript.replies[-1].calls[position]
            self.tracker.search_tools.setdefault(call.name, call.argument_holding(query))
        with run_lock:
            turn = self._follow(transcript)
        return CallContext(
            self.run,
            turn,
            position,
            self._seen(transcript),
            queries_behind=lambda wanted: list(self._queries_behind(transcript, wanted)),
        )

    def context_without_transcript(
        self, turn_id: str, position: int = 0, reasoning: str = "", visible: str = ""
    ) -> CallContext:
        """Register a turn for a caller that makes no tool calls, and return its context.

        Earlier hits count as seen only if the text `visible` shows them. Earlier visits always do.
        """
        run = self.run
        with run_lock:
            turn = run.know(Turn(turn_id, run.last_turn_id, reasoning))
            earlier = run.before(turn)
        searches = [search for past in earlier for search in past.searches]
        hits = {hit.key: hit for search in searches for hit in search.hits}
        shown = guessing.passages_shown(visible, list(hits.values())) if visible else []
        seen = Seen({hit.key for hit in shown}, Seen.everything_in(earlier).read)
        return CallContext(run, turn, position, seen)

    def context_of_step(self, step: Step, visible: str = "") -> CallContext:
        """Return the context for a node or step that searches by itself, as a new turn."""
        return CallContext(self.run, Turn(uuid.uuid4().hex[:12], step=step), visible=visible)

    def call_ended(self, context: CallContext, call: Call) -> None:
        """Record what a finished call of the user's own tool opened, and drop hits it left out.

        If its output shows none of the hits, all are kept and count as summarised.
        """
        turn = context.turn
        position = context.position
        if call.name in self.tracker.users_visit_tools:
            context.add_visits(self._opened_by(call, context))
        returned = turn.hits_of(position)
        given = self._seen_in(turn, position, call).given
        # If none is there, the tool has reworded or stored them, and which ones it used is unknown.
        if 0 < len(given) < len({hit.key for hit in returned}):
            self.run.narrow(turn, position, [hit.id for hit in returned if hit.key in given])
        for search in turn.searches:
            if search.call == position and not given:
                search.summary_checksum = _checksum(call.output or "")
                self._seen_by_call.pop((turn.id, position), None)

    def record_for(self, context: CallContext, call: Call) -> Json:
        """Return a finished call's record, so that the messages alone say what was given.

        It is the tool's own record, or else one made from the turn, with the run's id, source and
        filter.
        """
        turn = context.turn
        place = (context.position, self.source_name)
        searches = [search for search in turn.searches if (search.call, search.source) == place]
        visits = turn.visits if call.name in self.tracker.users_visit_tools else []
        record = self.tracker.record_of(call) or tool_record("", searches, visits)
        return {
            "filter": spec_of(context.run_filter),
            **record,
            "id": self.run.id,
            "source": self.source_name,
        }

    def finish(self, answer: str, transcript: Transcript | None = None) -> None:
        """Record the answer, which is the transcript's last reply if there is one.

        Nothing is recorded if nothing has happened in the run, or it has this answer already.
        """
        run = self.run
        with run_lock:
            turn = self._follow(transcript) if transcript else Turn("answer", run.last_turn_id)
        is_recorded = run.answer == answer and run.last_turn_id == turn.id  # by another reader
        if run.turns and not is_recorded:
            run.finish(turn, answer)

    def _follow(self, transcript: Transcript) -> Turn:
        """Register a turn for each reply, recover the unwatched ones, and return the last."""
        run = self.run
        after = None if transcript.shows_question else run.last_turn_id or _LOST
        thoughts: list[str] = []
        for reply in transcript.replies:
            own_thoughts = thoughts_in(reply.calls)
            thoughts += own_thoughts
            turn = run.turn(reply.id) or run.know(Turn(reply.id, after, _joined(thoughts, reply)))
            if len(own_thoughts) < len(reply.calls):  # a reply that only thinks leads to the next
                thoughts = []
            if not reply.watched and reply.id not in self._recovered:
                self._recover_reply(turn, reply)
            after = reply.id
        return turn

    def _recover_reply(self, turn: Turn, reply: Reply) -> None:
        """Rebuild the turn of a reply that was made before this reader took the run over."""
        recovered = [self._recover(turn, at, call) for at, call in enumerate(reply.calls)]
        if any(recovered):
            self.run.restore(turn)
            if all(call.output is not None for call in reply.calls):
                self._recovered.add(reply.id)

    def _recover(self, turn: Turn, position: int, call: Call) -> bool:
        """Add to the turn what an earlier process did in a call. Return whether there was any.

        A call that has no output, or whose hits are known, gives False. A search whose output has
        no ids is noted as unrecorded.
        """
        tracker = self.tracker
        if call.output is None or turn.hits_of(position):
            return False
        searches: list[Search] = []
        visits: list[Visit] = []
        if record := tracker.record_of(call):
            searches = [Search.from_record(search) for search in record["searches"]]
            visits = [Visit.from_record(visit) for visit in record["visits"]]
        elif call.name in tracker.search_tools:
            hits = guessing.as_hits(guessing.ids_in(call.output))
            if not hits:
                self._unrecorded.add((turn.id, position))
            asked = queries_in(call.argument(tracker.search_tools[call.name]))
            queries = [query.strip() for query in asked if isinstance(query, str)]
            searches = [Search(query, hits, call=position) for query in queries if query]
        elif call.name in tracker.our_visit_tools:
            blocks = guessing.blocks_in(call.output)
            visits = [Visit(id=hit.id, text=text) for hit, _, text in blocks]
        elif call.name in tracker.users_visit_tools:
            visits = self._opened_by(call, CallContext(self.run, turn))
        for search in searches:
            turn.add_search(search)
        for visit in visits:
            turn.add_visit(visit)
        return bool(searches or visits)

    def _seen(self, transcript: Transcript) -> Seen:
        """Return what the outputs of all calls before the transcript's last reply show."""
        seen = Seen()
        for reply in transcript.replies[:-1]:
            turn = self.run.turn(reply.id)
            for position, call in enumerate(reply.calls):
                if turn is not None and call.output is not None:
                    in_call = self._seen_in(turn, position, call)
                    seen.given |= in_call.given
                    seen.read |= in_call.read
                    seen.listed |= in_call.listed
                    seen.consumed |= in_call.consumed
                    if (turn.id, position) in self._unrecorded:
                        seen.unrecorded.append(call.output)
        return seen

    def _seen_in(self, turn: Turn, position: int, call: Call) -> Seen:
        """Return what a call's output shows. It is worked out again only if the output changes."""
        output = call.output or ""
        tracker = self.tracker
        known = self._seen_by_call.get((turn.id, position))
        if known is not None and known[0] == output:
            return known[1]
        given: Sequence[Passage] = turn.hits_of(position)
        read: Sequence[Visit] = []
        searches = [search for search in turn.searches if search.call == position]
        leads = [lead for search in searches for lead in search.leads]
        record = tracker.record_of(call)
        if record and record["checksum"] == _checksum(output):
            read = [Visit.from_record(visit) for visit in record["visits"]]
        else:
            given = guessing.passages_shown(output, given) if given else []
            if call.name in tracker.our_visit_tools or call.name in tracker.users_visit_tools:
                read = guessing.passages_shown(output, turn.visits)
        seen = Seen({hit.key for hit in given}, {key for visit in read for key in visit.keys})
        seen.listed = {lead.document_id for lead in leads if lead.id in output}
        for search in turn.searches:
            if search.call == position and search.summary_checksum == _checksum(output):
                seen.consumed.update(hit.key for hit in search.hits)
        if turn.searches or turn.visits:
            self._seen_by_call[turn.id, position] = (output, seen)
        return seen

    def _opened_by(self, call: Call, context: CallContext) -> list[Visit]:
        """Return the visits of a call of the user's own reading tool, without recording them.

        What it names is looked up as an id. Failing that, it is matched to the id, title or
        metadata of earlier hits.
        """
        wanted = call.argument(self.tracker.users_visit_tools[call.name])
        names = wanted if isinstance(wanted, list) else [wanted]
        searches = [search for turn in self.run.before(context.turn) for search in turn.searches]
        hits = [hit for search in searches for hit in search.openable]
        visits = []
        for name in names:
            named = [hit for hit in hits if hit.id == str(name)]
            if not named:
                named = [hit for hit in hits if name in (hit.title, *hit.metadata.values())]
            named = list({hit.id: hit for hit in named}.values())
            if visit := self.tracker.lookup(name, context):
                visits.append(visit)
            elif named:
                text = "\n\n".join(hit.text for hit in named)
                covered = named if len(named) > 1 else []
                visits.append(Visit.of(named[0], covered, text=text))
        return visits

    def _queries_behind(self, transcript: Transcript, wanted: str) -> Iterator[str]:
        """Yield the conversation's queries whose results showed or listed the id `wanted`."""
        calls = [call for reply in transcript.replies for call in reply.calls]
        for call in [*transcript.earlier_calls, *calls]:
            if record := self.tracker.record_of(call):
                for search in map(Search.from_record, record["searches"]):
                    if any(hit.id == wanted for hit in search.openable):
                        yield search.query
            elif guessing.lists(call.output or "", wanted):
                name = self.tracker.search_tools.get(call.name)
                asked = queries_in(call.argument(name))
                yield from (query for query in asked if query and isinstance(query, str))
                yield from guessing.queries_answered_in(call.output or "")


def _joined(thoughts: Sequence[str], reply: Reply) -> str:
    """Return a turn's reasoning: what the model wrote into thinking tools, then the reply's own."""
    return well_formed("\n".join(filter(None, [*thoughts, reply.reasoning()])))


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))
