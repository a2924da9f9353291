"""The tool `find`: every match of a pattern, as lines, as titles or as counts."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from functools import partial
from typing import Annotated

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
"""So many passages come in order of relevance, and the rest in the order of the index."""
_MOST_NAMESAKES = 5
"""More messages than this under one title are a thread, whose title matches once."""
_FEW_MATCHES = 8
"""Up to this many matches are shown at the width `_WIDE`."""
_WIDE = 520
"""The characters shown of a line where there are few matches, and of a table's row."""
_NARROW = 200
"""The characters shown of a line as a rule."""
_NARROWEST = 150
"""The characters shown of a line where all matches then fit in one reply."""
_REMINDER = 60
"""The characters shown of a passage that the model has read whole."""
_BROAD = 3
"""A call is broad if so many replies would not hold everything. It gets only a sample."""
_SHARE_IF_BROAD = 0.5
"""The share of the room that a broad call's sample takes."""
_SHORTEST_ENTRY = 20
"""The fewest characters that an entry is taken to need, which bounds how many are read."""
_FOR_NOTES = 220
"""The characters that are set aside for the reply's first and last lines."""
_PLACES_NAMED = 3
"""How many documents or threads are named as holding most of the further matches."""
_MOST_NAMED = 24
"""The most matched ids whose titles are looked up for one reply."""

_Line = tuple[str, str]
"""A matching line, and the text in it that matched."""
_Groups = dict[int, dict[int, str]]
"""The texts to show, by their document or thread and then by their row in the index."""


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
    """List or count the matches of the model's pattern, and record in its run what is shown."""
    pattern = Pattern.of(asked.pattern if asked.pattern.strip() else "")
    conditions = Where.parse(asked.where, call.style.exposed)
    show = asked.show.strip() or "lines"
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
        values = " ".join(condition.value for condition in conditions)
        query = _plain_words(asked.pattern) or values or history.question or "*"
        search = Search(query, reply.hits, call=call.context.position)
        search.leads = reply.leads
        search.snippets = reply.snippets
        search.excerpts = reply.excerpts
        search.pattern = asked.pattern
        search.where = [condition.text for condition in conditions]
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
    """Return a pattern's words without its syntax, as a query that an encoder can be trained on."""
    without_syntax = re.sub(r"\\\w|\[.*?\]|\{.*?\}|\(\?\w+", " ", pattern)
    return " ".join(re.findall(r"\w[\w-]+", without_syntax))


def _relevance_to(history: History, call: ToolCall) -> Query:
    """Return the main question to rank by: as terms, and as a vector once all passages have one.

    This may run the encoder.
    """
    pipeline = call.pipeline
    question = format_query(pipeline.profile, pipeline.source.tokens, history.question)
    vector = pipeline.source.question_vector(question, history.cache)
    terms = dict.fromkeys(pipeline.analyzer.terms(history.question), 1.0)
    return Query(terms, [] if vector is None else [vector])


def _read_whole(history: History, call: ToolCall) -> set[PassageKey]:
    """Return the withheld passages that `find` showed whole, as a search may not have."""
    searches = (search for turn in history.turns for search in turn.searches)
    found = {hit.key for search in searches if search.pattern is not None for hit in search.hits}
    return found & withheld_keys(history.seen, call.pipeline.profile.repeats)


def _place_of(line: str, text: str, start: int) -> int:
    """Return the line's offset from `start` on, preferably as a whole line, or else `start`."""
    whole = f"\n{text}\n".find(f"\n{line}\n", start)
    return max(whole if whole >= 0 else text.find(line, start), start)


def _whole_word(line: str, match: str) -> str:
    """Return the match with the rest of the word in which it ends."""
    rest = re.match(r"[\w-]*", line[line.find(match) + len(match) :][:100])
    return match + (rest[0] if rest else "")


def _code_excerpt(
    passage: Passage, lines: Sequence[_Line], room: float, width: int
) -> tuple[str, int]:
    """Return numbered lines of code under their definition's name, and how many of them fit.

    The first is shown even if it does not fit.
    """
    own_lines = folded(passage.text).split("\n")
    first_number = passage.metadata.get("line")
    name = ".".join(passage.part.headings[-2:]) if passage.part else ""
    parts: list[str] = []
    at = -1
    for line, match in lines:
        bare = line.strip()
        at = next((n for n in range(at + 1, len(own_lines)) if bare in own_lines[n]), at)
        number = f"{first_number + at}: " if isinstance(first_number, int) else ""
        part = f"  {number}{gist(bare, match, width, is_message=False)}"
        room -= len(part) + 1
        if room < 0 and parts:
            break
        parts.append(part)
    return defused("\n".join([name, *parts])), len(parts)


def _prose_excerpt(
    passage: Passage, lines: Sequence[_Line], room: float, width: int
) -> tuple[str, int]:
    """Return the matching lines of prose or tables as one text, and how many of them fit.

    The first is shown even if it does not fit.
    """
    if len(lines) > 1:
        width = max(width // 2, _NARROWEST)
    parts: list[str] = []
    for part in _prose_parts(passage, lines, width):
        room -= len(part) + len(" ... ")
        if room < 0 and parts:
            break
        parts.append(part)
    joined = re.sub(r" (?:\.\.\. )?(?=\n)", "", " ... ".join(parts))
    return defused(re.sub(r"(?: \.\.\.){2,3} ", " ... ", joined)), len(parts)


def _prose_parts(passage: Passage, lines: Sequence[_Line], width: int) -> Iterator[str]:
    """Yield the text for each matching line, behind its section and table header if new.

    A heading that matches comes with the line under it.
    """
    text = folded(passage.text)
    is_message = _is_one_line_message(passage)
    at = 0
    section = ""
    last_header = None
    for number, (line, match) in enumerate(lines):
        at = _place_of(line, text, at)
        if passage.is_markdown and (title := HEADING.match(line)):  # the answer is under it
            section = title[1]
            under = text[at + len(line) :].lstrip().partition("\n")[0]
            is_next_match = number + 1 < len(lines) and lines[number + 1][0] == under
            answer = "" if is_next_match else one_line(plain(under), width // 2)
            yield f"{section}: {answer}".strip()
            continue

        part = " ".join(gist(line, match, width, is_message=is_message).split())
        header = table_header_at(text, at) if passage.is_markdown else None
        if header is not None:
            rows = header.split("\n") if header != last_header else []
            rows.append(gist(line, match, _WIDE, is_message=False))
            part = "".join(f"\n  {' '.join(row.split())}" for row in rows)
        elif last_header is not None:
            part = f"\n  {part}"
        last_header = header
        above = _section_at(passage, text, at)
        if above not in (section, "", passage.title):
            section = above
            part = f"{one_line(section, 40)}: {part}"
        yield part


def _section_at(passage: Passage, text: str, offset: int) -> str:
    """Return the heading shortly before an offset in the passage's text, or else its section."""
    if passage.is_markdown:
        headings: list[str] = HEADING.findall(text, max(0, offset - MESSAGE_CHARS), offset)
        if headings:
            return headings[-1]
    return section_of(passage)


def _is_one_line_message(passage: Passage) -> bool:
    return passage.is_message and "\n" not in passage.text.strip()


def _count_line(matches: int, documents: int) -> str:
    """Return the first line of a list of matches, such as "12 matches in 3 records:"."""
    line = f"{matches:,} {'match' if matches == 1 else 'matches'}"
    if documents < matches:
        line += f" in {documents:,} {'record' if documents == 1 else 'records'}"
    return f"{line}:"


class Listing:
    """A reply's room, the passages that it has named, and its lists of counts."""

    def __init__(self, call: ToolCall, records: Records, rule: Filter | None, offset: int) -> None:
        self.call = call
        self.rule = rule
        """The run's filter, without `where`."""
        self.offset = offset
        self.hits: list[Hit] = []
        """Passages that were shown whole, and so are given."""
        self.snippets: list[Snippet] = []
        self.leads: list[Hit] = []
        """Those of which only a line or the title was shown."""
        self.excerpts: dict[str, str] = {}
        """What was shown of the leads, by id."""
        self._records = records
        self._room = max(call.style.room - _FOR_NOTES, _NARROWEST)
        self._most = self._room // _SHORTEST_ENTRY + 1
        """The most entries that could fit in the reply."""

    def by_field(self, field: str, documents: int, tally: Sequence[tuple[Scalar, int]]) -> str:
        """Return the reply that counts the matching records by the values of a field.

        A value that is a record's id is shown with its title, and that record is added to `leads`.
        """
        if not documents:
            return _NO_MATCHES
        opening = f"{documents:,} records match, with {len(tally):,} values of {field}:"
        return self._counts(opening, tally, len(tally))

    def _counts(self, opening: str, tally: Sequence[tuple[Scalar, int]], total: int) -> str:
        """Return `opening`, the tally's lines that fit from the offset on, and a note on the rest.

        `total` counts all values. Records that the values name by id are added to `leads`.
        """
        window = tally[self.offset :][: self._most]
        named = self._records_named([str(value) for value, _ in window])
        lines = []
        for value, count in window:
            line = f"{count:,} {one_line(value)}"
            if str(value) in named:
                line += f" ({named[str(value)]})"
            lines.append(line)
        lines = self._fitting(lines, total)
        return "\n".join([opening, *lines]) + self._rest(total, len(lines))

    def _records_named(self, texts: Sequence[str]) -> dict[str, str]:
        """Return the title for each text that is a record's id, and add that record to `leads`.

        That spares the model a look-up. Only texts with a code in them are tried, and records that
        are shown already or that the filter hides are left out.
        """
        shown = {hit.id for hit in (*self.hits, *self.leads)}
        analyzer = self.call.pipeline.analyzer
        codes = [
            text for text in dict.fromkeys(texts) if text not in shown and analyzer.codes(text)
        ]
        named = {}
        for code in codes[:_MOST_NAMED]:
            record = self._records.passage(code)
            if record and title_of(record) and passes(self.rule, record):
                named[code] = one_line(title_of(record), 40)
                self.leads.append(Hit(**vars(record)))
        return named

    def _fitting(self, lines: list[str], total: int) -> list[str]:
        """Return the first lines of a list of `total`, as many as fit and at least one."""
        ends = np.cumsum([len(line) + 1 for line in lines])
        room = self._room_for(total, fitting=int(ends.searchsorted(self._room, "right")))
        return lines[: max(1, int(ends.searchsorted(room, "right")))]

    def _room_for(self, total: int, fitting: int) -> float:
        """Return the room to fill where `fitting` of `total` entries fit: less if broad."""
        is_broad = total > _BROAD * fitting and not (self.offset or self.call.style.reply_tokens)
        return self._room * _SHARE_IF_BROAD if is_broad else self._room

    def _rest(self, total: int, shown: int, places: str = "") -> str:
        """Return the note on how many more entries there are and how to get them, or ""."""
        done = self.offset + shown
        if done >= total:
            return ""
        return f"\n({total - done:,} more{places}. Narrow it, or give offset={done}.)"


class Reply(Listing):
    """The reply that lists the matches of one scan."""

    def __init__(
        self, call: ToolCall, scan: Scan, rule: Filter | None, offset: int, given: Set[PassageKey]
    ) -> None:
        """Run the scan, and keep its matches in `found`."""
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
        """Thin out the matches in `found` that are only of a title or id, and set `_threads`.

        A document or thread keeps one of them if none of its lines match, and otherwise none.
        """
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
        """Move the matches that are most relevant to the question to the front."""
        rows = self.found.rows
        best = rows.searchsorted(self.scan.best(rows, question, _RANKED))
        self.found = self.found.at(np.concatenate([best, np.delete(np.arange(len(rows)), best)]))

    def lines(self) -> str:
        """Return the reply for show="lines": the matches from the offset on, under their titles.

        What is shown is added to `hits` and `leads`. Raises `InputError` if the offset is past the
        end.
        """
        found = self.found
        counts = np.maximum(found.lines, 1)  # a title or an id is one match
        ends = counts.cumsum()
        total = int(ends[-1])
        first = int(ends.searchsorted(self.offset, "right"))
        if first == len(ends):
            raise InputError(f"The offset is past the end: there are {total:,} matches.")
        last = int(ends.searchsorted(self.offset + self._most))
        skip = self.offset - int(ends[first] - counts[first])
        window, lines = self._read(found.at(slice(first, last + 1)), skip)
        passages = self.scan.records.passages_at(window.rows.tolist())

        fill = partial(self._fill, window, passages, lines, skip)
        room = self._room_for(total, fitting=self._room // _NARROW)
        groups, shown = fill(room, _WIDE if total <= _FEW_MATCHES else _NARROW)
        # Finishing a list costs no more text than its second page would, and saves the call.
        left = total - self.offset
        if shown < left < 2 * shown:
            for width in (_NARROW, _NARROWEST):
                all_groups, count = fill(self._room * self.call.style.stretch, width)
                if count == left:
                    groups = all_groups
                    shown = count
                    break

        blocks = [
            self._group(texts, passages, is_first=number == 0)
            for number, texts in enumerate(groups.values())
        ]
        # The ids' titles are not in the budget, so one that the developer has set must have room.
        is_full = self.call.style.reply_tokens and sum(map(len, blocks)) > self._room / 2
        if not is_full and (ids := self._ids_line(groups, lines)):
            blocks.append(ids)
        opening = _count_line(total, len(np.unique(found.documents)))
        rest = found.at(slice(int(ends.searchsorted(self.offset + shown, "right")), None))
        return "\n".join([opening, *blocks]) + self._rest(total, shown, self._places(rest))

    def _read(self, window: Matches, skip: int) -> tuple[Matches, dict[int, list[_Line]]]:
        """Return as much of the window as could fit, and its matching lines by row.

        The first `skip` lines are left out.
        """
        lines: defaultdict[int, list[_Line]] = defaultdict(list)
        if matched := window.rows[window.lines > 0].tolist():
            for row, line, match in self.scan.lines.read(matched, skip, self._most):
                lines[row].append((line, match))
        least_sizes = []
        for row in window.rows.tolist():
            first_line = lines[row][0][0] if lines[row] else ""
            least_sizes.append(min(len(first_line), _NARROWEST // 2) + _SHORTEST_ENTRY)
        last = int(np.cumsum(least_sizes).searchsorted(2 * self._room))
        return window.at(slice(last + 1)), lines

    def _ids_line(self, groups: _Groups, lines: dict[int, list[_Line]]) -> str:
        """Return the line that gives the titles of the records whose ids matched, or "".

        Those records are added to `leads`.
        """
        rows = [row for texts in groups.values() for row in texts]
        words = [_whole_word(line, match) for row in rows for line, match in lines[row]]
        named = self._records_named(words)
        if not named:
            return ""
        return "Ids: " + "; ".join(f"{name} is {title}" for name, title in named.items())

    def _fill(
        self,
        window: Matches,
        passages: dict[int, Passage],
        lines: dict[int, list[_Line]],
        skip: int,
        room: float,
        width: int,
    ) -> tuple[_Groups, int]:
        """Return the texts that fit in `room` characters, by group, and how many matches they show.

        The first is taken even if it does not fit.
        """
        groups: _Groups = {}
        shown = 0
        sizing = Entries(self.call.style.metadata)
        columns = (window.rows.tolist(), window.lines.tolist(), window.groups.tolist())
        for row, count, group in zip(*columns, strict=True):
            passage = passages[row]
            if group not in groups:
                room -= len(passage.title[:200])
            text, taken = self._excerpt(row, passage, lines[row], room - len(passage.id), width)
            room -= len(sizing.line(passage, text)) - len(text) + 1
            if (count and not lines[row]) or (shown and len(text) > room):
                break
            groups.setdefault(group, {})[row] = text
            room -= len(text)
            shown += taken
            due = count - skip if row == window.rows[0] else count
            if taken < due:
                break
        return groups, shown

    def _excerpt(
        self, row: int, passage: Passage, lines: Sequence[_Line], room: float, width: int
    ) -> tuple[str, int]:
        """Return the text to show for a passage, and how many matches that shows."""
        if row in self._threads:
            return f"(the first of {self._threads[row]:,} records with this title)", 1
        if passage.key in self.given and len(passage.text) > 2 * _REMINDER:
            return f"{one_line(passage.text, _REMINDER)} (seen)", max(len(lines), 1)
        is_line = _is_one_line_message(passage)
        is_short = len(passage.text) <= width and not TABLE_RULE.search(passage.text)
        if passage.is_message and is_short and not is_line:
            return one_line(passage.text, width), max(len(lines), 1)
        if not lines:
            return one_line(passage.text, width if is_line else width // 3), 1
        if passage.is_code:
            return _code_excerpt(passage, lines, room, width)
        return _prose_excerpt(passage, lines, room, width)

    def _group(self, texts: dict[int, str], passages: dict[int, Passage], is_first: bool) -> str:
        """Return the entries of one document or thread under its title, and record them as shown.

        They are in their own order, but the first group has the best match of all in front.
        """
        rows = list(texts)
        rows = [rows[0], *sorted(rows[1:])] if is_first else sorted(rows)
        for row in rows:
            self._note(passages[row], texts[row])
        last_header: dict[str, str] = {}
        lines = []
        for row in rows:
            text = without_repeated_header(texts[row], passages[row], last_header)
            lines.append(self._entries.line(passages[row], text))
        return "\n".join(filter(None, [title_of(passages[rows[0]]), *lines]))

    def _note(self, passage: Passage, shown: str) -> None:
        """Record a passage as a hit if all of it is shown, and otherwise as a lead."""
        if folded(shown).split() == folded(passage.text).split():
            self.hits.append(Hit(**vars(passage)))
            self.snippets.append(Snippet("", shown))
        else:
            self.leads.append(Hit(**vars(passage)))
            self.excerpts[passage.id] = shown

    def titles(self) -> str:
        """Return the reply for show="titles": a line for each matching document or thread.

        As many as fit from the offset on are listed, and added to `leads`.
        """
        found = self.found
        _, group, sizes = np.unique(found.groups, return_inverse=True, return_counts=True)
        unit = np.where(sizes[group] > _MOST_NAMESAKES, found.groups, found.documents)
        _, firsts, which = np.unique(unit, return_index=True, return_inverse=True)
        has_pattern = self.scan.lines.pattern.wanted
        weights = found.lines if has_pattern else found.groups != found.documents
        counts = np.bincount(which, weights)
        window = firsts.argsort()[self.offset :][: self._most]
        rows = found.rows[firsts[window]].tolist()
        passages = self.scan.records.passages_at(rows)
        lines = []
        for row, count in zip(rows, counts[window].astype(int).tolist(), strict=True):
            count = self._threads.get(row, count)
            title = title_of(passages[row]) or opening_words(passages[row])
            line = f"- {shown_id(passages[row].id)}: {title}"
            lines.append(f"{line} ({count:,})" if count > 1 else line)
        lines = self._fitting(lines, len(firsts))
        self.leads += [Hit(**vars(passages[row])) for row in rows[: len(lines)]]
        opening = f"{len(firsts):,} documents or threads, with their matches:"
        return "\n".join([opening, *lines]) + self._rest(len(firsts), len(lines))

    def text(self, show: str, history: History) -> str:
        """Return the reply in the form that `show` asks for, and fill `hits` and `leads` from it.

        Lines and titles are first ranked by the main question, if there is one.
        """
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
        """Return the words that say which documents hold most of the further matches, or ""."""
        if len(rest.rows) < 2:
            return ""
        _, firsts, group = np.unique(rest.groups, return_index=True, return_inverse=True)
        sizes = np.bincount(group, np.maximum(rest.lines, 1)).astype(int)
        largest = np.lexsort((firsts, -sizes))[:_PLACES_NAMED]
        rows = rest.rows[firsts[largest]].tolist()
        passages = self.scan.records.passages_at(rows)
        names = [one_line(title_of(passages[row]) or passages[row].document_id, 45) for row in rows]
        return ", most in " + ", ".join(
            f"{name} ({size:,})" for name, size in zip(names, sizes[largest], strict=True)
        )
