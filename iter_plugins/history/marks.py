"""Where an answer cites, and what it quotes there. Models do both in many ways."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote

from iter_plugins.history.source_lists import HEADING, SourceList, numbers_in, source_list_in
from iter_plugins.text.urls import canonical_url

_LABEL = r"(?:doc(?:ument)?[ _-]?ids?|ids?|sources?|refs?|cit(?:e|ations?)|doc)\s*[:=]\s*"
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
"""Matches what may be a citation: a link, brackets, parentheses, code, a URL or a word."""
_LABELLED = re.compile(rf"(?i)(?:docid |{_LABEL})")
_ASIDE = re.compile(r"(?i)(?:see also|see|also|cf\.|e\.g\.,?|per|from|in) ")
_SEPARATOR = re.compile(r"\s*[;|]\s*|,\s*|\s+(?:and|&)\s+")
_NO_ID = re.compile(r"(?i)sic|x|notes?|updated?|edit(ed)?|redacted|optional|unknown|todo|source|ok")
"""Matches words that are often in brackets without being ids."""
# A quotation may run over a line's end. Only `_OF_PARAGRAPHS` runs over a blank line.
_QUOTED = r"((?:[^{}\n]|\n(?![ \t]*\n)){{1,20000}}+)"
_IN_SINGLE_QUOTES = r"((?:[^'\u2018\u2019\n]|(?<=\w)['\u2019](?=\w)|\n(?![ \t]*\n)){1,3000}+)"
# Without brackets, so that a stray mark cannot swallow a citation. Each may open with a mark.
_PARAGRAPH = r'(?:[^"\u201c\u201d\[(\n]|\n(?![ \t]*\n)){1,3000}+'
_OF_PARAGRAPHS = rf'({_PARAGRAPH}(?:\n\s*+["\u201c]?{_PARAGRAPH}){{1,10}}+)'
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
            rf'(?<![\w"])["\u201c](?=\S){_OF_PARAGRAPHS}(?<=\S)["\u201d](?!\w)',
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
"""A quotation belongs to a citation only if fewer characters than this lie between them."""
_POINTER_WORDS = 5
"""The most words in a sentence that only points to a source."""
_SUBSCRIPT_CONTEXT_CHARS = 20
"""How far back from a bracket to look for a word that it may be a subscript of."""
_ASIDE_CONTEXT_CHARS = 200
"""How far back from a name to look for an open parenthesis."""
_WEB = ("https://", "http://")
_AUTHOR = re.compile(r"(?:^|(?<=[.!?\"\u201d]))\s+(?:\u2014|--)[^.\n]{0,80}\s*\Z")
"""Matches the dash and name that may end a block quotation."""
_MORE_THAN_A_TERM = re.compile(r"\w\W+\w|\d|[^\0-\u2e7f]{4}")
"""Matches two words, a digit or four CJK characters. One word in quotation marks is a term."""


@dataclass
class Mark:
    """One place in the answer, which may cite several passages."""

    start: int
    end: int
    ids: list[str]
    label: str = ""
    """The text that must stay when the mark becomes a footnote, such as a link's words."""
    quotes: list[str] = field(default_factory=list)


class Names:
    """Recognises the ids, documents, sources and titles that a run knows, and look-alikes."""

    def __init__(
        self, known: Collection[str], ids: Collection[str], given: Collection[str], read: str
    ) -> None:
        """Learn the names of one run.

        Args:
            known: Every name that stands for a passage.
            ids: The ids and URLs whose form a made-up name may imitate.
            given: The ids of the passages whose text was shown.
            read: All the names and text that the model has read.
        """
        self._known = known
        self._given = given
        self._read = read
        self._patterns = set(map(_pattern, ids))
        self._shapes = set(map(_shape, ids))
        self._hosts = {name.split("/")[2] for name in known if name.startswith(_WEB)}
        self._has_urls = any("://" in name for name in ids)
        self._aliases = _aliases_of(known)

    def knows(self, name: str) -> bool:
        """Return whether a passage goes by exactly this name. `resolved` finds other spellings."""
        return name in self._known

    def resolved(self, name: str) -> str:
        """Return the known name that this one spells differently, or else the name itself."""
        if name in self._known:
            return name
        return self._aliases.get(canonical_url(name) if name.startswith(_WEB) else name, name)

    def in_brackets(self, text: str) -> list[str]:
        """Return the names that the text between a pair of brackets cites, known or look-alike.

        If its first part is no name, there are none. Later ones may say where, as "line 4" does.
        """
        found: list[str] = []
        is_labelled = False
        is_one_name = self.knows(text) or self.knows(self.resolved(_LABELLED.sub("", text, 1)))
        parts = [text] if is_one_name else _SEPARATOR.split(text)
        for part in parts:
            name = part.strip("^`*\"' ").partition("\u2020")[0]
            if aside := _ASIDE.match(name):
                name = name[aside.end() :]
            if label := _LABELLED.match(name):
                name = name[label.end() :].strip("`*\"'")
                is_labelled = True
            if re.fullmatch(r"#\d+", name) and found:  # a further chunk
                name = found[-1].partition("#")[0] + name
            without_aside = name.partition(" (")[0] if name.endswith(")") else name
            spellings = map(self.resolved, [part, name, unquote(name), without_aside])
            name = next(filter(self.knows, spellings), without_aside)
            if name and (self._may_be_name(name) or label or (is_labelled and " " not in name)):
                found.append(name)
            elif not found:
                return []
        return found

    def _may_be_name(self, name: str) -> bool:
        """Return whether text in brackets is a known name, or looks like an id."""
        if name in self._known or "://" in name:
            return self.is_unmistakable(name) or name in self._known
        is_coded = " " not in name and _is_distinct(name) and re.search(r"[^\W\d]", name)
        is_alike = _shape(name) in self._shapes or re.search(r".#\d+$", name)
        return bool(is_coded or is_alike) and not _NO_ID.fullmatch(name)

    def is_unmistakable(self, name: str, *, is_aside: bool = False) -> bool:
        """Return whether the name is a citation even without brackets round it.

        The id of a shown passage is, unless it could be plain words or a number. A look-alike
        counts in an aside, such as parentheses, or if it is made up. Any URL counts once the run's
        ids have URLs.
        """
        if name.startswith(_WEB):
            return name in self._known or self._has_urls or name.split("/")[2] in self._hosts
        if re.fullmatch(r".+#\d+", name):
            return name.rpartition("#")[0] in self._known or _shape(name) in self._shapes
        is_alike = name in self._known or _pattern(name) in self._patterns
        is_alike = is_alike and (is_aside or name not in self._read)
        return _is_distinct(name) and (name in self._given or is_alike)


def _aliases_of(names: Collection[str]) -> dict[str, str]:
    """Return the name behind each canonical URL, and each path that lacks its first folders.

    A shortened path is left out if it fits several names or could be a plain word.
    """
    meanings: defaultdict[str, list[str]] = defaultdict(list)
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
    """Return the name with its hashes and numbers blanked: "doc-12" gives "doc-9"."""
    blanked = re.sub(r"(?<![^\W_])[0-9a-f]{5,}(?![^\W_])", lambda run: "@" * len(run[0]), name)
    return re.sub(r"\d+", "9", blanked)


def _shape(name: str) -> str:
    """Return the name with its words blanked too: "doc-12" gives "a-9"."""
    return re.sub(r"[^\W\d_]+", "a", _pattern(name))


def _is_distinct(name: str) -> bool:
    """Return whether the name cannot be taken for plain words, a number or a date."""
    is_plain = re.fullmatch(r"[^\W\d_]+(?:[ '-][^\W\d_]+)*|[\d\W]{0,10}|\d+|(?:\w\.)+\w?", name)
    return not is_plain and not name.isspace()


def marks_in(answer: str, names: Names) -> list[Mark]:
    """Return the places where the answer cites, in order, each with its quotations.

    An entry of its list of sources is a mark too, unless the text already cites what it names.
    """
    quotations = [found for found in _QUOTATION.finditer(answer) if not found["code"]]
    source_list = source_list_in(answer)
    listed: dict[str, Mark] = {}
    numbered: dict[str, list[str]] = {}
    list_span = range(0)
    if source_list:
        list_span = range(source_list.start, source_list.end)
        listed = _listed_marks(answer, source_list, names)
        for number, mark in listed.items():
            if number.isdecimal() and (source_list.is_bracketed or not names.knows(number)):
                numbered[number] = mark.ids
    heading = HEADING.search(answer)
    aside_from = heading.end() if heading else len(answer)
    found_marks = _marks(answer, 0, len(answer), names, aside_from, numbered)
    in_text = [mark for mark in found_marks if mark.start not in list_span]
    marks = _merged(_outside_quotations(in_text, quotations, answer), answer)
    for quotation in quotations:
        if quotation.start() not in list_span:
            _attach(quotation, answer, marks)
    cited = {name for mark in marks for name in mark.ids}
    uncited = [mark for mark in listed.values() if not cited.issuperset(mark.ids)]
    return sorted([*marks, *uncited], key=_start_of)


def _outside_quotations(
    marks: Iterable[Mark], quotations: Iterable[re.Match[str]], answer: str
) -> Iterator[Mark]:
    """Yield the marks outside inline quotations, and those inside that are a bracketed id."""
    is_quoted = bytearray(len(answer) + 1)
    for quotation in quotations:
        if not quotation["block"]:
            is_quoted[quotation.start() : quotation.end()] = b"\1" * len(quotation[0])
    for mark in marks:
        # Inside a quotation, brackets are an editor's, and an id is the source's own word.
        if not is_quoted[mark.start] or (answer[mark.start] == "[" and _is_distinct(mark.ids[0])):
            yield mark


def _merged(marks: Iterable[Mark], answer: str) -> list[Mark]:
    """Return the marks with neighbours such as "[a], [b]" joined, by changing the first of them."""
    merged: list[Mark] = []
    for mark in marks:
        if merged and not mark.label and not answer[merged[-1].end : mark.start].strip(" ,;"):
            merged[-1].ids += mark.ids
            merged[-1].end = mark.end
        else:
            merged.append(mark)
    return merged


def _listed_marks(answer: str, source_list: SourceList, names: Names) -> dict[str, Mark]:
    """Return a mark for each entry of the list of sources, by its number.

    An entry that names nothing known is cited by its text.
    """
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
    """Yield the marks between `start` and `end`, as yet without quotations.

    From the position `aside_from` on, all text counts as an aside. `numbered` has the ids behind
    the numbers of the answer's list of sources.
    """
    subscript_end = -1
    for found in _CANDIDATE.finditer(answer, start, end):
        ids: list[str] = []
        label = ""
        if found.lastgroup == "target":
            ids, label = _cited_by_link(found, names)
        elif found.lastgroup == "brackets":
            ids = _cited_in_brackets(found[0], names, numbered)
            before = _text_before(found, _SUBSCRIPT_CONTEXT_CHARS)
            if found.start() == subscript_end or _is_subscript(before, ids, names):
                subscript_end = found.end()
                continue
        elif found.lastgroup == "parentheses":
            ids, label = _cited_in_parentheses(found, names, numbered)
        elif found.lastgroup in ("code", "url", "bare"):
            ids = _cited_by_word(found, names, aside_from)
            label = found[0]
        if ids:
            yield Mark(found.start(), found.end(), ids, label)


def _cited_by_link(link: re.Match[str], names: Names) -> tuple[list[str], str]:
    """Return the ids that a Markdown link cites, and its words unless they are only numbers."""
    target = names.resolved(link["target"].strip("<>"))
    if not names.knows(target) and names.knows(decoded := names.resolved(unquote(target))):
        target = decoded
    label = link["label"][1:-1]
    if numbers_in(label.strip("[]")):
        label = ""
    ids = [target] if names.is_unmistakable(target, is_aside=True) else []
    return ids, label


def _cited_in_brackets(text: str, names: Names, numbered: Mapping[str, list[str]]) -> list[str]:
    """Return the ids that text such as "[a, b]", "[[a]]" or "[1-3]" cites.

    Numbers stand for the ids of those entries in `numbered`, the answer's list of sources.
    """
    is_doubled = text.startswith("[[") and text.endswith("]]")
    ids = names.in_brackets(text[2:-2] if is_doubled else text[1:-1])
    numbers = numbers_in(text[1:-1]) if numbered else []
    if numbers and (not ids or not numbered.keys().isdisjoint(numbers)):
        return [name for number in numbers for name in numbered.get(number, [number])]
    return ids


def _cited_in_parentheses(
    found: re.Match[str], names: Names, numbered: Mapping[str, list[str]]
) -> tuple[list[str], str]:
    """Return the ids that parentheses cite, and their whole text if it says more than that."""
    answer = found.string
    text = found[0]
    if _LABELLED.match(text, 1) and (ids := names.in_brackets(text[1:-1])):
        return ids, ""
    whole = names.resolved(text[1:-1])
    if " " in whole and names.is_unmistakable(whole) and names.knows(whole):
        return [whole], ""
    ids = []
    rest = ""
    at = found.start()
    for mark in _marks(answer, found.start() + 1, found.end() - 1, names, 0, numbered):
        ids += mark.ids
        rest += answer[at : mark.start]
        at = mark.end
    rest += answer[at : found.end()]
    # Words beside the ids are the answer's own, and stay.
    has_own_words = re.search(r"\w", _ASIDE.sub("", rest))
    return ids, text if has_own_words else ""


def _cited_by_word(found: re.Match[str], names: Names, aside_from: int) -> list[str]:
    """Return the ids that a bare word, a URL or inline code cites."""
    name = found[0].strip("`")
    if found.lastgroup == "url" or "#" in name:
        name = names.resolved(name)
    is_labelled = name.lower().startswith(("docid:", "docid "))
    if is_labelled or re.fullmatch(r"\[[^\]]*[^\W\d][^\]]*\]", name):
        return names.in_brackets(name.strip("[]"))
    before = _text_before(found, _ASIDE_CONTEXT_CHARS).rpartition("\n")[2]
    is_aside = found.start() >= aside_from or before.count("(") > before.count(")")
    return [name] if names.is_unmistakable(name, is_aside=is_aside) else []


def _text_before(found: re.Match[str], characters: int) -> str:
    return found.string[max(found.start() - characters, 0) : found.start()]


def _is_subscript(before: str, ids: Sequence[str], names: Names) -> bool:
    """Return whether brackets after the text `before` are a subscript, as in a[0] or row[key].

    Some models do put a citation right behind a word.
    """
    if not (word := re.search(r"[\w.]*[\w)]\Z", before, re.ASCII)):
        return False
    is_prose = re.fullmatch(r"[A-Za-z]{3,}|\d+|.*\)", word[0]) and "0" not in ids
    return not ids or not (_is_distinct(ids[0]) or (is_prose and names.knows(ids[0])))


def _attach(quotation: re.Match[str], answer: str, marks: Sequence[Mark]) -> None:
    """Add a quotation to the mark inside it, or the next in its sentence, or the one before.

    It is dropped if no mark is near enough, or if it is only a term.
    """
    start, end = quotation.span()
    first_inside = bisect_left(marks, start, key=_start_of)
    first_after = bisect_left(marks, end, key=_start_of)
    if first_inside < first_after:
        mark = marks[first_inside]
    elif first_after < len(marks) and _closes_quotation(marks[first_after], end, answer):
        mark = marks[first_after]
    elif first_inside > 0 and _opens_quotation(marks[first_inside - 1], start, answer):
        mark = marks[first_inside - 1]
    else:
        return
    if start <= mark.start < end:
        text = answer[start : mark.start]
    else:
        text = next(filter(None, quotation.groups()))
    if quotation["block"]:
        text = _words_of_block(text)
    if _MORE_THAN_A_TERM.search(text):
        mark.quotes.append(text.strip())


def _words_of_block(text: str) -> str:
    """Return what a Markdown block quotation quotes, without its signs and its author."""
    text = _AUTHOR.sub("", re.sub(r"(?m)^ *> ?", "", text))
    inner = _QUOTATION.match(text)
    return inner[0] if inner else text


def _closes_quotation(mark: Mark, end: int, answer: str) -> bool:
    """Return whether the mark gives the source of an earlier quotation that ends at `end`."""
    is_near = mark.start - end < _FURTHEST_QUOTATION
    return is_near and _is_one_thought(answer[end - 2 : mark.start + 1])


def _opens_quotation(mark: Mark, start: int, answer: str) -> bool:
    """Return whether the mark gives the source of a later quotation that begins at `start`."""
    if not 0 <= start - mark.end < _FURTHEST_QUOTATION:
        return False
    between = answer[mark.end : start]
    breaks = len(_NEW_SENTENCE.findall(between))
    if not breaks:
        return True
    return bool(_INTRODUCTION.search(between)) and (breaks == 1 or "\n" in between)


def _start_of(mark: Mark) -> int:
    return mark.start


def _is_one_thought(gap: str) -> bool:
    """Return whether the text from a quotation to a mark is one sentence, or ends in a pointer."""
    breaks = list(_NEW_SENTENCE.finditer(gap))
    if len(breaks) != 1:
        return not breaks
    sentence = gap[breaks[0].end() - 1 : -1]
    return len(sentence.split()) <= _POINTER_WORDS and bool(_POINTER.search(sentence))
