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

_TURNS = 6
"""How many of the latest turns count."""
_HITS = 3
"""How many searches of a turn count, and how many hits of each."""
_FADING = 0.85
"""The weight of a turn, as a share of the next one's."""
_MOST_TERMS = 400
"""How many of a passage's first terms are searched for mentions."""


@dataclass(frozen=True)
class Finding:
    """A passage that a run has found, with the names by which it can lead to others."""

    passage: Passage
    analyzer: Analyzer
    corpus: TermStatistics | None
    numbers: Names
    """The start of its term sequence."""

    @classmethod
    def of(cls, passage: Passage, pool: Pool, sequence: bytes | None = None) -> Self:
        """Return the passage's finding. Without a `sequence`, one is made from the text."""
        numbers = np.frombuffer(sequence or term_sequence(passage, pool.analyzer), "<u4")
        return cls(passage, pool.analyzer, pool.corpus, numbers[: HEADER + _MOST_TERMS].copy())

    @lazy
    def title(self) -> list[Term]:
        """The terms of its title. Empty if many passages share that title."""
        title_name = self.numbers[2:3]
        if self.corpus and self.corpus.bearers(title_name)[0] > MOST_BEARERS:
            return []
        return title_terms(self.passage, self.analyzer)

    @lazy
    def mentions(self) -> KeysView[int]:
        """The names that it mentions, other than its own, hyperlinks first."""
        title_length, _, *own_names = self.numbers[:HEADER].tolist()
        phrases = phrases_in(self.numbers[HEADER + title_length :])
        names = np.concatenate([addresses_in(self.passage), phrases])
        if self.corpus:
            names = self.corpus.known(names)
        mentions = dict.fromkeys(names.tolist())
        for name in own_names:
            mentions.pop(name, None)
        return mentions.keys()


def findings_at(positions: Sequence[int], pool: Pool, cache: RunCache) -> list[Finding]:
    """Return the findings of the candidates at the first few positions.

    They stay in the run's cache, so their text is not read again. A passage that the cache has as
    gone is left out.
    """
    findings = []
    for at in positions[:_HITS]:
        passage = pool.candidates[at].passage
        make = partial(Finding.of, passage, pool, pool.sequence(at))
        if finding := _cached_finding(passage, cache, make):
            findings.append(finding)
    return findings


def _cached_finding(
    passage: Passage, cache: RunCache, make: Callable[[], Finding | None]
) -> Finding | None:
    """Return the passage's finding from the run's cache, where `make` puts it the first time."""
    slot = ("finding", passage.key)
    if slot not in cache:
        cache[slot] = make()
    finding: Finding | None = cache[slot]
    return finding


@dataclass
class Trail:
    """The passages that a run's latest turns were given or opened, newest first."""

    given: list[tuple[Finding, float]] = field(default_factory=list)
    """Each finding with its weight: an opened passage or a latest first hit counts 1."""
    leading: list[Finding] = field(default_factory=list)
    """First hits and opened passages."""
    question_mentions: Set[int] = frozenset()
    """The names that the main question may mention."""

    @classmethod
    def of(cls, history: History, pool: Pool, lookup: Callable[[Passage], Passage | None]) -> Self:
        """Return the trail of a run's history, keeping its findings in `history.cache`.

        `lookup` gives a passage back with its text, which a resumed run has not kept. A passage for
        which it gives None is left out.
        """
        if "question names" not in history.cache:
            terms = pool.analyzer.terms(history.question)
            history.cache["question names"] = set(phrases_in(terms).tolist())
        trail = cls(question_mentions=history.cache["question names"])

        def make_finding(passage: Passage) -> Finding | None:
            whole = lookup(passage)
            return Finding.of(whole, pool) if whole else None

        def add(passages: Sequence[Passage], weight: float) -> None:
            for rank, passage in enumerate(passages[:_HITS], 1):
                if finding := _cached_finding(
                    passage, history.cache, partial(make_finding, passage)
                ):
                    trail.given.append((finding, weight / rank))
                    if rank == 1:
                        trail.leading.append(finding)

        # An agent may spend many turns on other tools, such as a plan or a calculator.
        retrieving = (turn for turn in reversed(history.turns) if turn.searches or turn.visits)
        for age, turn in enumerate(islice(retrieving, _TURNS)):
            opened = [passage for visit in turn.visits for passage in _first_read(visit)]
            add(opened, _FADING**age)
            for search in turn.searches[-_HITS:]:
                add(search.hits, _FADING**age)
        return trail


def _first_read(visit: Visit) -> list[Passage]:
    """Return the first chunks that a visit covers, without text, or the visit if it lists none."""
    chunks = [
        Passage(id=chunk_id, text="", text_digest=text_digest)
        for chunk_id, text_digest in visit.covers[:_HITS]
    ]
    return chunks or [visit]
