"""The run files of LRAT, ITER and BrowseComp-Plus, and folders of them and of our logs."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from iter_plugins.core.errors import InputError, StorageError
from iter_plugins.core.passages import Hit, Part, as_id, well_formed
from iter_plugins.evaluation.questions import holds_recorded_runs, read_runs
from iter_plugins.history.guessing import ERROR_PREFIX
from iter_plugins.history.log import read_log
from iter_plugins.history.records import Search, Turn, Visit
from iter_plugins.history.run import Run
from iter_plugins.history.transcript import queries_in, text_in
from iter_plugins.system.files import OnProblem, open_text, refuse

RUN_FILE_VERSION = 1
RUN_SUFFIXES = (".json", ".jsonl", ".jsonl.gz")
_SNIPPET_CHARS = 300
"""How much of a hit's text a run file keeps."""
_SEARCH_FIELDS = ("call", "encoded_query", "already_seen", "pattern", "where")
"""The fields of a search that we add to the papers' format."""
_VISIT_FIELDS = ("document", "covers", "listed")
"""The fields of a visit that we add to the papers' format."""
# The papers' search output, and ours.
_HIT = re.compile(r"^(?:DocID:\s*(\S+)\n(?:\[(.*)\]\n)?|\[docid: (.+?)\] ?(.*)\n)", re.MULTILINE)


def read_trajectories(paths: Sequence[Path], on_problem: OnProblem = refuse) -> Iterator[Run]:
    """Yield the runs in logs, run files and replay sets.

    A folder gives every log and .json run file below it; a replay set must be named itself. What is
    unreadable in a log or a run file goes to `on_problem`, which raises by default.
    """
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give a log, a run file or a folder of them.")
        found = sorted(file for file in path.rglob("*") if file.name.endswith(RUN_SUFFIXES))
        for file in found if path.is_dir() else [path]:
            if file == path and file.suffix != ".json" and holds_recorded_runs(file):
                yield from (run.as_run() for run in read_runs(file))
                continue
            if file.suffix != ".json":
                yield from map(_with_whole_reads, read_log(file, on_problem))
                continue
            try:
                with open_text(file) as text:
                    trajectory = trajectory_of(json.load(text), file.stem)
            except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
                on_problem(f"{file}: not a readable run file ({error!r}).")
            else:
                yield _with_whole_reads(trajectory)


def _with_whole_reads(run: Run) -> Run:
    """Merge, in place, the visits to consecutive pieces of one document, and return the run.

    Release 0.2 wrote a visit for each piece of a page. Neighbours in one turn were one read.
    """
    split = {hit.document_id for search in run.searches for hit in search.openable if hit.part}
    for turn in run.turns:
        reads: list[list[Visit]] = []
        for visit in turn.visits:
            document, _, number = visit.id.rpartition("#")
            if not visit.covers and document in split and number.isdecimal():
                visit = replace(visit, part=Part(document=document))
                if reads and reads[-1][-1].id == f"{document}#{int(number) - 1}":
                    reads[-1].append(visit)
                    continue
            reads.append([visit])
        turn.visits = [_merged(read) for read in reads]
    return run


def _merged(pieces: list[Visit]) -> Visit:
    """Return one visit that covers all the pieces."""
    if len(pieces) == 1:
        return pieces[0]
    return Visit.of(pieces[0], pieces, text="\n\n".join(piece.text for piece in pieces))


def run_file_of(
    run: Run, tokens: int | None, error: str | None, characters: int | None
) -> dict[str, Any]:
    """Return the run as the JSON of a BrowseComp-Plus run file, with the hits' texts cut short.

    Further fields keep what that format has no place for, such as turns. The status is "failed"
    with an `error`, and else "incomplete" without an answer.
    """
    items: list[dict[str, Any]] = []
    for number, turn in enumerate(run.turns):
        if turn.reasoning:
            items.append(_text_item("reasoning", turn.reasoning))
        items += [_search_item(search, number) for search in turn.searches]
        items += [_visit_item(visit, number) for visit in turn.visits]
    if run.answer is not None:
        items.append(_text_item("output_text", run.answer))
    if error:
        status = "failed"
    elif run.answer is None:
        status = "incomplete"
    else:
        status = "completed"
    return {
        "iter_plugins_version": RUN_FILE_VERSION,
        "query_id": run.id,
        "query": run.question,
        "answer": run.gold,
        "status": status,
        "error": error,
        "citations": run.cited(),
        "tool_call_counts": {"search": len(run.searches), "get_document": len(run.visits)},
        "usage": {"total_tokens": tokens, "characters_read": characters},
        "retrieved_docids": sorted({hit.id for search in run.searches for hit in search.hits}),
        "result": items,
    }


def _text_item(kind: str, text: str) -> dict[str, Any]:
    """Return a run file's entry for reasoning or for the answer."""
    return {"type": kind, "tool_name": None, "arguments": None, "output": text}


def _call_item(tool: str, arguments: dict[str, Any], output: object) -> dict[str, Any]:
    """Return a run file's entry for a tool call."""
    return {
        "type": "tool_call",
        "tool_name": tool,
        "arguments": json.dumps(arguments),
        "output": json.dumps(output, ensure_ascii=False),
    }


def _search_item(search: Search, turn_number: int) -> dict[str, Any]:
    """Return a run file's entry for a search."""
    shown = [snippet.text for snippet in search.snippets] or [hit.text for hit in search.hits]
    hits: list[dict[str, Any]] = []
    for hit, text in zip(search.hits, shown, strict=True):
        record = {
            "docid": hit.id,
            "score": hit.score,
            "title": hit.title,
            "snippet": text[:_SNIPPET_CHARS],
        }
        if hit.part:
            record["document"] = hit.part.document
        hits.append(record)
    ours = {name: getattr(search, name) for name in _SEARCH_FIELDS}
    ours["turn"] = turn_number
    ours["listed"] = {hit.id: hit.document_id for hit in [*search.leads, *search.copies]}
    return _call_item("search", {"query": search.query}, hits) | ours


def _visit_item(visit: Visit, turn_number: int) -> dict[str, Any]:
    """Return a run file's entry for a visit."""
    document = {"docid": visit.id, "text": visit.titled_text}
    ours = {key: value for key, value in visit.record().items() if key in _VISIT_FIELDS}
    ours["turn"] = turn_number
    return _call_item("get_document", {"docid": visit.id}, document) | ours


def trajectory_of(run: dict[str, Any], name: str) -> Run:
    """Return the run that a run file's JSON describes. `name` is its id if the file has none."""
    if run.get("iter_plugins_version", 0) > RUN_FILE_VERSION:
        raise StorageError(f"The run {name} was written by a newer release. Upgrade iter-plugins.")
    question = well_formed(_question_of(run))
    trajectory = Run(as_id(run.get("query_id", name)), question, gold=run.get("answer"))
    thoughts: list[str] = []
    turn_number = None
    for item in run["result"]:
        output = item.get("output") or ""
        if item["type"] == "reasoning":
            thoughts.extend(output if isinstance(output, list) else [output])
            continue
        if turn_number is None or item.get("turn") != turn_number:
            turn = Turn(str(len(trajectory.turns) + 1), reasoning=well_formed("\n".join(thoughts)))
            trajectory.turns.append(turn)
        thoughts = []
        turn_number = item.get("turn")
        if item["type"] == "output_text":
            trajectory.answer = output
        elif item["type"] == "tool_call":
            _add_call(turn, item, well_formed(output))
    trajectory.apply(
        {"event": "answer", "text": trajectory.answer, "citations": run.get("citations")}
    )
    return trajectory


def _question_of(run: dict[str, Any]) -> str:
    """Return the question of a run file, or "" if it has none.

    ITER's and LRAT's agents keep it only in their messages, or in their metadata.
    """
    messages = run.get("raw_messages") or ()
    asked = (message.get("content") for message in messages if message.get("role") == "user")
    source = (run.get("metadata") or {}).get("query_source")
    is_a_file = str(source).endswith((".tsv", ".csv", ".json", ".jsonl"))
    places = [
        run.get("query"),
        run.get("question"),
        text_in(next(asked, "")),
        None if is_a_file else source,
    ]
    return str(next(filter(None, places), ""))


def _add_call(turn: Turn, item: dict[str, Any], output: str) -> None:
    """Add a run file's tool call to the turn, if it is a search or a visit that succeeded.

    Of a list of queries or of ids, only the first is taken.
    """
    tool = item["tool_name"] or ""
    arguments = item.get("arguments", "")
    with suppress(ValueError, TypeError):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict) or output.startswith(ERROR_PREFIX):
        return  # the agent's own malformed call is no fault of the file
    if tool in ("visit", "get_document") and "docid" in arguments:
        if output.startswith(("Document ", "[docid: ", "{")):
            docid = arguments["docid"]
            if isinstance(docid, list):
                docid, *_ = docid
            read = {"id": as_id(docid), "title": "", "text": _document_text(output)}
            ours = {name: item[name] for name in _VISIT_FIELDS if name in item}
            turn.visits.append(Visit.from_record(read | ours))
    elif "search" in tool or "retrieval" in tool:
        queries = queries_in(arguments.get("query") or arguments.get("user_query"))
        if queries and isinstance(queries[0], str):  # of a list, only the first was run
            ours = {name: item[name] for name in _SEARCH_FIELDS if name in item}
            ours["leads"] = [
                Hit(id=name, text="", part=Part(document=document))
                for name, document in item.get("listed", {}).items()
            ]
            turn.searches.append(Search(well_formed(queries[0]), _hits(output), **ours))


def _hits(output: str) -> list[Hit]:
    """Parse the hits in a search tool's output, which is JSON or text."""
    if output.startswith("[{"):
        return [
            Hit(
                id=as_id(hit["docid"]),
                title=hit.get("title") or "",
                text=hit.get("snippet", ""),
                part=Part(document=hit["document"]) if "document" in hit else None,
            )
            for hit in json.loads(output)
        ]
    parts = _HIT.split(output)[1:]
    hits = []
    for at in range(0, len(parts), 5):
        their_id, their_title, our_id, our_title, snippet = parts[at : at + 5]
        title = their_title or our_title or ""
        text = snippet.strip().partition("\n\n")[0].removeprefix(f"{title}\n")
        hits.append(Hit(id=their_id or our_id, title=title, text=text))
    return hits


def _document_text(output: str) -> str:
    """Return the text in a visit's output, where it is bare or in the printed form of a dict."""
    body = output if output.startswith("{") else output.partition("\n")[2]
    with suppress(ValueError, SyntaxError, KeyError, TypeError, RecursionError):
        return str(ast.literal_eval(body)["text"]) if body.startswith("{") else body
    return body
