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
"""The length of a snippet by default."""
_BYTES_A_TOKEN = 3.75
"""The estimate by which a length in tokens becomes one in bytes of UTF-8."""
_OVERRUN = 1.4
"""The best sentence may be this many times as long as a snippet, rather than be cut."""
_IN_TITLE = 0.2
"""What is left of a word's weight if the reader sees it in the title anyway."""
_IN_HEADING = 1.1
"""The factor on a word's weight if it is in the heading above a sentence."""
_WORTH_A_GAP = 0.25
"""A sentence is shown apart from the others if it adds over this share of the best one's score."""
_WITHOUT_SECTION = 1.4
"""The factor on the room of a snippet that needs no section's heading in front of it."""
_WITH_FIGURE = 1.25
"""The factor on the score of a line with a number, which more often answers than one without."""
_LONG_TEXT = 3_000
"""In a text of more characters than this, only the region around the best match is read."""
_REGION = 600
"""The characters in each of the stretches by which a long text is searched."""
_GREETING = 48
"""Sentences that start within this many characters are a message's opening."""
_LONGEST_LABEL = 100
"""The most characters of a heading that count as shown in front of a snippet."""
_SHORTEST_SENTENCE = 20
"""A heading of fewer characters than this is no snippet by itself."""
_LONGEST_ROW = 1_000
"""A row is cut only beyond this many bytes, as its cells mean little without their places."""
_ROWS_AFTER_INTRODUCTION = 2
"""How many rows of a table are shown after the sentence that introduces it."""
_FIGURE = re.compile(r"(?<=\D\D)\d")
_CODE = re.compile(r"\d|://|[@_]")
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
    """For a row: the table's header, or "|" if it has none."""
    indent: int = 0
    """For an item of a list: the column at which its text starts."""
    follows: bool = True
    """False if a line that is no unit, such as a fence, stands before it."""
    terms: set[Term] = field(default_factory=set)
    """The terms of the search that it holds."""

    def __post_init__(self) -> None:
        self.size = len(self.text.encode(errors="replace")) + 1


def snippet(passage: Passage, focus: Focus, tokens: int = SNIPPET_TOKENS) -> Snippet:
    """Return about so many tokens of the passage that best match the search, with their heading.

    Code comes as whole lines with no heading. A heading that matches best may be all the text.
    """
    text = passage.text
    room = int(tokens * _BYTES_A_TOKEN)
    if passage.is_code and len(text) <= _LONG_TEXT:
        return Snippet("", _code_snippet(passage, focus, int(room * _OVERRUN)))
    start, end = _span_to_read(text, focus, room)
    region = _region(text, start, end)
    if "](" in region and not _ASKS_FOR_LINK.search(focus.query):
        region = LINK.sub(r"\1[\2](...)", region)
    units = list(_units(region, passage.is_markdown))
    if heading := _heading_to_show(region, units, passage, focus):
        return Snippet("", f"{heading} ...")
    if not units:
        return Snippet("", " ".join(text[:room].split()))

    weights = dict(focus.weights)
    for term in focus.held_by(passage.title):
        weights[term] *= _IN_TITLE
    for unit in units:
        unit.terms = focus.held_by(unit.text)
    is_later_piece = passage.part and passage.part.start
    opens_document = not (start or is_later_piece or units[0].heading)
    if opens_document:
        room = int(room * _WITHOUT_SECTION)
    chooser = _Chooser(units, weights, focus, room)
    chosen = chooser.choose(opens_document)
    best = units[chooser.best]
    longest = _LONGEST_ROW if best.header else _OVERRUN * room
    if best.size > longest:
        best.text = _cut(best.text, weights, focus, room)
    return Snippet(units[chosen[0]].heading, _joined(units, chosen, goes_on=end < len(text)))


def match_score(text: str, focus: Focus) -> float:
    """Return the total weight of the search's terms that the text holds."""
    return sum(focus.weights[term] for term in focus.held_by(text))


def _span_to_read(text: str, focus: Focus, room: int) -> tuple[int, int]:
    """Return the offsets of all of a short text, or of the part around a long one's best match."""
    if len(text) <= max(_LONG_TEXT, 4 * room):
        return 0, len(text)
    offset = best_offset(text, focus)
    end = offset + 2 * max(_REGION, room)
    end_of_word = text.find(" ", end, end + _REGION)
    return max(0, offset - _REGION), max(end, end_of_word)


def _heading_to_show(text: str, units: Sequence[_Unit], passage: Passage, focus: Focus) -> str:
    """Return a Markdown heading that matches better than any unit, or "" if there is none.

    Short headings do not count, nor do those that the title or a label will show.
    """
    if not passage.is_markdown:
        return ""
    headings = [" ".join(plain(line).split()) for line in HEADING.findall(text)]
    labels = {passage.title, *(unit.heading for unit in units)}
    unshown = [line for line in headings if line not in labels or len(line) > _LONGEST_LABEL]
    best = max(unshown, key=lambda line: match_score(line, focus), default="")
    if len(best) < _SHORTEST_SENTENCE:
        return ""
    rivals = (match_score(f"{unit.heading[:_LONGEST_LABEL]} {unit.text}", focus) for unit in units)
    return best if match_score(best, focus) > max(rivals, default=0) else ""


def _code_snippet(passage: Passage, focus: Focus, room: int) -> str:
    """Return whole lines as indented: the one that defines, the best, and the best's neighbours."""
    lines = passage.text.split("\n")
    scores = [match_score(line, focus) for line in lines]
    best = scores.index(max(scores))
    chosen = {best}
    name = passage.part.headings[-1] if passage.part and passage.part.opens else None
    if name:
        defining = [
            at for at, line in enumerate(lines) if name in line and not _COMMENT.match(line)
        ]
        chosen.update(defining[:1])
    room -= sum(len(lines[at]) for at in chosen)
    for side in (range(best + 1, len(lines)), range(best - 1, -1, -1)):
        for at in side:
            if at in chosen:
                continue
            if len(lines[at]) >= room:
                break
            chosen.add(at)
            room -= len(lines[at]) + 1

    shown = []
    for at in sorted(chosen):
        if at > 0 and at - 1 not in chosen:
            shown.append("...")
        line = lines[at]
        if len(line) >= _REGION // 2:
            line = _cut(line, focus.weights, focus, _REGION // 2)
        shown.append(line)
    if len(lines) - 1 not in chosen:
        shown.append("...")
    return "\n".join(shown)


def gist(line: str, match: str, width: int, *, is_message: bool) -> str:
    """Return a line cut to about `width` characters, in whole sentences around the match.

    Room that is left goes to a message's opening and its sentences with numbers, links or codes.
    In other text, it goes to the sentences next to the match.
    """
    if len(line) <= width:
        return line
    start = max(line.find(match), 0)
    end = start + max(len(match), 1)
    spans = _sentences_near(line, start)
    matching = [at for at, (first, last) in enumerate(spans) if first < end and last > start]
    room = width - (spans[matching[-1]][1] - spans[matching[0]][0])
    if room < 0:
        return around(line, start, start + len(match), width)

    if is_message:
        opening = [at for at, (first, _) in enumerate(spans[:3]) if first < _GREETING]
        wanted = opening + [at for at, span in enumerate(spans) if _CODE.search(line, *span)]
    else:
        opening = []
        wanted = [matching[-1] + 1, matching[0] - 1]
    chosen = set(matching)
    for at in wanted:
        if at not in chosen and 0 <= at < len(spans):
            size = spans[at][1] - spans[at][0]
            if size <= room or (at in opening and size <= width):
                chosen.add(at)
                room -= size

    text = ""
    for at in sorted(chosen):
        first, last = spans[at]
        if first > 0 and at - 1 not in chosen:
            text += "... "
        text += line[first:last]
    text = text.rstrip()
    return f"{text} ..." if spans[max(chosen)][1] < len(line) else text


def _sentences_near(line: str, offset: int) -> list[tuple[int, int]]:
    """Return the start and end of each sentence near an offset. The last ends with the line."""
    first = max(0, offset - _LONG_TEXT)
    ends = [gap.end() for gap in SENTENCE_END.finditer(line, first, offset + _LONG_TEXT)]
    return [(start, end) for start, end in pairwise([first, *ends, len(line)]) if start < end]


def best_offset(text: str, focus: Focus) -> int:
    """Return the offset at which a long text best matches the search.

    Its stretches are sifted by the first letters of the query's words, and the best four scored.
    """
    stems = _stems_of(focus)
    starts = range(0, len(text), _REGION)
    stretches = [text[at : at + _REGION + 100].lower() for at in starts]
    rough_scores = [0.0] * len(stretches)
    for stem, weight in stems.items():
        holders = [n for n, stretch in enumerate(stretches) if stem in stretch]
        for n in holders:
            rough_scores[n] += weight / len(holders) ** 0.25
    likely = sorted(range(len(starts)), key=lambda n: -rough_scores[n])[:4]
    best = max(likely, key=lambda n: match_score(stretches[n], focus))
    stretch = stretches[best]
    found = [(weight, stretch.find(stem)) for stem, weight in stems.items() if stem in stretch]
    _, offset = max(found, default=(0, 0))
    return starts[best] + offset


def _stems_of(focus: Focus) -> dict[str, float]:
    """Return substrings that stand for the query's words, each with a weight other than 0."""
    words = [word.strip("\"'?!,.;:()").lower() for word in focus.query.split()[:64]]
    stems = {}
    for word in words:
        stem = word[:5] if word.isalpha() else word
        stems[stem] = match_score(word, focus)
    for word in words:
        if not word.isascii():
            for at in range(min(len(word), 20)):
                stems[word[at : at + 2]] = 0.1
    return {stem: weight for stem, weight in stems.items() if weight}


def _region(text: str, start: int, end: int) -> str:
    """Return the text from the first boundary after `start`, under its heading and table header.

    For a `start` of 0, it is just the text up to `end`.
    """
    if not start:
        return text[:end]
    if boundary := re.search(r"\n|[.!?] |$", text[start : start + _REGION // 2]):
        start += boundary.end()
    above = []
    heading_start = text.rfind("\n#", 0, start) + 1
    if heading_start or text.startswith("#"):
        line = text[heading_start : heading_start + 300].partition("\n")[0]
        if HEADING.match(line):
            above.append(line)
    if (header := table_header_at(text, start)) is not None:
        first, *second = header.split("\n")
        above += [first, "|---|", *second]
    return "\n".join([*above, text[start:end]])


def _units(text: str, is_markdown: bool) -> Iterator[_Unit]:
    """Yield the text's sentences, list items, lines of code and table rows, in their order."""
    lines = [*text.splitlines(), ""]
    heading = ""
    header = ""  # of the table that is being read
    prose: list[str] = []  # the lines of the paragraph or item that is being read
    indent = 0
    in_code = False
    follows = True
    for number, line in enumerate(lines):
        bare = line.strip()
        is_fence = bare.startswith(("```", "~~~"))
        title = HEADING.match(line) if is_markdown and not in_code else None
        if title or not bare:
            header = ""
        is_above_rule = "|" in bare and bool(TABLE_RULE.match(lines[number + 1]))
        is_row = bare.startswith("|") or is_above_rule or bool(header)
        if prose and (not bare or title or is_fence or is_row or _ITEM.match(line)):
            for sentence in SENTENCE_END.split(_tidy(" ".join(prose))):
                is_text = bool(sentence.strip("-*_=>~. "))
                if is_text:
                    yield _Unit(sentence, heading, "", indent, follows)
                follows = is_text
            prose = []
        if title or is_fence or is_row:
            follows = False
        if is_fence and is_markdown:
            in_code = not in_code
        if title:
            heading = " ".join(plain(title[1]).split())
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
                    item = _ITEM.match(line)
                    indent = len(item[0]) if item else 0
                prose.append(bare)


def _tidy(text: str) -> str:
    """Return the text on one line, with "..." in place of layout tags, comments and rules."""
    if "<" in text or "--" in text or "==" in text or ".." in text:
        text = _PADDING.sub(lambda found: found[1] or " ... ", text)
    return " ".join(text.split())


class _Chooser:
    """Chooses the units of one snippet. Units are named by their positions."""

    def __init__(
        self, units: Sequence[_Unit], weights: Mapping[Term, float], focus: Focus, room: int
    ) -> None:
        """Score the units, and set `best` to the position of the one that matches best."""
        self._units = units
        self._room = room
        """The bytes that are left."""
        self._weights = dict(weights)
        """A term's weight becomes 0 once the snippet shows it."""
        headings = {unit.heading for unit in units}
        self._heading_terms = {heading: focus.held_by(heading) for heading in headings}
        self._heading_scores = {
            heading: _IN_HEADING * sum(weights[term] for term in terms)
            for heading, terms in self._heading_terms.items()
        }
        self.best = max(range(len(units)), key=self._merit)
        self._chosen = [self.best]

    def choose(self, opens_document: bool) -> list[int]:
        """Return the sorted positions of the best unit, its context and what else fits.

        The context may overrun the room. Call it only once, as it uses up the room and weights.
        """
        best = self._units[self.best]
        least_gain = _WORTH_A_GAP * self._score(self.best)
        self._room -= best.size + min(len(best.header), self._room // 2)
        if opens_document:
            self._add_first_sentence()
        self._add_outer_item()
        self._add_following_figure()
        if not best.header:
            self._add_introduced_rows()
        self._fill(least_gain)
        return sorted(self._chosen)

    def _gain(self, at: int) -> float:
        """Return the weight of the unit's terms that the snippet does not show yet."""
        return sum(map(self._weights.__getitem__, self._units[at].terms))

    def _score(self, at: int) -> float:
        """Return how well the unit matches with its heading, with a bonus if it has a figure."""
        unit = self._units[at]
        own_terms = unit.terms - self._heading_terms[unit.heading]
        in_body = sum(map(self._weights.__getitem__, own_terms))
        score = in_body + self._heading_scores[unit.heading]
        if in_body and _FIGURE.search(unit.text):
            return score * _WITH_FIGURE
        return score

    def _merit(self, at: int) -> tuple[float, int]:
        """Return the unit's score and a tie-breaker: of two matching rows, the shorter is meant."""
        unit = self._units[at]
        if unit.header and self._gain(at):
            return self._score(at), -len(re.findall(r"[^\W\d]+", unit.text))
        return self._score(at), 0

    def _is_in_best_section(self, at: int) -> bool:
        return self._units[at].heading == self._units[self.best].heading

    def _add_first_sentence(self) -> None:
        """Add the document's first sentence, which gives its subject and often what was asked."""
        first = self._units[0]
        if self.best and not first.header and first.size <= self._room:
            self._chosen.insert(0, 0)
            self._room -= first.size

    def _add_outer_item(self) -> None:
        """Add the list item that the best one is under, lest it be taken for the next one's."""
        indent = self._units[self.best].indent
        outer = [at for at in range(self.best) if 0 < self._units[at].indent < indent - 1]
        if outer and outer[-1] not in self._chosen and self._is_in_best_section(outer[-1]):
            self._chosen.insert(0, outer[-1])
            self._room -= self._units[outer[-1]].size

    def _add_following_figure(self) -> None:
        """Add the next unit if it has a figure and the best, which names the subject, has none."""
        at = self.best + 1
        if at == len(self._units) or _FIGURE.search(self._units[self.best].text):
            return
        unit = self._units[at]
        if self._is_in_best_section(at) and _FIGURE.search(unit.text) and unit.size < _REGION // 2:
            self._chosen.append(at)
            self._room -= unit.size

    def _add_introduced_rows(self) -> None:
        """Add the best of the later rows, if a table starts soon after the best unit."""
        units = self._units
        rows = [at for at in range(self.best + 1, len(units)) if units[at].header]
        if not (rows and rows[0] <= self.best + 3 and self._is_in_best_section(rows[0])):
            return
        rows = [at for at in rows if _FIGURE.search(units[at].text)] or rows
        rows.sort(key=lambda at: -self._gain(at))
        for at in rows[:_ROWS_AFTER_INTRODUCTION]:
            if at not in self._chosen:
                self._chosen.append(at)
            self._room -= units[at].size

    def _fill(self, least_gain: float) -> None:
        """Fill the room with units that add more than `least_gain`, or else with neighbours."""
        units = self._units
        chosen = self._chosen
        self._weights |= dict.fromkeys(self._heading_terms[units[self.best].heading], 0)
        while True:
            self._weights |= dict.fromkeys(units[chosen[-1]].terms, 0)
            fitting = [
                at for at, unit in enumerate(units) if unit.size <= self._room and at not in chosen
            ]
            if not fitting:
                return
            further = max(fitting, key=self._gain)
            if self._gain(further) <= least_gain:
                neighbours = [at for at in fitting if at - 1 in chosen]
                neighbours += [at for at in fitting if at + 1 in chosen]
                if not neighbours:
                    return
                further = next(filter(self._is_in_best_section, neighbours), neighbours[0])
            chosen.append(further)
            self._room -= units[further].size
            if not self._is_in_best_section(further):
                self._room -= len(units[further].heading)


def _cut(text: str, weights: Mapping[Term, float], focus: Focus, room: int) -> str:
    """Return about `room` bytes of an over-long sentence: the stretch that matches best."""
    width = max(1, room * len(text) // len(text.encode(errors="replace")))
    starts = range(0, len(text) - width // 2, max(1, width // 3))

    def score_at(at: int) -> float:
        return sum(weights[term] for term in focus.held_by(text[at : at + width]))

    start = max(starts, key=score_at)
    if figure := _FIGURE.search(text, start + width // 2, start + 2 * width):
        width = max(width, figure.end() - start)
    return around(text, start, start + width, width)


def _joined(units: Sequence[_Unit], chosen: Sequence[int], *, goes_on: bool) -> str:
    """Return the chosen units as one text, in which every gap and change of section is marked.

    `goes_on` says that the passage has more text after the last of all the units.
    """
    text = ""
    header = ""
    first = chosen[0]
    heading = units[first].heading
    starts_section = first == 0 or units[first - 1].heading != heading
    adjacent = first if starts_section else None  # the unit that needs no mark in front of it
    for at in chosen:
        unit = units[at]
        gap = "" if at == adjacent else "... "
        if unit.heading != heading:
            text += f"\n{gap}{unit.heading}"
            gap = ""
            header = ""
        if unit.header:
            is_new = unit.header not in (header, "|")
            text += f"\n{unit.header}" if is_new else f"\n{gap}".rstrip()
            text += f"\n{unit.text}"
        else:
            starts_line = header or unit.heading != heading or not unit.follows
            text += "\n" if starts_line else " "
            if not unit.text.startswith("..."):
                text += gap
            text += unit.text
        header = unit.header
        heading = unit.heading
        adjacent = at + 1
    is_cut = goes_on or chosen[-1] < len(units) - 1
    if is_cut and not text.endswith(" ..."):
        return f"{text.strip()} ..."
    return text.strip()
