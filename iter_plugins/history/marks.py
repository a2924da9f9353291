"""Where an answer cites, and what it quotes there. Models do both in many ways."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from urllib.parse import unquote

_LABEL = r"(?:doc(?:ument)?[ _-]?ids?|ids?|sources?|refs?|cite|doc)\s*[:=]\s*"
_BRACKETS = r"\[(?:[^\[\]\n]|\[[^\[\]\n]{0,200}\]){1,2000}\]"
_CANDIDATE = re.compile(
    r"(?P<fence>^ *(```|~~~)(?s:.*?)(?:^ *\2|\Z))"
    rf"|!?(?P<label>{_BRACKETS})\((?P<target>(?:[^\s()]|\([^\s()]*\)){{1,2000}})"
    r"(?: \"[^\"\n]*\")?\)"
    rf"|(?P<brackets>{_BRACKETS}|\u3010[^\u3011\n]{{1,2000}}\u3011)"
    r"|(?P<parentheses>\([^()\[\]\n]{1,2000}\))"
    r"|(?P<code>`[^`\n]{1,1000}`)"
    r"|(?P<bare>(?i:docid:? +)?\w(?:[\w./#:~@%&?=+-]{0,2000}[\w/])?)",
    re.MULTILINE,
)
_LABELLED = re.compile(rf"(?i)(?:docid |{_LABEL})")
_ASIDE = re.compile(r"(?i)(?:see also|see|also|cf\.|e\.g\.,?|per|from|in) ")
_SEPARATOR = re.compile(r"\s*[;|]\s*|,\s*|\s+(?:and|&)\s+")
_SOURCE_LIST = re.compile(r"(?im)^\W*(?:sources?|references?|citations?)\W*(?::|$)")
_NO_ID = re.compile(r"(?i)sic|x|notes?|updated?|edit(ed)?|redacted|optional|unknown|todo|source|ok")
# A quotation may run over a line's end, but not over a blank line.
_QUOTED = r"((?:[^{}\n]|\n(?![ \t]*\n)){{1,20000}}+)"
_IN_SINGLE_QUOTES = r"((?:[^'\u2018\u2019\n]|(?<=\w)['\u2019](?=\w)|\n(?![ \t]*\n)){1,3000}+)"
_QUOTATION = re.compile(
    "|".join(
        [
            *(
                opening + _QUOTED.format(opening + closing) + closing
                for opening, closing in (
                    "\u201c\u201d",
                    "\u201e\u201c",
                    "\u00ab\u00bb",
                    "\u300c\u300d",
                )
            ),
            r'(?<![\w"])"' + _QUOTED.format('"') + '"',
            rf"(?<![\w'\]).])['\u2018](?=\S){_IN_SINGLE_QUOTES}['\u2019]",
            r"(?P<block>(?:^> ?.+\n?)+)",
        ]
    ),
    re.MULTILINE,
)
_NEW_SENTENCE = re.compile(r"[.!?]\W*\s+[*_]*[A-Z]|\n\s*(?:[-*]|\d+\.) |\n\s*\n(?=\s*\w)")
# A sentence that only says where the one before it is from, such as "See [id]".
_POINTER = re.compile(
    r"(?i)\b(?:see(?: also)?|sources?|cf|per|from|in|according to|ref(?:erence)?s?|citation)\W*\Z"
)
_FURTHEST_QUOTATION = 300
_WEB = ("https://", "http://")


@dataclass
class Mark:
    """One place in the answer, which may cite several passages."""

    start: int
    end: int
    ids: list[str]
    label: str = ""
    """What must stay of it when it becomes a footnote."""
    quotes: list[str] = field(default_factory=list)


class Names:
    """The ids, documents, sources and titles that a run knows. Others go by their likeness."""

    def __init__(
        self, known: Collection[str], ids: Collection[str], given: Collection[str], read: str
    ) -> None:
        self._known, self._given, self._read = known, given, read
        self._patterns, self._shapes = set(map(_pattern, ids)), set(map(_shape, ids))
        self._hosts = {name.split("/")[2] for name in known if name.startswith(_WEB)}
        self._has_urls = any("://" in name for name in ids)

    def knows(self, name: str) -> bool:
        return name in self._known

    def in_brackets(self, text: str) -> list[str]:
        """The first part must be a name. Later ones may say where in it, as "line 4" does."""
        found, is_labelled = list[str](), False
        is_one = text in self._known or _LABELLED.sub("", text, 1) in self._known
        for part in [text] if is_one else _SEPARATOR.split(text):
            name = part.strip("^`*\"' ").partition("\u2020")[0]
            name = name[aside.end() :] if (aside := _ASIDE.match(name)) else name
            if label := _LABELLED.match(name):
                name, is_labelled = name[label.end() :].strip("`*\"'"), True
            if re.fullmatch(r"#\d+", name) and found:  # a further piece
                name = found[-1].partition("#")[0] + name
            spellings = [part, name, unquote(name), name.partition(" (")[0]]
            name = next(filter(self.knows, spellings), spellings[-1])
            if name and (self._may_be_one(name) or label or (is_labelled and " " not in name)):
                found.append(name)
            elif not found:
                return []
        return found

    def _may_be_one(self, name: str) -> bool:
        if name in self._known or "://" in name:
            return self.is_unmistakable(name) or name in self._known
        is_coded = " " not in name and _is_distinct(name) and re.search(r"[^\W\d]", name)
        is_alike = _shape(name) in self._shapes or re.search(r".#\d+$", name)
        return bool(is_coded or is_alike) and not _NO_ID.fullmatch(name)

    def is_unmistakable(self, name: str, *, is_aside: bool = False) -> bool:
        """Outside of brackets. What looks like an id counts as an aside, or if it is made up."""
        if name.startswith(_WEB):
            return name in self._known or self._has_urls or name.split("/")[2] in self._hosts
        if re.fullmatch(r".+#\d+", name):
            return name.rpartition("#")[0] in self._known or _shape(name) in self._shapes
        is_alike = name in self._known or _pattern(name) in self._patterns
        is_alike = is_alike and (is_aside or name not in self._read)
        return _is_distinct(name) and (name in self._given or is_alike)


def _pattern(name: str) -> str:
    """With its hashes and numbers blanked."""
    return re.sub(
        r"\d+",
        "9",
        re.sub(r"(?<![^\W_])[0-9a-f]{5,}(?![^\W_])", lambda run: "@" * len(run[0]), name),
    )


def _shape(name: str) -> str:
    return re.sub(r"[^\W\d_]+", "a", _pattern(name))


def _is_distinct(name: str) -> bool:
    """No word, number or date."""
    is_plain = re.fullmatch(r"[^\W\d_]+(?:[ '-][^\W\d_]+)*|[\d\W]{0,10}|\d+|(?:\w\.)+\w?", name)
    return not is_plain and not name.isspace()


def marks_in(answer: str, names: Names) -> list[Mark]:
    quotations = list(_QUOTATION.finditer(answer))
    quoted = bytearray(len(answer) + 1)
    for one in (one for one in quotations if not one["block"]):
        quoted[one.start() : one.end()] = b"\1" * len(one[0])
    listing = next((found.end() for found in _SOURCE_LIST.finditer(answer)), len(answer))
    marks: list[Mark] = []
    for mark in _marks(answer, 0, len(answer), names, listing):
        # Inside a quotation, brackets are an editor's, and an id is the source's own word.
        if quoted[mark.start] and not (answer[mark.start] == "[" and _is_distinct(mark.ids[0])):
            continue
        if marks and not mark.label and not answer[marks[-1].end : mark.start].strip(" ,;"):
            marks[-1].ids += mark.ids
            marks[-1].end = mark.end
        else:
            marks.append(mark)
    for quotation in quotations:
        _attach(quotation, answer, marks)
    return marks


def _marks(answer: str, start: int, end: int, names: Names, aside_from: int) -> Iterator[Mark]:
    subscripted = -1
    for found in _CANDIDATE.finditer(answer, start, end):
        kind, text, label, ids = found.lastgroup, found[0], "", list[str]()
        if kind == "target":
            target, label = found["target"].strip("<>"), found["label"][1:-1]
            ids = [target] * names.is_unmistakable(target, is_aside=True)
        elif kind == "brackets":
            ids = names.in_brackets(text[2:-2] if text[:2] + text[-2:] == "[[]]" else text[1:-1])
            before = answer[max(found.start() - 20, 0) : found.start()]
            if found.start() == subscripted or _is_subscript(before, ids, names):
                ids, subscripted = [], found.end()
        elif kind == "parentheses":
            inner = list(_marks(answer, found.start() + 1, found.end() - 1, names, 0))
            ids = names.in_brackets(text[1:-1]) if _LABELLED.match(text, 1) else []
            # Words beside the ids are the answer's own, and stay.
            spans = pairwise(
                [found.start(), *(at for one in inner for at in (one.start, one.end)), found.end()]
            )
            rest = "".join(answer[a:b] for a, b in list(spans)[::2])
            label = text * (not ids and bool(re.search(r"\w", _ASIDE.sub("", rest))))
            ids = ids or [name for one in inner for name in one.ids]
        elif kind in ("code", "bare"):
            name, label = text.strip("`"), text
            if name.lower().startswith(("docid:", "docid ")) or re.fullmatch(
                r"\[[^\]]*[^\W\d][^\]]*\]", name
            ):
                ids = names.in_brackets(name.strip("[]"))
            else:
                before = answer[max(found.start() - 200, 0) : found.start()].rpartition("\n")[2]
                is_aside = found.start() >= aside_from or before.count("(") > before.count(")")
                ids = [name] * names.is_unmistakable(name, is_aside=is_aside)
        if ids:
            yield Mark(found.start(), found.end(), ids, label)


def _is_subscript(before: str, ids: Sequence[str], names: Names) -> bool:
    """As in a[0] or row[key]. Some models do put a citation right behind a word."""
    if not (word := re.search(r"[\w.]*[\w)]\Z", before, re.ASCII)):
        return False
    is_prose = re.fullmatch(r"[A-Za-z]{3,}|\d+|.*\)", word[0]) and "0" not in ids
    return not ids or not (_is_distinct(ids[0]) or (is_prose and names.knows(ids[0])))


def _attach(quotation: re.Match[str], answer: str, marks: Sequence[Mark]) -> None:
    """To the next citation in its sentence, or else to the one before."""
    start, end = quotation.span()
    first_inside, first_after = (bisect_left(marks, at, key=_start_of) for at in (start, end))
    inside = marks[first_inside:first_after]
    text = answer[start : inside[0].start] if inside else next(filter(None, quotation.groups()))
    text = re.sub(r"(?m)^> ?", "", text)
    if quotation["block"] and (inner := _QUOTATION.match(text)):
        text = inner[0]
    beside = list(inside)
    for mark in marks[first_after : first_after + 1]:
        gap = answer[end - 2 : mark.start + 1] if mark.start - end < _FURTHEST_QUOTATION else None
        if gap is not None and _is_one_thought(gap):
            beside.append(mark)
    for mark in marks[max(first_inside - 1, 0) : first_inside]:
        is_near = 0 <= start - mark.end < _FURTHEST_QUOTATION
        if is_near and not _NEW_SENTENCE.search(answer, mark.end, start):
            beside.append(mark)
    if beside and re.search(r"\w\W+\w|\d|[^\0-\u2e7f]{4}", text):  # one word is a term
        beside[0].quotes.append(text.strip())


def _start_of(mark: Mark) -> int:
    return mark.start


def _is_one_thought(gap: str) -> bool:
    """Whether the text from a quotation to a citation is one sentence, or ends in a pointer."""
    breaks = list(_NEW_SENTENCE.finditer(gap))
    if len(breaks) != 1:
        return not breaks
    sentence = gap[breaks[0].end() - 1 : -1]
    return len(sentence.split()) <= 5 and bool(_POINTER.search(sentence))
