"""The terms that BM25 matches. A term is the CRC-32 of its normalised spelling."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from functools import cache, lru_cache, reduce
from itertools import chain, filterfalse
from typing import Any, Literal, NamedTuple, get_args
from zlib import crc32

import regex
import tantivy

from iter_plugins.core.errors import check_choice

Term = int
Language = Literal[
    "arabic", "danish", "dutch", "english", "finnish", "french", "german", "greek", "hungarian",
    "italian", "norwegian", "portuguese", "romanian", "russian", "spanish", "swedish", "tamil",
    "turkish",
]  # fmt: skip
_LONGEST_WORD = 80
"""A word of more characters than this gets no stem, and its terms are not cached."""
# Korean has spaces, but attaches its particles.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = rf"[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+"
_RUN = regex.compile(
    rf"([[{_UNSPACED}]&&[\p{{L}}\p{{M}}\p{{N}}]]+)|({_WORD}(?:(?:_+|::|[-./:]){_WORD})*(?:\+\+|#(?!\w))?)",
    regex.V1,
)
_USUAL_WORD = re.compile(
    r"""[("']*([A-Z]{0,20}[a-z]?|[A-Z]{0,2}[a-z]{0,40}|[0-9]{1,40})[)"'.,;:?!]*"""
)
"""Most words are of this kind, which needs only its stem."""
_NO_CODE = re.compile(r"""[("']*(?:[A-Z]*[a-z]*|[0-9]{1,4})[)"'.,;:?!]*""")
# What a longer name holds: pg_class in pg_catalog.pg_class, 1.2.3 in lib-1.2.3.
_INNER_NAMES = [
    regex.compile(pattern) for pattern in (r"[^/:]+", r"[^./:]+", r"[^-./:]+", r"\d+(?:\.\d+)+")
]
_JOINER = regex.compile(r"[-_./:+#]+")
_HUMP = regex.compile(r"(?<=\p{Ll}{2})(?=\p{Lu})|(?<=\p{Lu}{2})(?=\p{Lu}\p{Ll}{2})")
_CODE = regex.compile(
    r"_|::|\p{L}-?\d|\d\p{L}+\d|\d[-.]\d+[-.]\d|\d{5}|\w{2}\.\w{2}|^\p{Ll}{2,}\p{Lu}"
)
_HAN = regex.compile(r"\p{Han}")
_ACCENTS = regex.compile(r"(?<=[\p{Latin}\p{Greek}\p{Arabic}\p{Hebrew}еЕ])\p{Mn}+")
_INVISIBLE = regex.compile(r"[\p{Cf}\p{Variation_Selector}\u0640]")
_DIGIT = regex.compile(r"[\d--[0-9]]", regex.V1)
_DASHES = str.maketrans(dict.fromkeys("\u2010\u2011\u2012\u2212", "-") | {"\u200b": " ", "ı": "i"})
_PARTICLES = regex.compile(
    r"^(?:[وف]?(?:[بك]?ال|لل)|و|[ובלמשכה]|ו[בלמשכה]|[ומש]?[מש]ה)(?=\p{L}{3})", regex.POSIX
)
_OWN_STEMMERS = regex.compile(
    r"(?P<russian>\p{Cyrillic})|(?P<greek>\p{Greek})|(?P<arabic>\p{Arabic})|(?P<tamil>\p{Tamil})"
)


class Analyzer:
    """Turns text into terms. Get one from `analyzer_for`. It is safe across threads."""

    def __init__(self, language: str) -> None:
        self.language = language
        self._remembered = lru_cache(maxsize=2**16)(self._terms_of)

    def __reduce__(self) -> tuple[object, ...]:
        return analyzer_for, (self.language,)

    def terms(self, text: str) -> list[Term]:
        """Return the text's terms in order, without stop words.

        A compound name gives its parts, and then itself.
        """
        words = text.split()
        if len(text) > _LONGEST_WORD and max(map(len, words), default=0) > _LONGEST_WORD:
            found = [
                self._terms_of(word) if len(word) > _LONGEST_WORD else self._remembered(word)
                for word in words
            ]
            return list(chain.from_iterable(found))
        return list(chain.from_iterable(map(self._remembered, words)))

    def codes(self, text: str) -> list[Term]:
        """Return the terms for whole identifiers, codes and dotted numbers, such as `work_mem`."""
        text = " ".join(filterfalse(_NO_CODE.fullmatch, text.split()))
        names = [name for _, name in _RUN.findall(_normalised(text)) if _CODE.search(name)]
        return [term for name in names for term in self._remembered(name)[-1:]]

    def _terms_of(self, word: str) -> tuple[Term, ...]:
        """Return the terms of a word without spaces, by a short cut if it is a usual one."""
        if usual := _USUAL_WORD.fullmatch(word):
            stems = _filters(self.language).both.analyze(usual[1].lower()) if usual[1] else ()
            return (crc32(stems[0].encode()),) if stems else ()
        return self._terms_of_any(word)

    def _terms_of_any(self, word: str) -> tuple[Term, ...]:
        """Return the terms of a word without spaces, in any script and with any punctuation."""
        spellings: list[str] = []
        for unspaced, name in _RUN.findall(_normalised(word)):
            spellings += _pairs(unspaced) if unspaced else self._spellings(name)
        return tuple(crc32(spelling.encode()) for spelling in spellings)

    def _spellings(self, name: str) -> Iterator[str]:
        """Yield the stems of a name's parts, then the compound names in it, then all of it."""
        for part in _JOINER.split(name):
            humps = _HUMP.split(part)
            words = [*humps, part] if len(humps) > 1 else humps
            for word in words:
                yield from self._stems(word.casefold())
        if _JOINER.search(name) and len(name) <= 4 * _LONGEST_WORD:
            name = _folded(name.casefold())
            inner = [found for pattern in _INNER_NAMES for found in pattern.findall(name)]
            for inner_name in dict.fromkeys(inner):
                if inner_name != name and _JOINER.search(inner_name):
                    yield inner_name
            yield name

    def _stems(self, word: str) -> Iterator[str]:
        """Yield a word's stems, by its script's own stemmer if any.

        A stop word or a very long one has none. An Arabic or Hebrew one may have a second, without
        its particle.
        """
        script = None if word.isascii() else _OWN_STEMMERS.match(word)
        stop_words, stemmer, _ = _filters(str(script.lastgroup) if script else self.language)
        if 0 < len(word) <= _LONGEST_WORD and stop_words.analyze(word):
            word = _folded(word)
            for form in dict.fromkeys([word, _PARTICLES.sub("", word)]):
                yield from stemmer.analyze(form)


@cache
def analyzer_for(language: str = "english") -> Analyzer:
    """Return the process's one analyzer for a language. An unknown one raises InputError."""
    check_choice("language", language, get_args(Language))
    return Analyzer(language)


class _Filters(NamedTuple):
    stop_words: tantivy.TextAnalyzer
    stemmer: tantivy.TextAnalyzer
    both: tantivy.TextAnalyzer
    """For a word in ASCII, which needs no folding between the two."""


@cache
def _filters(language: str) -> _Filters:
    """Return tantivy's stop word filter, its stemmer, and the two chained, for a language."""

    def chained(*filters: Any) -> tantivy.TextAnalyzer:
        builder = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.raw())
        return reduce(tantivy.TextAnalyzerBuilder.filter, filters, builder).build()

    stop_words = [tantivy.Filter.stopword(language)]
    stemmer = tantivy.Filter.stemmer(language)
    try:
        chained(*stop_words)
    except ValueError:  # not every language has a list
        stop_words = []
    return _Filters(
        chained(*stop_words),
        chained(tantivy.Filter.ascii_fold(), stemmer),
        chained(*stop_words, stemmer),
    )


def _normalised(text: str) -> str:
    """Return the text in NFKC, with ASCII digits and hyphens and no invisible characters."""
    if text.isascii():
        return text
    text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text).translate(_DASHES))
    return str(_DIGIT.sub(lambda digit: str(unicodedata.digit(digit[0], 0)), text))


def _folded(word: str) -> str:
    """Return the word without its accents."""
    if word.isascii():
        return word
    return unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFD", word)))


def _pairs(run: str) -> list[str]:
    """Return what stands in for the words of unspaced text: some characters, and all pairs."""
    singles = _HAN.findall(run)
    is_korean = "가" <= run[0] <= "힣"
    if not singles and (len(run) == 1 or is_korean):
        singles = [run[0]]
    return [*singles, *map(str.__add__, run, run[1:])]
