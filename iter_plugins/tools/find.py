"""The tool `find`: every match of a pattern, as lines, as titles or as counts."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence, Set
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from iter_plugins.core.errors import InputError
from iter_plugins.core.filters import Filter, Scalar, all_of
from iter_plugins.core.passages import MESSAGE_CHARS, Hit, Passage, PassageKey
from iter_plugins.core.where import Where, field_named, passes
from iter_plugins.history.context import History
from iter_plugins.history.records import Search, Snippet
from iter_plugins.index.backend import Query, Records, Scan
from iter_plugins.index.lines import Matches
from iter_plugins.index.patterns import Pattern, folded
from iter_plugins.ranking.formats import format_query
from iter_plugins.search.select import withheld_keys
from iter_plugins.text.markup import HEADING, TABLE_RULE, plain, table_header_at
from iter_plugins.tools.arguments import Conditions, Number, Text
from iter_plugins.tools.base import Tool, ToolCall, ToolResult
from iter_plugins.tools.hints import checked_in_index, rule_of
from iter_plugins.tools.snippets import gist
from iter_plugins.tools.text import (
    Entries,
    artifact,
    defused,
    one_line,
    opening_words,
    section_of,
    shown_id,
    title_of,
    without_repeated_header,
)

_NO_MATCHES = "No matches."
_RANKED = 100
"""So many come in order of relevance, whatever the offset, and the rest in that of the index."""
_MOST_NAMESAKES = 5
"""More messages than this under one title are a thread, whose title matches once."""
_FEW_MATCHES, _WIDE, _NARROW, _NARROWEST, _REMINDER = 8, 520, 200, 150, 60
"""How much of a line is shown: more if there are few, and less if all matches then fit."""
_BROAD, _SHARE_IF_BROAD = 3, 0.5
"""Where so many replies would not hold everything, the model narrows the call after a sample."""
_SHORTEST_ENTRY, _FOR_NOTES, _PLACES_NAMED, _MOST_NAMED = 20, 220, 3, 24


class FindArguments(BaseModel):
    pattern: Annotated[
        Text,
        Field(
            description="A regular expression; case is ignored. (?=.*a)(?=.*b) needs both in one "
            "record or section. Empty matches everything."
        ),
    ] = ""
    where: Conditions = []
    show: Annotated[
        Text,
        Field(
            description='"lines"; "titles" to list documents; "matches" to count each matched '
            "text; or a field's name to count records by it."
        ),
    ] = "lines"
    offset: Annotated[Number, Field(description="To go on after a cut reply.")] = 0


async def find(call: ToolCall, asked: FindArguments) -> ToolResult:
    pattern = Pattern.of(asked.pattern if asked.pattern.strip() else "")
    conditions, show = Where.parse(asked.where, call.style.exposed), asked.show.strip() or "lines"
    try:
        show = field_named(show, ("lines", "titles", "matches", *call.style.exposed))
    except InputError as error:
        raise InputError(str(error).replace("field", "choice")) from None
    if asked.offset < 0 or (show == "matches" and not pattern.wanted):
        raise InputError('The offset starts at 0, and show="matches" needs a pattern.')

    async def work(
        history: History, rule: Filter | None, _: bool
    ) -> tuple[ToolResult, list[Search]]:
        backend = call.pipeline.source.backend
        assert backend is not None  # the toolset has checked it
        where = rule_of(checked_in_index(backend, rule, conditions))
        within = all_of(rule, where)
        if show in call.style.exposed and pattern.matches_all:
            with backend.snapshot() as records:
                reply = Listing(call, records, rule, asked.offset)
                count = backend.document_count(within)
                text = reply.by_field(show, count, backend.tally(show, within))
        else:
            with backend.scan(pattern, within) as scan:
                reply = Reply(call, scan, rule, asked.offset, _read_whole(history, call))
                text = reply.text(show, history)
        words = _plain_words(asked.pattern) or " ".join(one.value for one in conditions)
        search = Search(words or history.question or "*", reply.hits, call=call.context.position)
        search.leads, search.snippets, search.excerpts = reply.leads, reply.snippets, reply.excerpts
        search.pattern, search.where = asked.pattern, [one.text for one in conditions]
        result = ToolResult(text, [search], artifact=artifact([search], call.style.metadata))
        result = result.cut_to(call.most_characters)
        return result, list(result.searches)

    return await call.pipeline.record(call.context, work, blocking=call.blocking)


FIND = Tool(
    "find",
    "find",
    "List or count every line, title or id that matches. Start here when you know a name or a "
    "word. The matches most relevant to the user's question come first.",
    FindArguments,
    find,
    query_argument="pattern",
)


def _plain_words(pattern: str) -> str:
    """What an encoder can be trained on."""
    return " ".join(re.findall(r"\w[\w-]+", re.sub(r"\\\w|\[.*?\]|\{.*?\}|\(\?\w+", " ", pattern)))


def _relevance_to(history: History, call: ToolCall) -> Query:
    """The main question as terms and, once every passage has one, as a vector."""
    pipeline = call.pipeline
    question = format_query(pipeline.profile, pipeline.source.tokens, history.question)
    vector = pipeline.source.question_vector(question, history.cache)
    terms = dict.fromkeys(pipeline.analyzer.terms(history.question), 1.0)
    return Query(terms, [] if vector is None else [vector])


def _read_whole(history: History, call: ToolCall) -> set[PassageKey]:
    """A search's hit may have been a snippet."""
    found = {
        h.key for t in history.turns for s in t.searches if s.pattern is not None for h in s.hits
    }
    return found & withheld_keys(history.seen, call.pipeline.profile.repeats)


def _place_of(line: str, text: str, start: int) -> int:
    """Where the line is from `start` on, preferably as a whole one. `start` if it is not there."""
    whole = f"\n{text}\n".find(f"\n{line}\n", start)
    return max(whole if whole >= 0 else text.find(line, start), start)


def _whole_word(line: str, match: str) -> str:
    rest = re.match(r"[\w-]*", line[line.find(match) + len(match) :][:100])
    return match + (rest[0] if rest else "")


def _numbered(passage: Passage, lines: Sequence[Any], room: float, width: int) -> tuple[str, int]:
    """Lines of code under their definition's name, and how many of them fit."""
    own, first = folded(passage.text).split("\n"), passage.metadata.get("line")
    parts, at = [".".join(passage.part.headings[-2:] if passage.part else ())], -1
    for line, match in lines:
        at = next((n for n in range(at + 1, len(own)) if line.strip() in own[n]), at)
        number = f"{first + at}: " if isinstance(first, int) else ""
        part = "  " + number + gist(line.strip(), match, width, is_message=False)
        if (room := room - len(part) - 1) < 0 and parts[1:]:
            break
        parts.append(part)
    return defused("\n".join(parts)), len(parts) - 1


class Listing:
    """A reply's room, the passages that it has named, and its lists of counts."""

    def __init__(self, call: ToolCall, records: Records, rule: Filter | None, offset: int) -> None:
        self.call = call
        self.rule = rule
        """The run's, without `where`."""
        self.offset = offset
        self.hits: list[Hit] = []
        """Passages that were shown whole, and so are given."""
        self.snippets: list[Snippet] = []
        self.leads: list[Hit] = []
        """Those of which only a line or the title was shown."""
        self.excerpts: dict[str, str] = {}
        self._records = records
        self._room = max(call.style.room - _FOR_NOTES, _NARROWEST)
        self._most = self._room // _SHORTEST_ENTRY + 1

    def by_field(self, field: str, documents: int, tally: Sequence[tuple[Scalar, int]]) -> str:
        if not documents:
            return _NO_MATCHES
        opening = f"{documents:,} records match, with {len(tally):,} values of {field}:"
        return self._counts(opening, tally, len(tally))

    def _counts(self, opening: str, tally: Sequence[tuple[Scalar, int]], total: int) -> str:
        window = tally[self.offset :][: self._most]
        named = self._records_named([str(value) for value, _ in window])
        lines = [
            f"{count:,} {one_line(value)}"
            + (f" ({named[str(value)]})" if str(value) in named else "")
            for value, count in window
        ]
        lines = self._fitting(lines, total)
        return "\n".join([opening, *lines]) + self._rest(total, len(lines))

    def _records_named(self, texts: Sequence[str]) -> dict[str, str]:
        """The title for each text that is the id of a further record, which spares a look-up."""
        shown = {hit.id for hit in (*self.hits, *self.leads)}
        codes = [
            one
            for one in dict.fromkeys(texts)
            if one not in shown and self.call.pipeline.analyzer.codes(one)
        ]
        named = {}
        for code in codes[:_MOST_NAMED]:
            if (
                (record := self._records.passage(code))
                and title_of(record)
                and passes(self.rule, record)
            ):
                named[code] = one_line(title_of(record), 40)
                self.leads.append(Hit(**vars(record)))
        return named

    def _fitting(self, lines: list[str], total: int) -> list[str]:
        ends = np.cumsum([len(line) + 1 for line in lines])
        is_broad = self._is_broad(total, int(ends.searchsorted(self._room, "right")))
        room = self._room * (_SHARE_IF_BROAD if is_broad else 1)
        return lines[: max(1, int(ends.searchsorted(room, "right")))]

    def _is_broad(self, total: int, fitting: int) -> bool:
        return total > _BROAD * fitting and not (self.offset or self.call.style.reply_tokens)

    def _rest(self, total: int, shown: int, places: str = "") -> str:
        if (done := self.offset + shown) >= total:
            return ""
        return f"\n({total - done:,} more{places}. Narrow it, or give offset={done}.)"


class Reply(Listing):
    """The matches of one scan."""

    def __init__(
        self, call: ToolCall, scan: Scan, rule: Filter | None, offset: int, given: Set[PassageKey]
    ) -> None:
        super().__init__(call, scan.records, rule, offset)
        self.scan = scan
        self.found = scan.lines.scan()
        self.given = given
        """The messages that the model has read whole, and can still see."""
        self._entries = Entries(self.call.style.metadata)
        self._threads: dict[int, int] = {}
        """The rows that stand for a thread whose title matches, with its size."""
        if self.scan.lines.pattern.wanted and not self.found.lines.all():
            self._count_names_once()

    def _count_names_once(self) -> None:
        """A title or an id matches once for its document or thread, and only if no line does."""
        found = self.found
        _, group, sizes = np.unique(found.groups, return_inverse=True, return_counts=True)
        is_thread = found.by_title & (sizes[group] > _MOST_NAMESAKES)
        unit = np.where(is_thread, found.groups, found.documents)
        is_first = np.zeros(len(unit), bool)
        is_first[np.unique(unit, return_index=True)[1]] = True
        is_name = is_first & ~np.isin(unit, unit[found.lines > 0])
        stands_for = is_name & is_thread & (found.groups != found.documents)
        self._threads = dict(
            zip(found.rows[stands_for].tolist(), sizes[group][stands_for].tolist(), strict=True)
        )
        self.found = found.at(is_name | (found.lines > 0))

    def rank(self, question: Query) -> None:
        rows = self.found.rows
        best = rows.searchsorted(self.scan.best(rows, question, _RANKED))
        self.found = self.found.at(np.concatenate([best, np.delete(np.arange(len(rows)), best)]))

    def lines(self) -> str:
        found = self.found
        counts = np.maximum(found.lines, 1)
        ends = counts.cumsum()
        first, total = int(ends.searchsorted(self.offset, "right")), int(ends[-1])
        if first == len(ends):
            raise InputError(f"The offset is past the end: there are {total:,} matches.")
        window = found.at(slice(first, int(ends.searchsorted(self.offset + self._most)) + 1))
        skip, lines = (
            self.offset - int(ends[first] - counts[first]),
            defaultdict[int, list[Any]](list),
        )
        if matched := window.rows[window.lines > 0].tolist():
            for row, *line in self.scan.lines.read(matched, skip, self._most):
                lines[row].append(line)
        shortest = [
            sum(min(len(line), _NARROWEST // 2) for line, _ in lines[row][:1]) + _SHORTEST_ENTRY
            for row in window.rows.tolist()
        ]
        window = window.at(slice(int(np.cumsum(shortest).searchsorted(2 * self._room)) + 1))
        passages = self.scan.records.passages_at(window.rows.tolist())
        fill, left = partial(self._filled, window, passages, lines, skip), total - self.offset
        is_broad = self._is_broad(total, self._room // _NARROW)
        groups, shown = fill(
            self._room * (_SHARE_IF_BROAD if is_broad else 1),
            _WIDE if total <= _FEW_MATCHES else _NARROW,
        )
        # Finishing a list costs no more text than its second page would, and saves the call.
        for width in (_NARROW, _NARROWEST) if shown < left < 2 * shown else ():
            if (whole := fill(self._room * self.call.style.stretch, width))[1] == left:
                groups, shown = whole
                break
        blocks = [
            self._group(texts, passages, is_first=not n) for n, texts in enumerate(groups.values())
        ]
        documents = len(np.unique(found.documents))
        opening = f"{total:,} {'match' if total == 1 else 'matches'}"
        opening += (
            f" in {documents:,} {'record' if documents == 1 else 'records'}:"
            if documents < total
            else ":"
        )
        rest = found.at(slice(int(ends.searchsorted(self.offset + shown, "right")), None))
        matched = [
            _whole_word(*one) for texts in groups.values() for row in texts for one in lines[row]
        ]
        # They are not in the budget, so one that the developer has set must have room left.
        is_full = self.call.style.reply_tokens and sum(map(len, blocks)) > self._room / 2
        if named := self._records_named([] if is_full else matched):
            blocks.append(
                "Ids: " + "; ".join(f"{name} is {title}" for name, title in named.items())
            )
        return "\n".join([opening, *blocks]) + self._rest(total, shown, self._places(rest))

    def _filled(
        self,
        window: Matches,
        passages: dict[int, Passage],
        lines: dict[int, list[Any]],
        skip: int,
        room: float,
        width: int,
    ) -> tuple[dict[int, dict[int, str]], int]:
        """The texts that fit, by group and row, and how many matches they show."""
        groups, shown, sizing = dict[int, dict[int, str]](), 0, Entries(self.call.style.metadata)
        for row, count, _, group, _ in zip(*(column.tolist() for column in window), strict=True):
            passage = passages[row]
            room -= (group not in groups) * len(passage.title[:200])
            text, taken = self._excerpt(row, passage, lines[row], room - len(passage.id), width)
            room -= len(sizing.line(passage, text)) - len(text) + 1
            if (count and not lines[row]) or (shown and len(text) > room):
                break
            groups.setdefault(group, {})[row] = text
            room, shown = room - len(text), shown + taken
            if taken < count - skip * (row == window.rows[0]):
                break
        return groups, shown

    def _excerpt(
        self, row: int, passage: Passage, lines: Sequence[Any], room: float, width: int
    ) -> tuple[str, int]:
        """Its text, and how many matches that shows."""
        if row in self._threads:
            return f"(the first of {self._threads[row]:,} records with this title)", 1
        if passage.key in self.given and len(passage.text) > 2 * _REMINDER:
            return f"{one_line(passage.text, _REMINDER)} (seen)", max(len(lines), 1)
        is_line = passage.is_message and "\n" not in passage.text.strip()
        is_short = len(passage.text) <= width and not TABLE_RULE.search(passage.text)
        if passage.is_message and is_short and not is_line:
            return one_line(passage.text, width), max(len(lines), 1)
        if not lines:
            return one_line(passage.text, width if is_line else width // 3), 1
        if passage.is_code:
            return _numbered(passage, lines, room, width)
        width = width if len(lines) < 2 else max(width // 2, _NARROWEST)
        parts, text, at, section = list[str](), folded(passage.text), 0, ""
        last_header = None
        for number, (line, match) in enumerate(lines):
            at = _place_of(line, text, at)
            if passage.is_markdown and (title := HEADING.match(line)):  # the answer is under it
                under = text[at + len(line) :].lstrip().partition("\n")[0]
                is_next = any(one == under for one, _ in lines[number + 1 : number + 2])
                section = title[1]
                part = f"{section}: {'' if is_next else one_line(plain(under), width // 2)}".strip()
            else:
                part = " ".join(gist(line, match, width, is_message=is_line).split())
                header = table_header_at(text, at) if passage.is_markdown else None
                if header is not None:
                    new_header = header.split("\n") if header != last_header else []
                    shown = [*new_header, gist(line, match, _WIDE, is_message=False)]
                    part = "".join(f"\n  {' '.join(row.split())}" for row in shown)
                elif last_header is not None:
                    part = f"\n  {part}"
                last_header = header
                above = HEADING.findall(text, max(0, at - MESSAGE_CHARS), at) * passage.is_markdown
                above = above or [section_of(passage)]
                if above[-1] not in (section, "", passage.title):
                    part, section = f"{one_line(above[-1], 40)}: {part}", above[-1]
            if (room := room - len(part) - 5) < 0 and parts:
                break
            parts.append(part)
        joined = re.sub(r" (?:\.\.\. )?(?=\n)", "", " ... ".join(parts))
        return defused(re.sub(r"(?: \.\.\.){2,3} ", " ... ", joined)), len(parts)

    def _group(self, texts: dict[int, str], passages: dict[int, Passage], is_first: bool) -> str:
        """Under their title and in their own order, but with the best match of all in front."""
        rows = list(texts)
        rows = rows[:is_first] + sorted(rows[is_first:])
        for row in rows:
            self._note(passages[row], texts[row])
        last_header: dict[str, str] = {}
        lines = [
            self._entries.line(
                passages[row], without_repeated_header(texts[row], passages[row], last_header)
            )
            for row in rows
        ]
        return "\n".join(filter(None, [title_of(passages[rows[0]]), *lines]))

    def _note(self, passage: Passage, shown: str) -> None:
        if folded(shown).split() == folded(passage.text).split():
            self.hits.append(Hit(**vars(passage)))
            self.snippets.append(Snippet("", shown))
        else:
            self.leads.append(Hit(**vars(passage)))
            self.excerpts[passage.id] = shown

    def titles(self) -> str:
        found = self.found
        _, group, sizes = np.unique(found.groups, return_inverse=True, return_counts=True)
        unit = np.where(sizes[group] > _MOST_NAMESAKES, found.groups, found.documents)
        _, firsts, which = np.unique(unit, return_index=True, return_inverse=True)
        counts = np.bincount(
            which,
            found.lines if self.scan.lines.pattern.wanted else found.groups != found.documents,
        )
        window = firsts.argsort()[self.offset :][: self._most]
        rows = found.rows[firsts[window]].tolist()
        passages, lines = self.scan.records.passages_at(rows), []
        for row, count in zip(rows, counts[window].astype(int).tolist(), strict=True):
            count = self._threads.get(row, count)
            title = title_of(passages[row]) or opening_words(passages[row])
            lines.append(f"- {shown_id(passages[row].id)}: {title}" + f" ({count:,})" * (count > 1))
        lines = self._fitting(lines, len(firsts))
        self.leads += [Hit(**vars(passages[row])) for row in rows[: len(lines)]]
        opening = f"{len(firsts):,} documents or threads, with their matches:"
        return "\n".join([opening, *lines]) + self._rest(len(firsts), len(lines))

    def text(self, show: str, history: History) -> str:
        if not len(self.found.rows):
            return _NO_MATCHES
        if show == "matches":
            total, tally = self.scan.lines.tally(self.offset + self._most)
            return self._counts(f"{total:,} different texts match, so many times:", tally, total)
        if show not in ("lines", "titles"):
            documents = len(np.unique(self.found.documents))
            return self.by_field(show, documents, self.scan.tally(show, self.found.rows))
        if history.question and len(self.found.rows) > 1:
            self.rank(_relevance_to(history, self.call))
        return self.lines() if show == "lines" else self.titles()

    def _places(self, rest: Matches) -> str:
        """Where most of the rest are."""
        if len(rest.rows) < 2:
            return ""
        _, firsts, group = np.unique(rest.groups, return_index=True, return_inverse=True)
        sizes = np.bincount(group, np.maximum(rest.lines, 1)).astype(int)
        largest = np.lexsort((firsts, -sizes))[:_PLACES_NAMED]
        passages = self.scan.records.passages_at(rows := rest.rows[firsts[largest]].tolist())
        names = [one_line(title_of(passages[row]) or passages[row].document_id, 45) for row in rows]
        return ", most in " + ", ".join(
            f"{name} ({size:,})" for name, size in zip(names, sizes[largest], strict=True)
        )
