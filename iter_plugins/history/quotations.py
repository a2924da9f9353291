"""Whether a quotation says what its source says."""

from __future__ import annotations

import html
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cached_property

import regex

from iter_plugins.text.markup import plain

_SIGN = r"(?:(?:[<>]=?|[\u2264\u2265\u2260\u00b1~\u2248]) ?|(?<![\w)%])[-+])"
_CURRENCY = r"(?:(?:\p{Sc}|(?<=[-+(])[a-z]{3}(?= ?\d)) ?)?"
_DIGITS = r"(?:(?<!\w)\.)?\d+(?:[.,:/^\u2044]\d+| \d{3}(?![\d,.]\d|\d)| \d\u2044\d)*"
_AMOUNT = rf"{_SIGN}*{_CURRENCY}[-+]?{_DIGITS}(?: ?%)?"
_SCALE = r"(?: ?(?:[kmb]|[mb]n|thousand|[mb]illion))?"
# A number is one token with its signs and brackets, so that a quotation cannot leave them out.
_TOKEN = regex.compile(
    rf"(?P<number>(?:\p{{Sc}} ?)?\( ?{_AMOUNT}{_SCALE} ?\)|{_AMOUNT})"
    r"|\b(?:a{1,3}|b{1,3}|c{1,3})[-+](?![\w+-]| (?:and|or) )"  # a grade or rating
    r"|[^\W\d_\u2e80-\u9fff]+(?:'[^\W\d_]+)*|[^\W_]"
    r"|(?P<sign>!=|[%\u2713-\u2718]|[\p{Sc}\p{Sm}--[|~]])|(?P<gap>\.\.\.)",
    regex.V1,
)
_GAP = re.compile(r"\[ ?(?:\.\.\.|\. \. \.) ?\]|\.\.\.|\. \. \.")
"""Matches the dots by which a quotation leaves words out."""
_NEGATION = re.compile(
    r"no|not|non|none|nor|never|neither|nothing|nobody|nowhere|cannot|without|except|unless"
    r"|hardly|barely|\w+n't|nicht|kein\w*|nie|ohne|ne|n'\w+|pas|jamais|sans|aucun\w*|nunca|sin"
    r"|n\u00e3o|sem|niet|geen|\u043d\u0435|\u043d\u0435\u0442|[\u4e0d\u6ca1\u65e0\u975e\u672a]"
)
_NUMBER_WORD = re.compile(
    r"zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|hundred|thousand"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|[mb]illion|half|twice|minus|negative"
)
_FOLDED = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u00ad\u200b", "")
)
"""Makes dashes and apostrophes plain, and drops invisible characters."""
_SUPERSCRIPT = re.compile(r"(?<=\d)(?=[\u00b2\u00b3\u00b9\u2070\u2074-\u207b])")
_FRACTION = re.compile(r"(?<=\d)(?=[\u00bc-\u00be\u2150-\u215e])")
# What a reader leaves out of a quotation: footnote marks, and hyphens at the ends of lines.
_TYPESETTING = re.compile(
    r"\[\^?\d{1,3}\]|(?<=[^\W\d][.,]|[^\W\d]{2})[\u00b2\u00b3\u00b9\u2074-\u2079]+|(?<=[a-z])-\n(?=[a-z])"
)
# Links of wikis and of Sphinx, of which a reader sees only the label or the last name.
_LABELLED_LINK = re.compile(
    r"\[\[[^\[\]|\n]{1,200}\|([^\[\]\n]{1,200})\]\]"
    r"|:[a-z:]{1,20}:`(?:~[\w.]{1,200}\.)?([^`<]{1,200})(?:<[^`]{1,200}>)?`"
)
_BLOCK_QUOTE = re.compile(r"^ *>+(?! ?\W?\d)", re.MULTILINE)


def readings_of(text: str) -> list[Quotable]:
    """Return the text as it stands and, where that differs, as a reader would copy it."""
    copied = _TYPESETTING.sub("", html.unescape(text))
    copied = _LABELLED_LINK.sub(r"\1\2", copied)
    return list(map(Quotable, dict.fromkeys([text, copied])))


class Quotable:
    """A source's text. Case, markup and punctuation do not count, apart from a number's."""

    def __init__(self, text: str) -> None:
        self._text = text

    def holds(self, quote: str) -> bool:
        """Return whether the quotation is here, and its gaps drop no negation, number or sign.

        It does not hold where the text has a negation right before it, or if it has no words.
        """
        quote = re.sub(r"(?i)\[sic\]", "", _normalised(quote))
        # Words in square brackets were put in, and must be the source's like any other.
        parts = [_words(part.replace("[", "").replace("]", "")) for part in _GAP.split(quote)]
        as_written = _words(quote)  # the dots or brackets may be the source's own
        return self._holds_in_order([as_written]) or self._holds_in_order(list(filter(None, parts)))

    def _holds_in_order(self, parts: Sequence[list[str]]) -> bool:
        """Return whether the text has these runs of words in order, with harmless gaps between.

        The first run must not follow a negation.
        """
        if not parts or not parts[0]:
            return False
        first, *rest = parts
        ends = {at + len(first) for at in self._starts_of(first) if not self._is_negated(at)}
        for part in rest:
            reachable = self._reachable_from(ends)
            ends = {at + len(part) for at in self._starts_of(part) if at in reachable}
        return bool(ends)

    def _starts_of(self, part: list[str]) -> Iterator[int]:
        """Yield each position at which the text has this run of words."""
        for at in self._places.get(part[0], ()):
            if self._words[at : at + len(part)] == part:
                yield at

    def _reachable_from(self, ends: set[int]) -> set[int]:
        """Return the positions that a gap from one of `ends` reaches without changing the sense."""
        reachable: set[int] = set()
        for at in ends:
            while at < len(self._tokens) and at not in reachable:
                reachable.add(at)
                if _changes_the_sense(self._tokens[at]):
                    break
                at += 1
        return reachable

    def _is_negated(self, at: int) -> bool:
        """Return whether a negation stands right before this position, in the same clause."""
        if not at or not _NEGATION.fullmatch(self._tokens[at - 1][0]):
            return False
        negation, token = self._tokens[at - 1 : at + 1]
        return token.string[negation.end() : token.start()].strip(" \t\n*_") in ("", "-")

    @cached_property
    def _tokens(self) -> list[re.Match[str]]:
        return list(_TOKEN.finditer(_normalised(self._text)))

    @cached_property
    def _words(self) -> list[str]:
        return list(map(_word_of, self._tokens))

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        """The positions of each word."""
        places: dict[str, list[int]] = {}
        for at, word in enumerate(self._words):
            places.setdefault(word, []).append(at)
        return places


def _changes_the_sense(token: re.Match[str]) -> bool:
    """Return whether a token must not be left out: a number, a sign, dots or a negation."""
    word = token[0]
    return bool(token.lastgroup or _NEGATION.fullmatch(word) or _NUMBER_WORD.fullmatch(word))


def _normalised(text: str) -> str:
    """Return the text in lower case, without markup, and with one form of each character."""
    text = _SUPERSCRIPT.sub("^", _BLOCK_QUOTE.sub("", plain(text)))
    text = _FRACTION.sub(" ", text)
    return unicodedata.normalize("NFKC", text).translate(_FOLDED).casefold()


def _words(normalised: str) -> list[str]:
    """Return the words, numbers and signs of a normalised text, in the form that is compared."""
    return list(map(_word_of, _TOKEN.finditer(normalised)))


def _word_of(token: re.Match[str]) -> str:
    """Return the token's text without spaces and apostrophes."""
    return token[0].replace(" ", "").replace("'", "")
