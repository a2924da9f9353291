"""A message as `get_document` shows it: among its neighbours in the thread."""

from __future__ import annotations

import re
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import islice
from typing import Any

from iter_plugins.core.filters import Filter
from iter_plugins.core.passages import Passage
from iter_plugins.core.places import citation
from iter_plugins.history.records import Visit
from iter_plugins.search.pipeline import Pipeline
from iter_plugins.tools.text import Entries, defused, heading, one_line, shown_id, untold

THREAD_CHARACTERS = 2_000
"""The room for a message and its neighbours."""
_MOST_BEFORE = 3
"""The most earlier messages that are shown."""
_MOST_AFTER = 10
"""The most later messages that are shown."""
_LONGEST_LINE = 400
"""A neighbour's text is cut at about this many characters."""
_PAUSE_HOURS = 12
"""A pause this long between two messages ends a conversation."""
_CONVERSATION_KEY = re.compile(
    r"(?i)^(?:thread|conversation|meeting|channel|session|ticket|room|chat)"
    r"(?:[_ ]?(?:id|ts|name))?$"
)
_OPENING_TIME = re.compile(r"\W{0,2}(\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d)?)")


@dataclass
class _Side:
    """The neighbours on one side of the opened message, nearest first."""

    opened: Passage
    neighbours: list[Passage]
    taken: list[Passage] = field(default_factory=list)
    """The neighbours that the reply shows."""

    def next_message(self, shown: Set[str]) -> Passage | None:
        """Return the nearest neighbour not yet taken, if it is new and of the same conversation."""
        if len(self.taken) == len(self.neighbours):
            return None
        last = self.taken[-1] if self.taken else self.opened
        message = self.neighbours[len(self.taken)]
        if message.id in shown or not _belong_together(last, message):
            return None
        return message


def has_neighbours(pipeline: Pipeline, message: Passage, rule: Filter | None) -> bool:
    """Return whether the filter lets through a message before or after this one in its thread."""
    return any(_neighbours(pipeline, message, rule, step, 1) for step in (1, -1))


def _neighbours(
    pipeline: Pipeline, message: Passage, rule: Filter | None, step: int, most: int
) -> list[Passage]:
    """Return the nearest later messages for a `step` of 1, or the nearest earlier ones for -1."""
    return list(islice(pipeline.source.thread(message, step, rule), most))


class Thread:
    """A message with its neighbours, to be read once."""

    def __init__(self, pipeline: Pipeline, opened: Passage, rule: Filter | None) -> None:
        """Fetch from the source the neighbours that the filter lets through."""
        self._opened = opened
        # One more than is shown, so that the reply can name what comes next.
        self._before = _Side(opened, _neighbours(pipeline, opened, rule, -1, _MOST_BEFORE + 1))
        self._after = _Side(opened, _neighbours(pipeline, opened, rule, 1, _MOST_AFTER + 1))

    @property
    def has_neighbours(self) -> bool:
        """Whether any neighbour was fetched, even one of another conversation."""
        return bool(self._before.neighbours or self._after.neighbours)

    def read(self, room: int, fields: Sequence[str] | None, shown: set[str]) -> tuple[str, Visit]:
        """Return the message among as many neighbours as fit in `room` characters, and its visit.

        `shown` holds the ids that the reply has shown already. Those shown whole here are added.
        """
        opened = self._opened
        self._take_neighbours(room - len(opened.text), shown)
        messages = [*reversed(self._before.taken), opened, *self._after.taken]
        texts = {message.id: one_line(message.text, _LONGEST_LINE) for message in messages}
        texts[opened.id] = defused(opened.text.strip()).replace("\n", "\n  ")

        entries = Entries(fields)
        entries.line(opened, "")  # the heading has its fields
        lines = [heading(opened, untold(opened, citation(opened, fields), opened.text))]
        lines += [entries.line(message, texts[message.id]) for message in messages]
        listed = [message.id for message in messages]
        for side, word in ((self._before, "before"), (self._after, "after")):
            if beyond := side.next_message(shown):
                opening = one_line(beyond.text, 50)
                lines.append(f"(Comes {word} this: {shown_id(beyond.id)}, {opening})")
                listed.append(beyond.id)

        others = [message for message in messages if message is not opened]
        whole = [opened, *(other for other in others if len(other.text) <= _LONGEST_LINE)]
        shown.update(message.id for message in whole)
        excerpts = {other.id: [other.text_digest, texts[other.id]] for other in others}
        return "\n".join(lines), Visit.of(opened, whole, listed=listed, excerpts=excerpts)

    def _take_neighbours(self, room: int, shown: Set[str]) -> None:
        """Take three later messages for each earlier one. The nearest on a side need not fit."""
        turns = [self._after, self._before, self._after, self._after] * _MOST_BEFORE
        turns += [self._after] * (_MOST_AFTER - 3 * _MOST_BEFORE)
        for side in turns:
            message = side.next_message(shown)
            if message is None or not message.is_message:
                continue
            size = min(len(message.text), _LONGEST_LINE) + len(message.id)
            if size <= room or not side.taken:
                side.taken.append(message)
                room -= size


def _belong_together(message: Passage, other: Passage) -> bool:
    """Return whether two neighbouring messages under one title are of one conversation."""
    keys = [key for key in message.metadata if _CONVERSATION_KEY.search(str(key))]
    is_same = all(message.metadata[key] == other.metadata.get(key) for key in keys)
    return is_same and _hours_between(message, other) < _PAUSE_HOURS


def _hours_between(message: Passage, other: Passage) -> float:
    """Return the hours between two messages, or 0 if that is not known.

    The times are from the first field that holds one in both, or else from the texts' starts.
    """
    pairs: list[tuple[Any, Any]] = [
        (value, other.metadata.get(name)) for name, value in message.metadata.items()
    ]
    pairs.append((_opening_time(message), _opening_time(other)))
    for pair in pairs:
        with suppress(ValueError, TypeError):
            earlier, later = sorted(datetime.fromisoformat(time) for time in pair)
            return (later - earlier) / timedelta(hours=1)
    return 0


def _opening_time(message: Passage) -> str | None:
    """Return the ISO date or time with which the message's text starts, if there is one."""
    match = _OPENING_TIME.match(message.text)
    return match[1] if match else None
