"""From trajectories to training groups, by ITER's rules or LRAT's."""

from __future__ import annotations

import json
import tempfile
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from iter_plugins.core.errors import InputError, check_choice
from iter_plugins.core.passages import EXTRAS_KEY, Hit, Passage
from iter_plugins.evaluation.questions import Labels
from iter_plugins.evaluation.scores import holds_answer
from iter_plugins.evaluation.usefulness import Case, Judge, cited_by_id, every_visit
from iter_plugins.history.records import Search, Turn, origin_of
from iter_plugins.history.run import Run
from iter_plugins.ranking.formats import reads_question
from iter_plugins.text.tokens import EstimatedTokens
from iter_plugins.training.groups import Group, as_record, instance_weights

RECIPES = ("iter", "iter-no-redundancy", "lrat", "lrat-no-weights", "lrat-no-judge")
_RUNS_JUDGED_TOGETHER = 32
"""The judge gets the cases of so many runs in one call."""
# The next three keep a group's size from growing with the run.
_HISTORY_CHARS = 600
"""How much a group keeps of an earlier visit's text. It keeps twice that of reasoning."""
_HISTORY_TURNS = 64
"""How many of the latest turns a group keeps."""
_MOST_OF_A_TIER = 16
"""How many negatives a group keeps of a strong tier. Training samples three of them."""


@dataclass(frozen=True)
class JudgedVisit:
    """A passage's first visit, with the judge's verdict."""

    turn: int
    """The position of the turn that opened it or, if it was only shown, of the next turn."""
    case: Case
    search: Search | None
    """The search that surfaced the passage."""
    useful: bool | None
    """None if the judge gave no verdict."""

    def was_read_before(self, turn: int) -> bool:
        """Return whether the agent had read the passage when it wrote that turn."""
        return self.turn < turn if self.case.opened else self.turn <= turn


@dataclass
class Miner:
    """Turns runs into training groups, and counts what it has `found` and `dropped`."""

    judge: Judge = every_visit
    recipe: str = "iter"
    lookup: Callable[[str], Passage | None] = lambda _: None
    """Gives a passage's full text. Without it, the runs' own text is used."""
    labels: Labels = field(default_factory=lambda: Labels([]))
    only_correct: bool = False
    query_format: str | None = None
    """The format that will be trained. By default the recipe's."""
    without_question: list[str] = field(default_factory=list)
    """The ids of the runs that were left out, as the format needs a question."""
    found: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        """Check the recipe. "lrat-no-judge" replaces the given judge with `every_visit`."""
        check_choice("recipe", self.recipe, RECIPES)
        if self.recipe == "lrat-no-judge":
            self.judge = every_visit

    def records(self, runs: Iterable[Run]) -> Iterator[dict[str, Any]]:
        """Yield the runs' training groups as weighted records, or raise if there is none.

        The groups wait on disk, as the weights need the median of them all.
        """
        lengths = []
        with tempfile.TemporaryFile("w+", encoding="utf-8") as waiting:
            for run, judged in self.judged(self._with_questions(runs)):
                for group in self._groups(run, judged):
                    lengths.append(group.reasoning_tokens)
                    waiting.write(json.dumps(as_record(group)) + "\n")
            if not lengths:
                raise InputError(self._why_nothing())
            if self.recipe in ("lrat-no-weights", "lrat-no-judge"):
                lengths = [0] * len(lengths)
            waiting.seek(0)
            for line, weight in zip(waiting, instance_weights(lengths), strict=True):
                yield json.loads(line) | {"weight": weight}

    def judged(self, runs: Iterable[Run]) -> Iterator[tuple[Run, list[JudgedVisit]]]:
        """Yield each run that `_is_wanted` with its judged visits, and update the counts.

        Cited passages count as visits, and so do all hits of a run without visits, unless the judge
        finds them useless.
        """
        wanted = filter(self._is_wanted, runs)
        while batch := list(islice(wanted, _RUNS_JUDGED_TOGETHER)):
            cases = [list(self._cases(run)) for run in batch]
            verdicts = iter(self.judge([case for of_run in cases for _, case, _ in of_run]))
            for run, of_run in zip(batch, cases, strict=True):
                judged = [JudgedVisit(*found, next(verdicts)) for found in of_run]
                # A passage that was only shown, and not used, counts as never visited.
                kept = [visit for visit in judged if visit.case.opened or visit.useful is not False]
                yield run, kept

    def _with_questions(self, runs: Iterable[Run]) -> Iterator[Run]:
        """Yield the runs with missing questions filled in, and drop those that still need one."""
        usual = "subquery" if self.recipe.startswith("lrat") else "history"
        for run in runs:
            if not run.question:
                labelled = self.labels.of(run)
                job_question = run.job.question if run.job else ""
                run.question = labelled.text if labelled else job_question
            if run.question or not reads_question(self.query_format or usual):
                yield run
            else:
                self.without_question.append(run.id)
                self.dropped["run without a main question (give --questions)"] += 1

    def _is_wanted(self, run: Run) -> bool:
        """Count the run, and return whether its verdict and `only_correct` let it be used.

        The user's verdict decides if there is one. `only_correct` also drops a run whose right
        answer is unknown.
        """
        self.found.update(runs=1, searches=len(run.searches), visits=len(run.visits))
        self.found["simulated_runs"] += 1 if run.simulated else 0
        if run.verdict is False:
            self.dropped["run that the user found bad"] += 1
            return False
        if run.verdict or not self.only_correct:
            return True
        run = run.for_the_user()
        question = self.labels.of(run)
        gold = str((question and question.answer) or run.gold or "")
        if gold and holds_answer(run.answer or "", gold):
            return True
        reason = "run with a wrong answer" if gold else "run whose right answer is unknown"
        self.dropped[reason] += 1
        return False

    def _cases(self, run: Run) -> Iterator[tuple[int, Case, Search | None]]:
        """Yield each passage to judge once: the turn of its reading, its case, and its search.

        These are the opened and the cited passages and, in a run without visits, all hits.
        """
        has_visits = bool(run.visits)
        met: set[str] = set()
        read = {label for visit in run.visits for label in visit.labels}
        cited = {hit.id for hit in cited_by_id(run)} - read
        for number, turn in enumerate(run.turns):
            later = [turn.reasoning for turn in run.turns[number + 1 :]]
            afterwards = "\n".join(later[:1] if has_visits else later).strip()
            for visit in turn.visits:
                search, passage = origin_of(run.turns[:number], visit) or (None, visit)
                if passage.id in met:
                    self.dropped["repeated visit"] += 1
                else:
                    met.add(passage.id)
                    yield number, Case(run, self._whole(passage), afterwards, visit), search
            for search in turn.searches:
                shown = [hit for hit in search.openable if hit.id in cited]
                if not has_visits:
                    shown += search.hits
                for hit in shown:
                    if hit.id in met:
                        continue
                    met.add(hit.id)
                    # Without a visit, reading comes between this turn and the next.
                    case = Case(run, self._whole(hit), afterwards, None, hit.id in cited)
                    yield number + 1, case, search

    def _groups(self, run: Run, judged: Sequence[JudgedVisit]) -> Iterator[Group]:
        """Yield a group for each useful visit that can be trained on, and count the others.

        ITER's recipes pair a delayed visit with the latest search, not the one that returned it.
        """
        for visit in judged:
            if not visit.useful:
                unclear = visit.useful is None
                self.dropped["failed or unclear verdict" if unclear else "useless visit"] += 1
            elif (search := visit.search) is None:
                self.dropped["visit to a passage that no search returned"] += 1
            elif not visit.case.passage.titled_text:
                self.dropped["passage without text (give an index or a corpus)"] += 1
            else:
                latest = next(turn for turn in reversed(run.turns[: visit.turn]) if turn.searches)
                if self.recipe.startswith("iter"):
                    is_delayed = not any(other is search for other in latest.searches)
                    self.found["delayed"] += 1 if is_delayed else 0
                    search = latest.searches[-1] if is_delayed else search
                yield self._group(run, search, visit, judged)

    def _group(
        self, run: Run, search: Search, visit: JudgedVisit, judged: Sequence[JudgedVisit]
    ) -> Group:
        """Count and return the group with the search as its query and the visit as its positive."""
        at = next(
            number
            for number, turn in enumerate(run.turns)
            if any(other is search for other in turn.searches)
        )
        negatives = self._negatives(run, search, at, visit, judged)
        self.found["positives"] += 1
        self.found.update({f"{tier}_negatives": len(found) for tier, found in negatives.items()})
        next_turn = visit.turn + 1 if visit.case.opened else visit.turn
        afterwards = run.turns[next_turn : next_turn + 1]
        return Group(
            question=run.question,
            earlier=_as_history(run.turns[:at], _queries_before(run.turns[at], search)),
            reasoning=run.turns[at].reasoning,
            subquery=search.query,
            positive=_as_encoded(visit.case.passage),
            negatives={
                tier: found[-_MOST_OF_A_TIER:] if tier in ("redundancy", "hard") else found
                for tier, found in negatives.items()
            },
            reasoning_tokens=sum(EstimatedTokens().count(turn.reasoning) for turn in afterwards),
        )

    def _negatives(
        self, run: Run, search: Search, at: int, visit: JudgedVisit, judged: Sequence[JudgedVisit]
    ) -> dict[str, list[Passage]]:
        """Return the recipe's negatives, by tier, for a search made in the turn `at`."""
        read = {other.case.passage.id for other in judged}
        read |= {label for opened in run.visits for label in opened.labels}
        unvisited = [
            self._whole(hit) for hit in search.hits if read.isdisjoint([hit.id, hit.document_id])
        ]
        earlier = [other for other in judged if other.was_read_before(at)]
        negatives = {
            "redundancy": [other.case.passage for other in earlier if other.useful],
            "hard": [other.case.passage for other in earlier if other.useful is False],
            "weak": unvisited,
        }
        if self.recipe == "iter-no-redundancy":
            negatives["redundancy"] = []
        elif self.recipe.startswith("lrat"):
            negatives = {"hard": _useless_on_the_way(run, visit, judged), "unvisited": unvisited}
        return {
            tier: [_as_encoded(passage) for passage in found if passage.titled_text]
            for tier, found in negatives.items()
        }

    def _whole(self, passage: Passage) -> Passage:
        """Return a plain copy of the passage with its full text from `lookup`, or else its own.

        Of the metadata only the extras stay, and a passage without text loses its title.
        """
        found = self.lookup(passage.id) or passage
        title = found.title if found.text else ""
        extras = {key: value for key, value in found.metadata.items() if key == EXTRAS_KEY}
        return Passage(
            id=passage.id, title=title, text=found.text, metadata=extras, part=found.part
        )

    def _why_nothing(self) -> str:
        """Return the message that explains why the runs gave no group."""
        found = ", ".join(f"{self.found[name]} {name}" for name in ("runs", "searches", "visits"))
        reasons = "; ".join(f"{count} x {reason}" for reason, count in self.dropped.items())
        if self.without_question:
            reasons += f", such as {', '.join(self.without_question[:5])}"
        elif not self.found["visits"]:
            reasons += ". Runs without visits need citations, a model judge or an evidence judge"
        return f"No usable training groups in {found}. {reasons.lstrip('. ')}."


def _as_encoded(passage: Passage) -> Passage:
    """Return a plain passage whose title and text are what the index encodes of this one."""
    text = passage.indexed_text.removeprefix(f"{passage.title}\n" if passage.title else "")
    return Passage(id=passage.id, title=passage.title, text=text)


def _useless_on_the_way(
    run: Run, visit: JudgedVisit, judged: Sequence[JudgedVisit]
) -> list[Passage]:
    """Return the passages that were read in vain on the way to a useful visit, as in LRAT's code.

    Searches divide the run into stretches. These are from the stretches after the last one that
    had a useful visit, up to and including that of `visit`.
    """
    searched = [at for at, turn in enumerate(run.turns) if turn.searches]

    def stretch(other: JudgedVisit) -> int:
        return bisect_left(searched, other.turn)

    own = stretch(visit)
    useful_stretches = [stretch(other) for other in judged if other.useful]
    since = max((number for number in useful_stretches if number < own), default=-1)
    return [
        other.case.passage
        for other in judged
        if other.useful is False and since < stretch(other) <= own
    ]


def _queries_before(turn: Turn, search: Search) -> list[Search]:
    """Return the searches that came before this one in the same tool call.

    A list of queries in one call is run in order, each with the ones before it as history.
    """
    same_call = [other for other in turn.searches if other.call == search.call]
    return same_call[: [other is search for other in same_call].index(True)]


def _as_history(turns: Sequence[Turn], same_call: Sequence[Search]) -> list[Turn]:
    """Return the latest turns cut to what a query format can read, so that groups stay small.

    `same_call` is added as a last turn. Searches by pattern are dropped, and the others keep only
    the ids of the hits that were opened.
    """
    turns = turns[-_HISTORY_TURNS:]
    led_to: defaultdict[int, list[Hit]] = defaultdict(list)
    for at, turn in enumerate(turns, 1):
        for visit in turn.visits:
            if origin := origin_of(turns[:at], visit):
                led_to[id(origin.search)].append(Hit(id=visit.id, text=""))
    if same_call:
        turns = [*turns, Turn("", searches=list(same_call))]
    history: list[Turn] = []
    for number, turn in enumerate(turns):
        follows_visit = number > 0 and bool(turns[number - 1].visits)
        reasoning = turn.reasoning[: 2 * _HISTORY_CHARS] if follows_visit else ""
        searches = [
            Search(search.query, led_to[id(search)])
            for search in turn.searches
            if search.pattern is None
        ]
        visits = [replace(visit, text=visit.text[:_HISTORY_CHARS]) for visit in turn.visits]
        history.append(Turn(turn.id, reasoning=reasoning, searches=searches, visits=visits))
    return history
