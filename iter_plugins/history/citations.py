"""Checking an answer's citations against what the run was shown, and writing them as footnotes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from iter_plugins.core.errors import InputError
from iter_plugins.core.limits import MAX_ANSWER_CHARS
from iter_plugins.core.passages import Passage, digest, locations_in
from iter_plugins.core.places import citation
from iter_plugins.history.given import Given
from iter_plugins.history.marks import Mark, Names, marks_in
from iter_plugins.history.quotations import Quotable, readings_of
from iter_plugins.history.source_lists import source_list_in
from iter_plugins.text.markup import plain

Status = Literal["given", "not given", "changed"]
Standing = tuple[dict[str, Any], list[Quotable]]
"""A citation's own fields, and the texts that it may quote."""
Lookup = Callable[[Given, str], Passage | None]
"""What is under an id now, within the run's filter. Raises LookupError if that cannot be told."""
_URL = re.compile(r"https?://[^\s<>\"')\]]{1,2000}(?<![.,;:!?])")


@dataclass(frozen=True, kw_only=True)
class Citation:
    """One passage that an answer cites, at one place."""

    id: str
    status: Status
    """"changed" if the run was given it, and its text has changed or gone since."""
    quote_holds: bool | None = None
    """Whether the quotations beside it are known to be in the passage. None if there are none."""
    quotes: Sequence[str] = ()
    text: str = ""
    """What the model was shown of it."""
    title: str = ""
    source: str | None = None
    section: str | None = None
    page: Any = None
    line: int | None = None
    span: tuple[int, int] = (0, 0)
    """Where the answer cites it."""
    label: str = field(default="", repr=False)
    """The words in that span that are more than a citation, such as a link's."""

    @property
    def holds(self) -> bool:
        return self.status == "given" and self.quote_holds is not False


def _no_lookup(given: Given, name: str) -> Passage | None:
    raise LookupError


def check(answer: str, given: Iterable[Given], lookup: Lookup = _no_lookup) -> list[Citation]:
    """Only what the run was given is looked up, so no other passage can be probed for."""
    if not isinstance(answer, str) or len(answer) > MAX_ANSWER_CHARS:
        raise InputError(f"An answer must be text of at most {MAX_ANSWER_CHARS:,} characters.")
    by_id, by_other = defaultdict[str, list[Given]](list), defaultdict[str, list[Given]](list)
    given = list(given)
    for one in given:
        by_id[one.passage.id].append(one)
        for name in _other_names(one.passage):
            by_other[name].append(one)
    shown_in = {url: [one] for one in given for url in _URL.findall(one.shown or "")}
    shown = {one.passage.id for one in given if one.shown is not None}
    named = shown_in | {
        name: by_id.get(name, []) + by_other.get(name, []) for name in (*by_id, *by_other)
    }
    urls = {name for name in by_other if "://" in name}
    ids = [*by_id, *urls, *(one.passage.document_id for one in given)]
    names = Names(named, ids, shown, " ".join([*named, *{one.shown or "" for one in given}]))
    found: dict[tuple[str, str], Passage | None] = {}

    def lookup_once(one: Given, name: str) -> Passage | None:
        if (one.source, name) not in found:
            found[one.source, name] = lookup(one, name)
        return found[one.source, name]

    standing = cache(lambda name: _standing(name, named.get(name, []), lookup_once))
    return [one for mark in marks_in(answer, names) for one in _checked(mark, standing)]


def _other_names(passage: Passage) -> set[str]:
    places = locations_in(passage.metadata)
    places += [
        f"{place}#{passage.metadata['anchor']}" for place in places if "anchor" in passage.metadata
    ]
    places += [
        one
        for place in places
        for one in (place.rstrip("/"), place.rstrip("/") + "/")
        if "://" in place
    ]
    return {passage.document_id, *places, passage.title * (" " in passage.title)} - {"", passage.id}


def _checked(mark: Mark, standing: Callable[[str], Standing]) -> Iterable[Citation]:
    """A quotation beside several citations needs to be in one of them."""
    found = [standing(name) for name in dict.fromkeys(mark.ids)]
    texts = [text for _, readable in found for text in readable]
    holds = all(any(text.holds(quote) for text in texts) for quote in mark.quotes)
    for fields, _ in found:
        yield Citation(
            **fields,
            quote_holds=holds and fields["status"] != "not given" if mark.quotes else None,
            quotes=tuple(mark.quotes),
            span=(mark.start, mark.end),
            label=mark.label,
        )


def _standing(name: str, given: Sequence[Given], lookup: Lookup) -> Standing:
    if not (given := [one for one in given if one.shown is not None]):
        return {"id": name, "status": "not given"}, []
    status, shown, whole, first = "given", list[str](), list[str](), None
    for one in given:
        passage = one.passage
        try:
            now = lookup(one, passage.id)
            is_same = now is not None and _is_same(one, now, lookup)
        except LookupError:
            now, is_same = passage, True
        if now is not None and is_same:
            passage = now if now.metadata or not passage.metadata else passage
        else:
            status = "changed"
        shown.append(one.shown or passage.text)
        whole += [passage.titled_text if passage.text else "", one.passage.full_text]
        first = first or passage
    assert first is not None
    ids = {one.passage.id for one in given}
    place = citation(first)
    is_one_place = len(ids) == 1 or name in ids
    source = place.get("source", first.document_id if first.part else None)
    fields = {
        "id": first.id if len(ids) == 1 and name != first.document_id else name,
        "status": status,
        "text": "\n...\n".join(filter(None, dict.fromkeys(shown))),
        "title": first.title,
        "source": source if is_one_place else next(iter(locations_in(first.metadata)), source),
    }
    if is_one_place:
        fields |= {key: place.get(key) for key in ("section", "page", "line")}
    readable = list(filter(None, dict.fromkeys([*shown, *whole])))
    if readable:
        readable.append(f"{first.title} {place.get('section') or ''} {shown[0]}")
    return fields, [reading for text in readable for reading in readings_of(text)]


def _is_same(given: Given, now: Passage, lookup: Lookup) -> bool:
    if known := given.passage.text_digest:
        return known == (now.text_digest or digest(now.titled_text))
    # Only the text is known. It may go on into other pieces, and start with a section's name.
    text = (lookup(given, now.document_id) or now).titled_text
    lines = (
        re.sub(r"\A.{1,300}?:(?: |$)|^  \d+: ", "", line)
        for line in (given.shown or "").split("\n")
    )
    words = _letters(text)
    return all(_letters(part) in words for line in lines for part in line.split("..."))


def _letters(text: str) -> str:
    return re.sub(r"\W|_", "", plain(text))


def with_footnotes(answer: str, citations: Sequence[Citation]) -> str:
    """Markdown. Where a citation does not hold, the list of sources says why.

    That list takes the place of a numbered one in the answer.
    """
    numbers: dict[str, int] = {}
    groups = defaultdict[tuple[int, int], list[Citation]](list)
    for cited in citations:
        numbers.setdefault(_source_line(cited), len(numbers) + 1)
        groups[cited.span].append(cited)
    replacements = {}
    for span, group in groups.items():
        marks = "".join(dict.fromkeys(f"[{numbers[_source_line(cited)]}]" for cited in group))
        replacements[span] = f"{group[0].label} {marks}".lstrip()
    if old_list := source_list_in(answer):
        replacements[old_list.start, old_list.end] = ""
    parts = []
    at = 0
    for (start, end), replacement in sorted(replacements.items()):
        if start >= at:  # the others are inside the old list
            parts += [answer[at:start], replacement]
            at = end
    text = "".join([*parts, answer[at:]])
    listed = [f"{number}. {line}" for line, number in numbers.items()]
    return "\n".join([text.rstrip(), "", "Sources:", "", *listed]) if listed else text


def _source_line(one: Citation) -> str:
    places = [
        f"{name} {at}" for name, at in (("page", one.page), ("line", one.line)) if at is not None
    ]
    parts = dict.fromkeys(filter(None, [one.title, one.section, one.source or one.id, *places]))
    text = re.sub(
        r"([\\`*\[\]<]|(?<![^\W_])_|_(?![^\W_]))",
        r"\\\1",
        " ".join(", ".join(map(str, parts)).split()),
    )
    if one.status != "given":
        return text + (
            " (has changed since it was read)"
            if one.status == "changed"
            else " (not among what was read)"
        )
    return text + " (does not hold the quotation)" * (one.quote_holds is False)
