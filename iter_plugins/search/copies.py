"""Which candidates say the same as another. Folding a different text would hide evidence."""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import regex

from iter_plugins.core.passages import Passage
from iter_plugins.ranking.terms import Pool
from iter_plugins.text.words import Analyzer, Term

_MOST_ADDED, _MOST_REWORDED = 0.2, 0.05
_WORD = regex.compile(r"[-+\p{Sc}<>]?\w+(?:[-.,:/'\u2019]\w+)*[%+#]*|[\p{Sc}<>=\u2713\u2717]")
_PLAIN_WORD = regex.compile(r"\p{Ll}+")
_DECISIVE = regex.compile(
    r"no|not|non[e]?|nor|never|neither|cannot|without|except|unless|only|yes|true|false|on|off"
    r"|before|after|above|below|more|less|may|must|zero|one|two|three|four|five|six|seven|eight"
    r"|nine|ten|eleven|twelve|\w+teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred"
    r"|thousand|[mb]illion|half|once|twice|first|second|third|last|(?:dai|week|month|year)ly"
    r"|(?:minute|hour|day|week|month|year)s?|(?:un|dis)\w{4,}"
)
_MAIL_PREFIX = regex.compile(r"^(?:(?:re|fwd?|aw): *)+", regex.IGNORECASE | regex.MULTILINE)
_MIXERS = np.random.default_rng(0).integers(2**31, size=(12, 1)).astype(np.uint32) * 2 + 1


class CopyFinder:
    """Only candidates that share a MinHash band of their terms are compared word by word."""

    def __init__(self, pool: Pool) -> None:
        self._candidates, self._analyzer = pool.candidates, pool.analyzer
        self._asked, counts = pool.terms.weights, pool.counts
        hashes = np.zeros((len(_MIXERS), counts.size), np.uint32)
        if (filled := counts.lengths > 0).any():
            mixed = _MIXERS * counts.terms
            hashes[:, filled] = np.minimum.reduceat(mixed, counts.starts[filled], axis=1)
        self._bands = hashes.reshape(4, 3, -1).sum(1).T.tolist()
        self._kept: dict[int, list[int]] = {}
        self._words: dict[int, list[str]] = {}

    def keep(self, at: int) -> None:
        """Later candidates are compared with this one."""
        for band in self._bands[at]:
            self._kept.setdefault(band, []).append(at)

    def is_copy(self, at: int) -> bool:
        alike = {other for band in self._bands[at] for other in self._kept.get(band, ())[:20]}
        return any(
            says_the_same(self._words_of(at), self._words_of(other), self._analyzer, self._asked)
            for other in alike
        )

    def _words_of(self, at: int) -> list[str]:
        if at not in self._words:
            self._words[at] = words_of(self._candidates[at].passage)
        return self._words[at]


def words_of(passage: Passage) -> list[str]:
    text = _MAIL_PREFIX.sub("", unicodedata.normalize("NFKC", passage.indexed_text))
    return list(_WORD.findall(text))


def says_the_same(
    one: Sequence[str], other: Sequence[str], analyzer: Analyzer, asked: Collection[Term] = ()
) -> bool:
    """True if they differ in few words: none a name, number, code or negation, or asked for."""
    first, second = (list(map(str.casefold, words)) for words in (one, other))
    if first == second:
        return True
    added, dropped = Counter(first) - Counter(second), Counter(second) - Counter(first)
    fewer, more = sorted([added.total(), dropped.total()])
    if more > _MOST_ADDED * len(first) or fewer > _MOST_REWORDED * len(first):
        return False
    differing = added.keys() | dropped.keys()
    # The same words in another order may give each number to another name.
    if [w for w in first if w not in differing] != [w for w in second if w not in differing]:
        return False
    for word in {word for word in (*one, *other) if word.casefold() in differing}:
        terms = analyzer.terms(word)
        is_plain = _PLAIN_WORD.fullmatch(word) or (word[1:].islower() and not terms)
        if not is_plain or _DECISIVE.fullmatch(word.casefold()) or any(t in asked for t in terms):
            return False
    return True
