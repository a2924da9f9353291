"""Which of many look-alike files a query names, by the words and numbers of their paths."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

_PART = re.compile(
    r"\d{1,2}[A-Za-z](?![A-Za-z\d])|[A-Za-z]\d(?![A-Za-z\d])|\d+|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+"
)
_SHORT_YEAR = re.compile(r"(?i)(?:\bfy ?|')(\d\d)\b")
_IDENTIFIER = re.compile(r"\b[a-z]+(?:_[a-z]+)+\b")
"""Matches a name such as commit_delay, whose parts say nothing of a file."""
MOST_FILE_NAMES = 50_000
"""Among more files than this, none is picked out by its name."""
_FEWEST_ALIKE = 3
"""A name is a look-alike if so many files have a part of it."""
_MOST_JOINED = 3
"""The most words of a query that one part of a name may join."""
_SHORTEST_ABBREVIATION = 3
"""The fewest letters with which a capitalised word can stand for a longer part of a name."""
_QUESTION_SHARE = 0.5
"""The weight of a part that only the main question names, where one that the query names has 1."""


class FileNames:
    """The paths of a corpus's files, indexed by the words and numbers in them."""

    def __init__(self, paths: Iterable[str]) -> None:
        stems = {path: PurePosixPath(path).stem for path in paths}
        counts = Counter(part for stem in stems.values() for part in set(_parts_of(stem)))
        self._count = len(stems)
        self._holders: defaultdict[str, list[str]] = defaultdict(list)
        """The paths that have each part."""
        self._look_alikes = {
            path
            for path, stem in stems.items()
            if any(counts[part] >= _FEWEST_ALIKE for part in _parts_of(stem))
        }
        if self._look_alikes:
            for path in stems:
                for part in set(_parts_of(path.rpartition(".")[0] or path)):
                    self._holders[part].append(path)
        self._by_start: defaultdict[str, list[str]] = defaultdict(list)
        """The parts that are words, by their first letters."""
        for part in filter(str.isalpha, self._holders):
            self._by_start[part[:_SHORTEST_ABBREVIATION]].append(part)

    def named_by(self, query: str, question: str) -> dict[str, float]:
        """Return how surely the query and the question name each look-alike file, from 0 to 1.

        Files that they do not name at all are left out. What only the question names counts half.
        """
        if not self._look_alikes:
            return {}
        shares = dict.fromkeys(self._parts_named(question), _QUESTION_SHARE)
        shares |= dict.fromkeys(self._parts_named(query), 1.0)
        scores: defaultdict[str, float] = defaultdict(float)
        for part, share in shares.items():
            holders = self._holders[part]
            for path in self._look_alikes.intersection(holders):
                scores[path] += share * math.log(self._count / len(holders))
        # A name that singles out one file scores log(count).
        unit = max([*scores.values(), math.log(self._count)])
        return {path: score / unit for path, score in scores.items() if score}

    def _parts_named(self, text: str) -> set[str]:
        """Return the parts of paths that the text names.

        A part may join several of its words, or start with one that is capitalised.
        """
        words = _parts_of(_IDENTIFIER.sub(" ", text))
        named = {
            "".join(words[at : at + count])
            for count in range(1, _MOST_JOINED + 1)
            for at in range(len(words))
        }
        named.update(f"20{year}" for year in _SHORT_YEAR.findall(text))
        for word in re.findall(r"(?<!^)(?<![.?!] )\b[A-Z][A-Za-z]{2,}|\b[A-Z]{3,}", text):
            alike = self._by_start.get(word.lower()[:_SHORTEST_ABBREVIATION], ())
            named.update(part for part in alike if part.startswith(word.lower()))
        return named & self._holders.keys()


def _parts_of(text: str) -> list[str]:
    """Return the text's words and numbers in lower case, split at humps and punctuation."""
    return [part.lower() for part in _PART.findall(text)]
