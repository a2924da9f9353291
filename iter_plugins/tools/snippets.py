"""The lines of a passage that show why it matched. No model is asked."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from iter_plugins.core.passages import Passage
from iter_plugins.history.records import Snippet
from iter_plugins.ranking.terms import Focus
from iter_plugins.text.markup import (
    EMPTY_CELL,
    HEADING,
    LINK,
    SENTENCE_END,
    TABLE_RULE,
    plain,
    table_header_at,
)
from iter_plugins.text.words import Term
from iter_plugins.tools.text import around

SNIPPET_TOKENS = 64
_BYTES_A_TOKEN = 3.75
_OVERRUN = 1.4
"""The best sentence may be this much longer than a snippet, rather than be cut."""
_IN_TITLE = 0.2
"""What is left of a word's weight if the reader sees it in the title anyway."""
_WORTH_A_GAP = 0.25
_WITHOUT_SECTION = 1.4
"""A snippet that needs no section's heading in front of it has that room too."""
_WITH_FIGURE = 1.25
"""Of two lines on one subject, that with a number more often answers."""
_FIGURE = re.compile(r"(?<=\D\D)\d")
_CODE = re.compile(r"\d|://|[@_]")
_LONG_TEXT, _REGION, _GREETING = 3_000, 600, 48
_LONGEST_LABEL = 100
_SHORTEST_SENTENCE = 20
_LONGEST_ROW = 1_000
"""A row is cut only beyond this, as its cells mean little without their places."""
_ROWS_AFTER_INTRODUCTION = 2
_COMMENT = re.compile(r"\s*(?:#|/[/*]|\*|@)")
_ITEM = re.compile(r"\s*(?:[-*+>]|\d+[.)]) ")
_ASKS_FOR_LINK = re.compile(r"link|url|http|www\.|address|download|website", re.IGNORECASE)
_PADDING = re.compile(
    r"(://[^\s<]+)|(?:\s*(?:</?(?:br|p|a|div|span|img)\b[^<>]{0,300}>|<!--.{0,500}?-->|[-=.]{6,}))+"
)


@dataclass
class _Unit:
    """A sentence, a list item, a line of code or a table's row."""

    text: str
    heading: str
    header: str = ""
    """For a row: the table's header."""
    indent: int = 0
    """For an item of a list."""
    follows: bool = True
    """False if a line that is no unit, such as a fence, stands before it."""
    terms: set[Term] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.size = len(self.text.encode(errors="replace")) + 1


def snippet(passage: Passage, focus: Focus, tokens: int = SNIPPET_TOKENS) -> Snippet:
    room, text = int(tokens * _BYTES_A_TOKEN), passage.text
    start, end = 0, len(text)
    if passage.is_code and end <= _LONG_TEXT:
        return Snippet("", _of_code(passage, focus, int(room * _OVERRUN)))
    if end > max(_LONG_TEXT, 4 * room):
        at = best_offset(text, focus)
        start, end = max(0, at - _REGION), at + 2 * max(_REGION, room)
        end = max(end, text.find(" ", end, end + _REGION))
    region = _region(text, start, end)
    if "](" in region and not _ASKS_FOR_LINK.search(focus.query):
        region = LINK.sub(r"\1[\2](...)", region)
    units = list(_units(region, passage.is_markdown))
    if telling := _heading_to_show(region, units, passage, focus):
        return Snippet("", f"{telling} ...")
    if not units:
        return Snippet("", " ".join(text[:room].split()))
    weights = dict(focus.weights)
    for term in focus.held_by(passage.title):
        weights[term] *= _IN_TITLE
    for unit in units:
        unit.terms = focus.held_by(unit.text)
    opens_document = (
        not start and not (passage.part and passage.part.start) and not units[0].heading
    )
    room = int(room * _WITHOUT_SECTION) if opens_document else room
    best, chosen = _chosen(units, weights, focus, room, opens_document)
    if units[best].size > (_LONGEST_ROW if units[best].header else _OVERRUN * room):
        units[best].text = _cut(units[best].text, weights, focus, room)
    return Snippet(units[chosen[0]].heading, _joined(units, chosen, end < len(text)))


def _heading_to_show(text: str, units: Sequence[_Unit], passage: Passage, focus: Focus) -> str:
    """The heading that matches better than any other line, unless a label will show it."""

    def gain(line: str) -> float:
        return sum(focus.weights[term] for term in focus.held_by(line))

    lines = [" ".join(plain(line).split()) for line in HEADING.findall(text)]
    labels = {passage.title, *(unit.heading for unit in units)}
    unshown = [line for line in lines if line not in labels or len(line) > _LONGEST_LABEL]
    best = max(unshown, key=gain, default="") if passage.is_markdown else ""
    if not best or len(best) < _SHORTEST_SENTENCE:
        return ""
    is_best = gain(best) > max(
        (gain(f"{unit.heading[:_LONGEST_LABEL]} {unit.text}") for unit in units), default=0
    )
    return best if is_best else ""


def _of_code(passage: Passage, focus: Focus, room: int) -> str:
    """Whole lines as they are indented: the one that defines, the best, and those after them."""
    lines = passage.text.split("\n")
    name = passage.part.headings[-1] if passage.part and passage.part.opens else None
    gains = [sum(focus.weights[term] for term in focus.held_by(line)) for line in lines]
    best = gains.index(max(gains))
    defining = [
        at for at, line in enumerate(lines) if name and name in line and not _COMMENT.match(line)
    ]
    chosen = {*defining[:1], best}
    room -= sum(len(lines[at]) for at in chosen)
    for side in (range(best + 1, len(lines)), range(best - 1, -1, -1)):
        for at in (at for at in side if at not in chosen):
            if len(lines[at]) >= room:
                break
            chosen, room = chosen | {at}, room - len(lines[at]) - 1
    shown = [
        lines[at]
        if len(lines[at]) < _REGION // 2
        else _cut(lines[at], focus.weights, focus, _REGION // 2)
        for at in sorted(chosen)
    ]
    text = "\n".join(
        "...\n" * (at - 1 not in chosen and at > 0) + line
        for at, line in zip(sorted(chosen), shown, strict=True)
    )
    return text + "\n..." * (len(lines) - 1 not in chosen)


def gist(line: str, match: str, width: int, *, is_message: bool) -> str:
    """A long line's sentence with the match, then a message's first, then those with codes."""
    start = max(line.find(match), 0)
    if len(line) <= width:
        return line
    first = max(0, start - _LONG_TEXT)
    ends = [
        first,
        *(gap.end() for gap in SENTENCE_END.finditer(line, first, start + _LONG_TEXT)),
        len(line),
    ]
    spans = [span for span in pairwise(ends) if span[0] < span[1]]
    own = [at for at, (a, b) in enumerate(spans) if a < start + max(len(match), 1) and b > start]
    if (room := width - spans[own[-1]][1] + spans[own[0]][0]) < 0:
        return around(line, start, start + len(match), width)
    coded = [at for at, span in enumerate(spans) if _CODE.search(line, *span)]
    chosen = set(own)
    opening = [at for at, (a, _) in enumerate(spans[:3]) if a < _GREETING] * is_message
    for at in [*opening, *coded] if is_message else [own[-1] + 1, own[0] - 1]:
        if at not in chosen and 0 <= at < len(spans):
            size = spans[at][1] - spans[at][0]
            if size <= room or (at in opening and size <= width):
                chosen, room = chosen | {at}, room - size
    parts = [
        "... " * (at - 1 not in chosen and spans[at][0] > 0) + line[slice(*spans[at])]
        for at in sorted(chosen)
    ]
    return "".join(parts).rstrip() + " ..." * (spans[max(chosen)][1] < len(line))


def best_offset(text: str, focus: Focus) -> int:
    """Where a long text matches best. Stretches are sifted by the words' first letters."""
    words = [word.strip("\"'?!,.;:()").lower() for word in focus.query.split()[:64]]
    stems = {
        w if not w.isalpha() else w[:5]: sum(focus.weights[t] for t in focus.held_by(w))
        for w in words
    }
    stems |= {w[n : n + 2]: 0.1 for w in words if not w.isascii() for n in range(min(len(w), 20))}
    starts = range(0, len(text), _REGION)
    stretches = [text[at : at + _REGION + 100].lower() for at in starts]
    sifted = [0.0] * len(stretches)
    for stem, weight in stems.items():
        holders = [n for n, stretch in enumerate(stretches) if weight and stem in stretch]
        for n in holders:
            sifted[n] += weight / len(holders) ** 0.25
    likely = sorted(range(len(starts)), key=lambda n: -sifted[n])[:4]
    at = max(likely, key=lambda n: sum(focus.weights[t] for t in focus.held_by(stretches[n])))
    found = [(weight, stretches[at].find(stem)) for stem, weight in stems.items()]
    return starts[at] + max([one for one in found if one[0] and one[1] >= 0], default=(0, 0))[1]


def _region(text: str, start: int, end: int) -> str:
    """From a boundary on, under the heading and the table header that are in force there."""
    if not start:
        return text[:end]
    boundary = re.search(r"\n|[.!?] |$", text[start : start + _REGION // 2])
    start += boundary.end() if boundary else 0
    above = []
    if (heading := text.rfind("\n#", 0, start) + 1) or text.startswith("#"):
        above = [
            line for line in text[heading : heading + 300].split("\n")[:1] if HEADING.match(line)
        ]
    if (header := table_header_at(text, start)) is not None:
        first, *second = header.split("\n")
        above += [first, "|---|", *second]
    return "\n".join([*above, text[start:end]])


def _units(text: str, is_markdown: bool) -> Iterator[_Unit]:
    heading, header, prose, in_code = "", "", list[str](), False
    lines, indent, follows = [*text.splitlines(), ""], 0, True
    for number, line in enumerate(lines):
        bare = line.strip()
        is_fence = bare.startswith(("```", "~~~"))
        title = HEADING.match(line) if is_markdown and not in_code else None
        header = header if bare and not title else ""
        is_above_rule = "|" in bare and bool(TABLE_RULE.match(lines[number + 1]))
        is_row = bare.startswith("|") or is_above_rule or bool(header)
        if prose and (not bare or title or is_fence or is_row or _ITEM.match(line)):
            for sentence in SENTENCE_END.split(_tidy(" ".join(prose))):
                if is_text := bool(sentence.strip("-*_=>~. ")):
                    yield _Unit(sentence, heading, "", indent, follows)
                follows = is_text
            prose = []
        follows &= not (is_fence or is_row)
        in_code ^= is_fence and is_markdown
        if title:
            heading, follows = " ".join(plain(title[1]).split()), False
        elif is_row and not in_code:
            is_first_row = TABLE_RULE.match(lines[number - 1])
            if is_above_rule and not TABLE_RULE.match(line):
                header = _tidy(line)
            elif is_first_row and EMPTY_CELL.search(header) and EMPTY_CELL.match(bare):
                header += f"\n{_tidy(line)}"
            elif not TABLE_RULE.match(line):
                yield _Unit(_tidy(line), heading, header or "|")
        elif bare and not is_fence:
            header = ""
            if in_code:
                yield _Unit(" ".join(line.split()), heading, follows=follows)
                follows = True
            else:
                if not prose:
                    indent = len(item[0]) if (item := _ITEM.match(line)) else 0
                prose.append(bare)


def _tidy(text: str) -> str:
    """Apart from white space, whatever goes leaves a mark."""
    if "<" in text or "--" in text or "==" in text or ".." in text:
        text = _PADDING.sub(lambda found: found[1] or " ... ", text)
    return " ".join(text.split())


def _chosen(
    units: Sequence[_Unit],
    weights: dict[Term, float],
    focus: Focus,
    room: int,
    opens_document: bool,
) -> tuple[int, list[int]]:
    """The unit that tells most, then those that add other words, then their neighbours."""
    of_heading = {heading: focus.held_by(heading) for heading in {u.heading for u in units}}
    in_heading = {one: 1.1 * sum(weights[t] for t in held) for one, held in of_heading.items()}
    left = dict(weights)

    def gain(at: int) -> float:
        return sum(map(left.__getitem__, units[at].terms))

    def gain_with_heading(at: int) -> float:
        above = of_heading[units[at].heading]
        in_body = sum(map(left.__getitem__, units[at].terms - above))
        has_figure = in_body and _FIGURE.search(units[at].text)
        return (in_body + in_heading[units[at].heading]) * (_WITH_FIGURE if has_figure else 1)

    def merit(at: int) -> tuple[float, int]:
        """Of two rows with the query's words, the one with fewer others is meant."""
        other_words = len(re.findall(r"[^\W\d]+", units[at].text)) if units[at].header else 0
        return gain_with_heading(at), -other_words if gain(at) else 0

    best = max(range(len(units)), key=merit)
    chosen, least = [best], _WORTH_A_GAP * gain_with_heading(best)
    room -= units[best].size + min(len(units[best].header), room // 2)
    # A document's first sentence says what it is about, and often holds what was asked.
    if opens_document and best and not units[0].header and units[0].size <= room:
        chosen, room = [0, best], room - units[0].size
    # An inner item means little without the outer one, and may be taken for the next one's.
    outer = [at for at in range(best) if 0 < units[at].indent < units[best].indent - 1][-1:]
    if outer and outer[0] not in chosen and units[outer[0]].heading == units[best].heading:
        chosen, room = [*outer, *chosen], room - units[outer[0]].size
    # A line that names what was asked for often leaves the figure to the next.
    following = units[best + 1 : best + 2]
    if not _FIGURE.search(units[best].text) and any(
        one.heading == units[best].heading and _FIGURE.search(one.text) and one.size < _REGION // 2
        for one in following
    ):
        chosen, room = [*chosen, best + 1], room - following[0].size
    if not units[best].header:
        introduced = [at for at in range(best + 1, len(units)) if units[at].header]
        if (
            introduced
            and introduced[0] <= best + 3
            and units[introduced[0]].heading == units[best].heading
        ):
            rows = [at for at in introduced if _FIGURE.search(units[at].text)] or introduced
            rows = sorted(rows, key=lambda at: -gain(at))[:_ROWS_AFTER_INTRODUCTION]
            chosen = list(dict.fromkeys([*chosen, *rows]))
            room -= sum(units[at].size for at in rows)
    for term in of_heading[units[best].heading]:
        left[term] = 0
    while True:
        left |= dict.fromkeys(units[chosen[-1]].terms, 0)
        fitting = [at for at, unit in enumerate(units) if unit.size <= room and at not in chosen]
        if not fitting:
            return best, sorted(chosen)
        beside = [at for step in (1, -1) for at in fitting if at - step in chosen]
        further = max(fitting, key=gain)
        beside.sort(key=lambda at: units[at].heading != units[best].heading)
        if gain(further) <= least:
            if not beside:
                return best, sorted(chosen)
            further = beside[0]
        chosen.append(further)
        is_elsewhere = units[further].heading != units[best].heading
        room -= units[further].size + is_elsewhere * len(units[further].heading)


def _cut(text: str, weights: Mapping[Term, float], focus: Focus, room: int) -> str:
    """The stretch of an over-long sentence that holds the most telling words."""
    width = max(1, room * len(text) // len(text.encode(errors="replace")))
    starts = range(0, len(text) - width // 2, max(1, width // 3))
    start = max(
        starts, key=lambda at: sum(weights[t] for t in focus.held_by(text[at : at + width]))
    )
    figure = _FIGURE.search(text, start + width // 2, start + 2 * width)
    width = max(width, figure.end() - start) if figure else width
    return around(text, start, start + width, width)


def _joined(units: Sequence[_Unit], chosen: Sequence[int], goes_on: bool) -> str:
    """Every gap is marked, and so is every change of section."""
    text, header, heading = "", "", units[chosen[0]].heading
    starts_section = not chosen[0] or units[chosen[0] - 1].heading != heading
    for before, at in zip([chosen[0] - 2 + starts_section, *chosen], chosen, strict=False):
        unit, gap = units[at], "" if at == before + 1 else "... "
        if unit.heading != heading:
            text, gap, header = f"{text}\n{gap}{unit.heading}", "", ""
        if unit.header:
            is_new = unit.header not in (header, "|")
            text += f"\n{unit.header}" if is_new else f"\n{gap}".rstrip()
            text += f"\n{unit.text}"
        else:
            text += (
                ("\n" if header or unit.heading != heading or not unit.follows else " ")
                + gap * (unit.text[:3] != "...")
                + unit.text
            )
        header, heading = unit.header, unit.heading
    is_cut = (goes_on or chosen[-1] < len(units) - 1) and not text.endswith(" ...")
    return text.strip() + " ..." * is_cut
