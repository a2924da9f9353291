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
# So that a group's size does not grow with the run. Training samples three of a strong tier.
_HISTORY_CHARS, _HISTORY_TURNS, _MOST_OF_A_TIER = 600, 64, 16


@dataclass(frozen=True)
class JudgedVisit:
    """A passage's first visit."""

    turn: int
    case: Case
    search: Search | None
    """The one that surfaced it."""
    useful: bool | None


@dataclass
class Miner:
    judge: Judge = every_visit
    recipe: str = "iter"
    lookup: Callable[[str], Passage | None] = lambda _: None
    """Gives a passage's full text. Without it, the runs' own text is used."""
    labels: Labels = field(default_factory=lambda: Labels([]))
    only_correct: bool = False
    query_format: str | None = None
    """The one that will be trained. By default the recipe's."""
    without_question: list[str] = field(default_factory=list)
    """The ids of the runs that were left out, as the format needs a question."""
    found: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        check_choice("recipe", self.recipe, RECIPES)
        if self.recipe == "lrat-no-judge":
            self.judge = every_visit

    def records(self, runs: Iterable[Run]) -> Iterator[dict[str, Any]]:
        """Weighted groups. They wait on disk, as the weights need the median of them all."""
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
        wanted = filter(self._is_wanted, runs)
        while batch := list(islice(wanted, _RUNS_JUDGED_TOGETHER)):
            cases = [list(self._cases(run)) for run in batch]
            verdicts = iter(self.judge([case for of_run in cases for _, case, _ in of_run]))
            for run, of_run in zip(batch, cases, strict=True):
                judged = [JudgedVisit(*found, next(verdicts)) for found in of_run]
                # A passage that was only shown, and not used, counts as never visited.
                yield run, [r for r in judged if r.case.opened or r.useful is not False]

    def _with_questions(self, runs: Iterable[Run]) -> Iterator[Run]:
        usual = "subquery" if self.recipe.startswith("lrat") else "history"
        for run in runs:
            if not run.question:
                labelled = self.labels.of(run)
                run.question = labelled.text if labelled else run.job.question if run.job else ""
            if run.question or not reads_question(self.query_format or usual):
                yield run
            else:
                self.without_question.append(run.id)
                self.dropped["run without a main question (give --questions)"] += 1

    def _is_wanted(self, run: Run) -> bool:
        self.found.update(runs=1, searches=len(run.searches), visits=len(run.visits))
        self.found["simulated_runs"] += run.simulated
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
        self.dropped[
            "run with a wrong answer" if gold else "run whose right answer is unknown"
        ] += 1
        return False

    def _cases(self, run: Run) -> Iterator[tuple[int, Case, Search | None]]:
        has_visits, met = bool(run.visits), set()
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
                shown = [hit for hit in search.openable if hit.id in cited] + search.hits * (
                    not has_visits
                )
                for hit in (hit for hit in shown if hit.id not in met):
                    met.add(hit.id)
                    # Without a visit, reading comes between this turn and the next.
                    case = Case(run, self._whole(hit), afterwards, None, hit.id in cited)
                    yield number + 1, case, search

    def _groups(self, run: Run, judged: Sequence[JudgedVisit]) -> Iterator[Group]:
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
                    is_delayed = not any(one is search for one in latest.searches)
                    self.found["delayed"] += is_delayed
                    search = latest.searches[-1] if is_delayed else search
                yield self._group(run, search, visit, judged)

    def _group(
        self, run: Run, search: Search, visit: JudgedVisit, judged: Sequence[JudgedVisit]
    ) -> Group:
        at = next(n for n, t in enumerate(run.turns) if any(s is search for s in t.searches))
        read = {other.case.passage.id for other in judged}
        read |= {label for opened in run.visits for label in opened.labels}
        unvisited = [self._whole(h) for h in search.hits if read.isdisjoint([h.id, h.document_id])]
        earlier = [r for r in judged if r.turn < at + (not r.case.opened)]
        negatives = {
            "redundancy": [r.case.passage for r in earlier if r.useful],
            "hard": [r.case.passage for r in earlier if r.useful is False],
            "weak": unvisited,
        }
        if self.recipe == "iter-no-redundancy":
            negatives["redundancy"] = []
        elif self.recipe.startswith("lrat"):
            negatives = {"hard": _useless_on_the_way(run, visit, judged), "unvisited": unvisited}
        negatives = {
            tier: [_as_encoded(p) for p in found if p.titled_text]
            for tier, found in negatives.items()
        }
        self.found["positives"] += 1
        self.found.update({f"{tier}_negatives": len(found) for tier, found in negatives.items()})
        afterwards = run.turns[visit.turn + visit.case.opened :][:1]
        return Group(
            run.question,
            _as_history(run.turns[:at], _queries_before(run.turns[at], search)),
            run.turns[at].reasoning,
            search.query,
            _as_encoded(visit.case.passage),
            {
                tier: found[-_MOST_OF_A_TIER:] if tier in ("redundancy", "hard") else found
                for tier, found in negatives.items()
            },
            sum(EstimatedTokens().count(turn.reasoning) for turn in afterwards),
        )

    def _whole(self, passage: Passage) -> Passage:
        found = self.lookup(passage.id) or passage
        title = found.title if found.text else ""
        extras = {key: value for key, value in found.metadata.items() if key == EXTRAS_KEY}
        return Passage(
            id=passage.id, title=title, text=found.text, metadata=extras, part=found.part
        )

    def _why_nothing(self) -> str:
        found = ", ".join(f"{self.found[name]} {name}" for name in ("runs", "searches", "visits"))
        reasons = "; ".join(f"{count} x {reason}" for reason, count in self.dropped.items())
        if self.without_question:
            reasons += f", such as {', '.join(self.without_question[:5])}"
        elif not self.found["visits"]:
            reasons += ". Runs without visits need citations, a model judge or an evidence judge"
        return f"No usable training groups in {found}. {reasons.lstrip('. ')}."


def _as_encoded(passage: Passage) -> Passage:
    """A plain passage whose title and text are what the index encodes of this one."""
    text = passage.indexed_text.removeprefix(f"{passage.title}\n" if passage.title else "")
    return Passage(id=passage.id, title=passage.title, text=text)


def _useless_on_the_way(
    run: Run, visit: JudgedVisit, judged: Sequence[JudgedVisit]
) -> list[Passage]:
    """As in LRAT's code: those after the last search that was of use, up to the next one."""
    searched = [at for at, turn in enumerate(run.turns) if turn.searches]

    def stretch(one: JudgedVisit) -> int:
        return bisect_left(searched, one.turn)

    own = stretch(visit)
    since = max((stretch(one) for one in judged if one.useful and stretch(one) < own), default=-1)
    return [
        one.case.passage for one in judged if one.useful is False and since < stretch(one) <= own
    ]


def _queries_before(turn: Turn, search: Search) -> list[Search]:
    """A list of queries in one call is run in order, each with the ones before it as history."""
    same_call = [other for other in turn.searches if other.call == search.call]
    return same_call[: [other is search for other in same_call].index(True)]


def _as_history(turns: Sequence[Turn], same_call: Sequence[Search]) -> list[Turn]:
    """Only what a query format can read, so that long runs make small groups."""
    turns = turns[-_HISTORY_TURNS:]
    led_to = defaultdict[int, list[Hit]](list)
    for at, turn in enumerate(turns, 1):
        for visit in turn.visits:
            if origin := origin_of(turns[:at], visit):
                led_to[id(origin.search)].append(Hit(id=visit.id, text=""))
    turns = [*turns, Turn("", searches=list(same_call))] if same_call else turns
    return [
        Turn(
            turn.id,
            reasoning=turn.reasoning[: 2 * _HISTORY_CHARS]
            if number and turns[number - 1].visits
            else "",
            searches=[Search(s.query, led_to[id(s)]) for s in turn.searches if s.pattern is None],
            visits=[replace(visit, text=visit.text[:_HISTORY_CHARS]) for visit in turn.visits],
        )
        for number, turn in enumerate(turns)
    ]
