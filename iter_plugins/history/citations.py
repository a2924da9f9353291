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
"""Returns what is under an id now, within the run's filter, or raises LookupError if unknown."""
_URL = re.compile(r"https?://[^\s<>\"')\]]{1,2000}(?<![.,;:!?])")
_MARKDOWN_SIGN = re.compile(r"([\\`*\[\]<]|(?<![^\W_])_|_(?![^\W_]))")
"""Matches a character that has to be escaped to stay text in Markdown."""


@dataclass(frozen=True, kw_only=True)
class Citation:
    """One passage that an answer cites at one place, checked against what the model was given."""

    id: str
    """The id of the cited passage or document. If it is not known, the name in the answer."""
    status: Status
    """Whether the model was shown the passage.

    It is "given" if so, and "changed" if its text has changed or gone since. It is "not given" if
    the passage was made up, or was only listed as a lead.
    """
    quote_holds: bool | None = None
    """Whether the quotations beside the citation are in the passage. None if there are none.

    Where several passages are cited together, each quotation needs to be in one of them.
    """
    quotes: Sequence[str] = ()
    """The quotations that the answer puts beside the citation."""
    text: str = ""
    """What the model was shown of the passage."""
    title: str = ""
    """The passage's title."""
    source: str | None = None
    """The passage's URL or file, or else the id of the document that it is a chunk of."""
    section: str | None = None
    """The headings over the passage, if it has any."""
    page: Any = None
    """The passage's page, counted from 1, or else the page's label. None if it has neither."""
    line: int | None = None
    """The line of its file on which the passage starts, if that is known."""
    span: tuple[int, int] = (0, 0)
    """The start and end of the citation in the answer, in characters."""
    label: str = field(default="", repr=False)
    """The words in that span that are more than a citation, such as a link's."""

    @property
    def holds(self) -> bool:
        """Whether the passage was given and is unchanged, and no quotation of it has failed."""
        return self.status == "given" and self.quote_holds is not False


def _no_lookup(given: Given, name: str) -> Passage | None:
    """Raise LookupError, which says that it cannot be told whether a passage has changed."""
    raise LookupError


def check(answer: str, given: Iterable[Given], lookup: Lookup = _no_lookup) -> list[Citation]:
    """Return the answer's citations in order, each checked against what the run was given.

    Only what the run was given is looked up, so no other passage can be probed for. An answer that
    is not text, or is too long, raises InputError.
    """
    if not isinstance(answer, str) or len(answer) > MAX_ANSWER_CHARS:
        raise InputError(f"An answer must be text of at most {MAX_ANSWER_CHARS:,} characters.")
    by_name, names = _citable(list(given))
    looked_up: dict[tuple[str, str], Passage | None] = {}

    def lookup_once(item: Given, name: str) -> Passage | None:
        if (item.source, name) not in looked_up:
            looked_up[item.source, name] = lookup(item, name)
        return looked_up[item.source, name]

    @cache
    def standing(name: str) -> Standing:
        return _standing(name, by_name.get(name, []), lookup_once)

    return [cited for mark in marks_in(answer, names) for cited in _checked(mark, standing)]


def _citable(given: Sequence[Given]) -> tuple[dict[str, list[Given]], Names]:
    """Return the passages behind each name that an answer may cite, and a matcher of the names."""
    by_id: defaultdict[str, list[Given]] = defaultdict(list)
    by_other_name: defaultdict[str, list[Given]] = defaultdict(list)
    for item in given:
        by_id[item.passage.id].append(item)
        for name in _other_names(item.passage):
            by_other_name[name].append(item)
    # A URL in a passage's text stands for that passage, unless it is another's own.
    by_name = {url: [item] for item in given for url in _URL.findall(item.shown or "")}
    for name in (*by_id, *by_other_name):
        by_name[name] = by_id.get(name, []) + by_other_name.get(name, [])
    urls = {name for name in by_other_name if "://" in name}
    ids = [*by_id, *urls, *(item.passage.document_id for item in given)]
    shown_ids = {item.passage.id for item in given if item.shown is not None}
    shown_texts = {item.shown or "" for item in given}
    return by_name, Names(by_name, ids, shown_ids, " ".join([*by_name, *shown_texts]))


def _other_names(passage: Passage) -> set[str]:
    """Return what may cite a passage besides its id: its document, URL, source or title."""
    places = locations_in(passage.metadata)
    if "anchor" in passage.metadata:
        places += [f"{place}#{passage.metadata['anchor']}" for place in places]
    urls = [place.rstrip("/") for place in places if "://" in place]
    for url in urls:
        places += [url, f"{url}/"]
    names = {passage.document_id, *places}
    if " " in passage.title:
        names.add(passage.title)
    return names - {"", passage.id}


def _checked(mark: Mark, standing: Callable[[str], Standing]) -> Iterable[Citation]:
    """Yield a citation for each id of the mark. A quotation needs to be in only one of them."""
    found = [standing(name) for name in dict.fromkeys(mark.ids)]
    texts = [text for _, quotable in found for text in quotable]
    all_hold = all(any(text.holds(quote) for text in texts) for quote in mark.quotes)
    for fields, _ in found:
        quote_holds = all_hold and fields["status"] != "not given"
        yield Citation(
            **fields,
            quote_holds=quote_holds if mark.quotes else None,
            quotes=tuple(mark.quotes),
            span=(mark.start, mark.end),
            label=mark.label,
        )


def _standing(name: str, given: Sequence[Given], lookup: Lookup) -> Standing:
    """Return the fields of a citation of the name, and the texts that it may quote.

    A name that was only listed is "not given", and one is "changed" if any of its passages is.
    """
    given = [item for item in given if item.shown is not None]
    if not given:
        return {"id": name, "status": "not given"}, []
    status = "given"
    passages: list[Passage] = []
    shown: list[str] = []
    whole: list[str] = []
    for item in given:
        passage = _if_unchanged(item, lookup)
        if passage is None:
            status = "changed"
            passage = item.passage
        passages.append(passage)
        shown.append(item.shown or passage.text)
        whole += [passage.titled_text if passage.text else "", item.passage.full_text]
    first = passages[0]
    ids = {item.passage.id for item in given}
    place = citation(first)
    fields: dict[str, Any] = {
        "id": first.id if len(ids) == 1 and name != first.document_id else name,
        "status": status,
        "text": "\n...\n".join(filter(None, dict.fromkeys(shown))),
        "title": first.title,
        "source": place.get("source", first.document_id if first.part else None),
    }
    is_one_place = len(ids) == 1 or name in ids
    if is_one_place:
        fields |= {key: place.get(key) for key in ("section", "page", "line")}
    elif locations := locations_in(first.metadata):
        fields["source"] = locations[0]
    quotable = list(filter(None, dict.fromkeys([*shown, *whole])))
    if quotable:
        quotable.append(f"{first.title} {place.get('section') or ''} {shown[0]}")
    return fields, [reading for text in quotable for reading in readings_of(text)]


def _if_unchanged(given: Given, lookup: Lookup) -> Passage | None:
    """Return the passage as it is now, or None if it has changed or gone.

    The given one is returned if that cannot be told, or if the present one has no metadata.
    """
    try:
        now = lookup(given, given.passage.id)
        if now is None or not _is_same(given, now, lookup):
            return None
    except LookupError:
        return given.passage
    has_lost_metadata = given.passage.metadata and not now.metadata
    return given.passage if has_lost_metadata else now


def _is_same(given: Given, now: Passage, lookup: Lookup) -> bool:
    """Return whether the passage that is there now still has the text that was given.

    Without a digest, it is enough that the shown text is still somewhere in its document.
    """
    if known := given.passage.text_digest:
        return known == (now.text_digest or digest(now.titled_text))
    # Only the text is known. It may go on into other chunks, and start with a section's name.
    text = (lookup(given, now.document_id) or now).titled_text
    lines = (
        re.sub(r"\A.{1,300}?:(?: |$)|^  \d+: ", "", line)
        for line in (given.shown or "").split("\n")
    )
    words = _letters(text)
    return all(_letters(part) in words for line in lines for part in line.split("..."))


def _letters(text: str) -> str:
    """Return only the letters and digits of the text, without its markup."""
    return re.sub(r"\W|_", "", plain(text))


def with_footnotes(answer: str, citations: Sequence[Citation]) -> str:
    """Return the answer as Markdown, with numbered citations and a list of their sources.

    Where a citation does not hold, the list says why. It takes the place of a numbered list of
    sources in the answer.
    """
    numbers: dict[str, int] = {}
    groups: defaultdict[tuple[int, int], list[Citation]] = defaultdict(list)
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


def _source_line(cited: Citation) -> str:
    """Return the citation's entry in the list of sources, with why it fails if it does."""
    parts = [cited.title, cited.section, cited.source or cited.id]
    if cited.page is not None:
        parts.append(f"page {cited.page}")
    if cited.line is not None:
        parts.append(f"line {cited.line}")
    text = ", ".join(map(str, dict.fromkeys(filter(None, parts))))
    text = _MARKDOWN_SIGN.sub(r"\\\1", " ".join(text.split()))
    if cited.status == "changed":
        return f"{text} (has changed since it was read)"
    if cited.status != "given":
        return f"{text} (not among what was read)"
    if cited.quote_holds is False:
        return f"{text} (does not hold the quotation)"
    return text
