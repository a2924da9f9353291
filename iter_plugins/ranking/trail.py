"""What a run has found so far, in the form that the signals read."""

from __future__ import annotations

from collections.abc import Callable, KeysView, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Self

import numpy as np

from iter_plugins.core.passages import Passage
from iter_plugins.history.context import History
from iter_plugins.history.records import Visit
from iter_plugins.history.run import RunCache
from iter_plugins.ranking.terms import Pool
from iter_plugins.system.processes import lazy
from iter_plugins.text.mentions import (
    HEADER,
    MOST_BEARERS,
    Names,
    TermStatistics,
    addresses_in,
    phrases_in,
    term_sequence,
    title_terms,
)
from iter_plugins.text.words import Analyzer, Term

_TURNS, _HITS, _FADING = 6, 3, 0.85
"""Only the best hits of the latest turns count, and an older turn counts less."""
_MOST_TERMS = 400


@dataclass(frozen=True)
class Finding:
    """A passage, as far as it can lead to others."""

    passage: Passage
    analyzer: Analyzer
    corpus: TermStatistics | None
    numbers: Names
    """The start of its term sequence."""

    @classmethod
    def of(cls, passage: Passage, pool: Pool, sequence: bytes | None = None) -> Self:
        numbers = np.frombuffer(sequence or term_sequence(passage, pool.analyzer), "<u4")
        return cls(passage, pool.analyzer, pool.corpus, numbers[: HEADER + _MOST_TERMS].copy())

    @lazy
    def title(self) -> list[Term]:
        """Empty if many passages share it."""
        is_shared = self.corpus and self.corpus.bearers(self.numbers[2:3])[0] > MOST_BEARERS
        return [] if is_shared else title_terms(self.passage, self.analyzer)

    @lazy
    def mentions(self) -> KeysView[int]:
        """Names other than its own, hyperlinks first."""
        title_length, _, *own = self.numbers[:HEADER].tolist()
        phrases = phrases_in(self.numbers[HEADER + title_length :])
        names = np.concatenate([addresses_in(self.passage), phrases])
        mentions = dict.fromkeys((self.corpus.known(names) if self.corpus else names).tolist())
        for name in own:
            mentions.pop(name, None)
        return mentions.keys()


def findings_at(positions: Sequence[int], pool: Pool, cache: RunCache) -> list[Finding]:
    """Of the first few candidates. The run keeps them, so their text is not read again."""
    found = []
    for at in positions[:_HITS]:
        passage = pool.candidates[at].passage
        found.append(_kept(passage, cache, partial(Finding.of, passage, pool, pool.sequence(at))))
    return list(filter(None, found))


def _kept(passage: Passage, cache: RunCache, make: Callable[[], Finding | None]) -> Finding | None:
    """Made once for each run."""
    if (slot := ("finding", passage.key)) not in cache:
        cache[slot] = make()
    finding: Finding | None = cache[slot]
    return finding


@dataclass
class Trail:
    """Newest first."""

    given: list[tuple[Finding, float]] = field(default_factory=list)
    """Each with how much it counts: an opened passage or a latest first hit counts 1."""
    leading: list[Finding] = field(default_factory=list)
    """First hits and opened passages."""
    question_mentions: Set[int] = frozenset()

    @classmethod
    def of(cls, history: History, pool: Pool, lookup: Callable[[Passage], Passage | None]) -> Self:
        """`lookup` gives a passage back with its text, which a resumed run has not kept."""
        if "question names" not in history.cache:
            terms = pool.analyzer.terms(history.question)
            history.cache["question names"] = set(phrases_in(terms).tolist())
        trail = cls(question_mentions=history.cache["question names"])

        def made(passage: Passage) -> Finding | None:
            whole = lookup(passage)
            return Finding.of(whole, pool) if whole else None

        def note(passages: Sequence[Passage], weight: float) -> None:
            for rank, passage in enumerate(passages[:_HITS], 1):
                if finding := _kept(passage, history.cache, partial(made, passage)):
                    trail.given.append((finding, weight / rank))
                    trail.leading += [finding] * (rank == 1)

        # An agent may spend many turns on other tools, such as a plan or a calculator.
        ours = (turn for turn in reversed(history.turns) if turn.searches or turn.visits)
        for age, turn in enumerate(islice(ours, _TURNS)):
            note([one for visit in turn.visits for one in _first_read(visit)], _FADING**age)
            for search in turn.searches[-_HITS:]:
                note(search.hits, _FADING**age)
        return trail


def _first_read(visit: Visit) -> list[Passage]:
    """A page of one passage has its text, and others are looked up piece by piece."""
    pieces = [Passage(id=name, text="", text_digest=own) for name, own in visit.covers[:_HITS]]
    return pieces or [visit]
