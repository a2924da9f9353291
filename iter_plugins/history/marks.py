"""Where an answer cites, and what it quotes there. Models do both in many ways."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from urllib.parse import unquote

from iter_plugins.history.source_lists import HEADING, SourceList, numbers_in, source_list_in
from iter_plugins.text.urls import canonical_url

_LABEL = r"(?:doc(?:ument)?[ _-]?ids?|ids?|sources?|refs?|cite|doc)\s*[:=]\s*"
_BRACKETS = r"\[(?:[^\[\]\n]|\[[^\[\]\n]{0,200}\]){1,2000}\]"
_CANDIDATE = re.compile(
    r"(?P<fence>^ *(```|~~~)(?s:.*?)(?:^ *\2|\Z))"
    rf"|!?(?P<label>{_BRACKETS})\((?P<target>(?:[^\s()]|\([^\s()]*\)){{1,2000}})"
    r"(?: \"[^\"\n]*\")?\)"
    rf"|(?P<brackets>{_BRACKETS}|\u3010[^\u3011\n]{{1,2000}}\u3011)"
    r"|(?P<parentheses>\((?:[^()\[\]\n]|(?<=\w)\([^\s()]{1,200}\)){1,2000}\))"
    r"|(?P<code>`[^`\n]{1,1000}`)"
    r"|(?P<url>https?://(?:[^\s()<>\[\]\"`|]|\([^\s()]{0,200}\)){1,2000}(?<![.,;:!?'*]))"
    r"|(?P<bare>(?i:docid:? +)?\w(?:[\w./#:~@%&?=+-]{0,2000}[\w/])?)",
    re.MULTILINE,
)
_LABELLED = re.compile(rf"(?i)(?:docid |{_LABEL})")
_ASIDE = re.compile(r"(?i)(?:see also|see|also|cf\.|e\.g\.,?|per|from|in) ")
_SEPARATOR = re.compile(r"\s*[;|]\s*|,\s*|\s+(?:and|&)\s+")
_NO_ID = re.compile(r"(?i)sic|x|notes?|updated?|edit(ed)?|redacted|optional|unknown|todo|source|ok")
# A quotation may run over a line's end, but not over a blank line.
_QUOTED = r"((?:[^{}\n]|\n(?![ \t]*\n)){{1,20000}}+)"
_IN_SINGLE_QUOTES = r"((?:[^'\u2018\u2019\n]|(?<=\w)['\u2019](?=\w)|\n(?![ \t]*\n)){1,3000}+)"
_QUOTATION = re.compile(
    "|".join(
        [
            r"(?P<code>^ *```(?s:.*?)(?:^ *```|\Z)|`[^`\n]{1,1000}`)",
            *(
                opening + _QUOTED.format(opening + closing) + closing
                for opening, closing in (
                    "\u201c\u201d",
                    "\u201e\u201c",
                    "\u201e\u201d",
                    "\u00ab\u00bb",
                    "\u00bb\u00ab",
                    "\u300c\u300d",
                )
            ),
            r'(?<![\w"])["\u201c]' + _QUOTED.format('"\u201d') + '["\u201d]',
            rf"(?<![\w'\]).])['\u2018](?=\S){_IN_SINGLE_QUOTES}['\u2019]",
            r"(?P<block>(?:^ {0,6}> ?.+\n?)+)",
        ]
    ),
    re.MULTILINE,
)
_NO_ABBREVIATION = (
    r"(?<!\b[A-Z])(?<!\b(?:Dr|Mr|Ms|St|No|Co|vs))(?<!\b(?:Mrs|Inc|Ltd|Fig))(?<!Prof|Corp)"
)
_NEW_SENTENCE = re.compile(
    _NO_ABBREVIATION + r"[.!?]\W*\s+[*_]*[A-Z]|\n\s*(?:[-*]|\d+\.) |\n\s*\n(?=\s*\w)"
)
# A sentence that only says where the one before it is from, such as "See [id]".
_POINTER = re.compile(
    r"(?i)\b(?:see(?: also)?|sources?|cf|per|from|in|according to|ref(?:erence)?s?|citation)\W*\Z"
)
# What leads from a citation to a quotation of it in the next sentence, or in a list.
_INTRODUCTION = re.compile(
    r"(?i)(?:\b(?:says?|said|states?|stated|reads?|notes?|adds?|writes?|wrote)(?: that)?|:)"
    r"(?:\s*[-*] [^\n]*\n)*[\s,:*>-]*\Z"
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
        self._aliases = _aliases_of(known)

    def knows(self, name: str) -> bool:
        return name in self._known

    def resolved(self, name: str) -> str:
        """The known name that this one spells differently, or else the name itself."""
        if name in self._known:
            return name
        return self._aliases.get(canonical_url(name) if name.startswith(_WEB) else name, name)

    def in_brackets(self, text: str) -> list[str]:
        """The first part must be a name. Later ones may say where in it, as "line 4" does."""
        found, is_labelled = list[str](), False
        is_one = self.knows(text) or self.knows(self.resolved(_LABELLED.sub("", text, 1)))
        for part in [text] if is_one else _SEPARATOR.split(text):
            name = part.strip("^`*\"' ").partition("\u2020")[0]
            name = name[aside.end() :] if (aside := _ASIDE.match(name)) else name
            if label := _LABELLED.match(name):
                name, is_labelled = name[label.end() :].strip("`*\"'"), True
            if re.fullmatch(r"#\d+", name) and found:  # a further piece
                name = found[-1].partition("#")[0] + name
            without_aside = name.partition(" (")[0] if name.endswith(")") else name
            spellings = map(self.resolved, [part, name, unquote(name), without_aside])
            name = next(filter(self.knows, spellings), without_aside)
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


def _aliases_of(names: Collection[str]) -> dict[str, str]:
    """The name that each canonical URL stands for, and each path that lacks its first folders."""
    meanings = defaultdict[str, list[str]](list)
    aliases: dict[str, str] = {}
    for name in names:
        if name.startswith(_WEB):
            aliases.setdefault(canonical_url(name), name)
            continue
        for slash in re.finditer("/", name):
            meanings[name[slash.end() :]].append(name)
    for ending, paths in meanings.items():
        if len(paths) == 1 and _is_distinct(ending):
            aliases[ending] = paths[0]
    return aliases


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
    quotations = [found for found in _QUOTATION.finditer(answer) if not found["code"]]
    quoted = bytearray(len(answer) + 1)
    for one in (one for one in quotations if not one["block"]):
        quoted[one.start() : one.end()] = b"\1" * len(one[0])
    marks: list[Mark] = []
    source_list = source_list_in(answer)
    listed = _listed_marks(answer, source_list, names) if source_list else {}
    numbered = {
        number: mark.ids
        for number, mark in listed.items()
        if number.isdecimal()
        and source_list
        and (source_list.is_bracketed or not names.knows(number))
    }
    aside_from = next((found.end() for found in HEADING.finditer(answer)), len(answer))
    for mark in _marks(answer, 0, len(answer), names, aside_from, numbered):
        if source_list and source_list.start <= mark.start < source_list.end:
            continue
        # Inside a quotation, brackets are an editor's, and an id is the source's own word.
        if quoted[mark.start] and not (answer[mark.start] == "[" and _is_distinct(mark.ids[0])):
            continue
        if marks and not mark.label and not answer[marks[-1].end : mark.start].strip(" ,;"):
            marks[-1].ids += mark.ids
            marks[-1].end = mark.end
        else:
            marks.append(mark)
    for quotation in quotations:
        if not (source_list and source_list.start <= quotation.start() < source_list.end):
            _attach(quotation, answer, marks)
    cited = {name for mark in marks for name in mark.ids}
    uncited = [mark for mark in listed.values() if not cited.issuperset(mark.ids)]
    return sorted([*marks, *uncited], key=_start_of)


def _listed_marks(answer: str, source_list: SourceList, names: Names) -> dict[str, Mark]:
    """What each entry of the list cites. One that names nothing known is cited by its text."""
    listed = {}
    for number, (start, end) in source_list.entries.items():
        text = " ".join(answer[start:end].split())
        ends = [text[found.end() :] for found in re.finditer(r"(?::|,| [-\u2013\u2014]) ", text)]
        whole = [names.resolved(part.strip('*_`[]"')) for part in [text, *ends]]
        inside = [name for mark in _marks(answer, start, end, names, 0, {}) for name in mark.ids]
        # An address decides, so that a true title cannot vouch for an invented one.
        urls = [name for name in inside if name.startswith(_WEB)]
        ids = urls or list(filter(names.knows, whole))[:1] or inside or [text]
        listed[number] = Mark(start, end, ids)
    return listed


def _marks(
    answer: str,
    start: int,
    end: int,
    names: Names,
    aside_from: int,
    numbered: Mapping[str, list[str]],
) -> Iterator[Mark]:
    """`numbered` has the ids behind the numbers of the answer's list of sources."""
    subscripted = -1
    for found in _CANDIDATE.finditer(answer, start, end):
        kind, text, label, ids = found.lastgroup, found[0], "", list[str]()
        if kind == "target":
            target = names.resolved(found["target"].strip("<>"))
            label = found["label"][1:-1]
            label = "" if numbers_in(label.strip("[]")) else label
            ids = [target] * names.is_unmistakable(target, is_aside=True)
        elif kind == "brackets":
            ids = names.in_brackets(text[2:-2] if text[:2] + text[-2:] == "[[]]" else text[1:-1])
            numbers = numbers_in(text[1:-1]) if numbered else []
            if numbers and (not ids or not numbered.keys().isdisjoint(numbers)):
                ids = [name for number in numbers for name in numbered.get(number, [number])]
            before = answer[max(found.start() - 20, 0) : found.start()]
            if found.start() == subscripted or _is_subscript(before, ids, names):
                ids, subscripted = [], found.end()
        elif kind == "parentheses":
            inner = list(_marks(answer, found.start() + 1, found.end() - 1, names, 0, numbered))
            ids = names.in_brackets(text[1:-1]) if _LABELLED.match(text, 1) else []
            # Words beside the ids are the answer's own, and stay.
            spans = pairwise(
                [found.start(), *(at for one in inner for at in (one.start, one.end)), found.end()]
            )
            rest = "".join(answer[a:b] for a, b in list(spans)[::2])
            label = text * (not ids and bool(re.search(r"\w", _ASIDE.sub("", rest))))
            ids = ids or [name for one in inner for name in one.ids]
        elif kind in ("code", "url", "bare"):
            name, label = text.strip("`"), text
            if kind == "url" or "#" in name:
                name = names.resolved(name)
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
    if quotation["block"]:
        text = re.sub(r"(?m)^ *> ?", "", text)
        text = re.sub(
            r"(?:^|(?<=[.!?\"\u201d]))\s+(?:\u2014|--)[^.\n]{0,80}\s*\Z", "", text
        )  # its author
    if quotation["block"] and (inner := _QUOTATION.match(text)):
        text = inner[0]
    beside = list(inside)
    for mark in marks[first_after : first_after + 1]:
        gap = answer[end - 2 : mark.start + 1] if mark.start - end < _FURTHEST_QUOTATION else None
        if gap is not None and _is_one_thought(gap):
            beside.append(mark)
    for mark in marks[max(first_inside - 1, 0) : first_inside]:
        is_near = 0 <= start - mark.end < _FURTHEST_QUOTATION
        between = answer[mark.end : start] if is_near else ""
        breaks = len(_NEW_SENTENCE.findall(between))
        is_introduced = _INTRODUCTION.search(between) and (breaks == 1 or "\n" in between)
        if is_near and (not breaks or is_introduced):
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
