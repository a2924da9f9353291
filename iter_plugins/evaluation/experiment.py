"""Running agents over a question file, one run file at a time, so that a stop loses little."""

from __future__ import annotations

import asyncio
import inspect
import json
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from iter_plugins.core.errors import (
    InputError,
    IterError,
    ModelError,
    StorageError,
    check_count,
    needs_extra,
)
from iter_plugins.evaluation.questions import Question, read_questions
from iter_plugins.evaluation.run_files import run_file_of, trajectory_of
from iter_plugins.evaluation.scores import Ask, RunSummary, Scores, score
from iter_plugins.history.records import Turn
from iter_plugins.history.run import Run, runs_started
from iter_plugins.system.files import replacing

_MOST_FAILURES_IN_A_ROW = 20
"""The evaluation stops when so many runs in a row have failed."""
_Path = str | os.PathLike[str]
_logger = logging.getLogger("iter_plugins")


def evaluate(
    questions: _Path,
    agents: Mapping[str, Any],
    out: _Path,
    *,
    qrels: _Path | None = None,
    limit: int | None = None,
    concurrency: int = 8,
    judge_model: str | None = None,
    judge_url: str | None = None,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> dict[str, Scores]:
    """Put each question to each agent, and score the runs.

    Call it again to go on after a stop: finished runs are kept, and failed ones are tried again.

    Args:
        questions: A TSV file (id, question, optionally answer), or a replay set's runs.
        agents: By name: a LangChain agent, a LlamaIndex agent, or a function from the question
            to the answer. Their searches count where they go through a retriever of ours.
        out: The output folder. It gets a folder of run files for each name, and the judge's cache.
        qrels: A file with the evidence for each question, as TREC qrels.
        limit: Take only the first so many questions. None takes all.
        concurrency: How many runs, or requests to the judge, are in progress at a time.
        judge_model: A chat model that judges the answers which do not contain the right answer.
            Without one, they count as wrong.
        judge_url: The judge's OpenAI-compatible endpoint.
        settings: By name, JSON values to store with each run. Runs stored with others are refused.
        progress: Called after each run with the number of runs done and their total. Runs kept
            from an earlier call are not counted.

    Returns:
        The scores of each agent, by name. The p values compare with the first agent.

    Raises:
        InputError: An argument or a file is invalid, or `out` holds runs of other settings.
        ModelError: Twenty runs in a row have failed, or the judge is not answering.
        StorageError: A run file or the judge's cache is damaged.
    """
    check_count("concurrency", concurrency)
    if limit is not None:
        check_count("limit", limit)
    if not agents:
        raise InputError('There is no agent to evaluate. Give them by name: {"ours": agent}.')
    for name, agent in agents.items():
        check_agent(name, agent)
        if not re.fullmatch(r"\w[\w .+-]*", name):
            raise InputError(f"{name!r} cannot name a folder. Use letters, digits and + - . _")
    asked = read_questions([Path(questions)], Path(qrels) if qrels else None)[:limit]
    if not asked:
        raise InputError(f"{questions} holds no questions. Give it one on each line.")
    if qrels and not any(question.evidence for question in asked):
        raise InputError(f"{qrels} has no evidence for these questions. Check that the ids match.")
    judge = _judge(judge_model, judge_url, Path(out), concurrency) if judge_model else None
    folders = {name: _Runs(Path(out, name), (settings or {}).get(name, {})) for name in agents}
    # Settings take turns, so that a stop or a slow hour of the server meets them all alike.
    waiting = [
        (name, question)
        for question in asked
        for name, runs in folders.items()
        if not runs.has(question)
    ]
    _run_all(waiting, agents, folders, concurrency, progress)
    outcomes = {name: list(map(runs.outcome, asked)) for name, runs in folders.items()}
    return score(asked, outcomes, judge)


class _Runs:
    """One setting's folder of run files."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self._folder = folder
        self._settings = json.loads(json.dumps(settings))  # as a run file would give them back

    def has(self, question: Question) -> bool:
        """Return whether the question has a stored run that did not fail.

        Raise if that run was made with another question or other settings.
        """
        if not self._path(question).exists():
            return False
        run = self._read(question)
        if (run.get("query"), run.get("metadata")) != (question.text, self._settings):
            raise InputError(
                f"{self._path(question)} was made with another question or other settings "
                f"({run.get('metadata')}). Choose another name or another output folder."
            )
        return bool(run["status"] != "failed")

    def save(self, question: Question, run: dict[str, Any]) -> None:
        """Write the question's run file, with the settings, in place of any earlier one."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with replacing(self._path(question)) as unfinished:
            unfinished.write_text(json.dumps({"metadata": self._settings} | run, indent=1))

    def outcome(self, question: Question) -> RunSummary:
        """Return the summary of the question's stored run."""
        run = self._read(question)
        return RunSummary.of(trajectory_of(run, question.id), run["usage"])

    def _read(self, question: Question) -> dict[str, Any]:
        """Return the JSON of the question's run file, or raise `StorageError` if it is damaged."""
        try:
            return dict(json.loads(self._path(question).read_bytes()))
        except (ValueError, TypeError):
            raise StorageError(
                f"{self._path(question)} is damaged. Delete it to redo it."
            ) from None

    def _path(self, question: Question) -> Path:
        return self._folder / f"run_{quote(question.id, safe='')}.json"


def _run_all(
    waiting: Sequence[tuple[str, Question]],
    agents: Mapping[str, Any],
    folders: Mapping[str, _Runs],
    concurrency: int,
    progress: Callable[[int, int], object] | None,
) -> None:
    """Put each waiting question to the agent named with it, in threads, and save the runs.

    Failed runs are saved too. Too many of them in a row stop the rest with a `ModelError`.
    """

    def run_and_save(name: str, question: Question) -> str | None:
        """Run the agent, save its run file, and return its error, or None if it succeeded."""
        result = attempt(agents[name], question.text, loop)
        run = Run(question.id, question.text, result.turns, result.answer)
        run.gold = question.answer or None
        folders[name].save(
            question, run_file_of(run, result.tokens, result.error, result.characters)
        )
        if result.error:
            _logger.warning("Question %r failed with %s: %.300r", question.id, name, result.error)
        return result.error

    failures = 0
    with background_loop() as loop, ThreadPoolExecutor(concurrency) as pool:
        try:
            futures = [pool.submit(run_and_save, *job) for job in waiting]
            for done, future in enumerate(as_completed(futures), 1):
                failures = failures + 1 if future.result() else 0
                if failures >= _MOST_FAILURES_IN_A_ROW and done < len(futures):
                    raise ModelError(
                        f"Stopped after {failures} failed runs in a row. The last: "
                        f"{future.result()} Fix the cause and run again; finished runs are kept."
                    )
                if progress:
                    progress(done, len(futures))
        finally:
            pool.shutdown(cancel_futures=True)


def _judge(model: str, url: str | None, out: Path, concurrency: int) -> Ask:
    """Return a function that asks the model for verdicts, and caches them under `out`."""
    with needs_extra("openai"):
        from iter_plugins.evaluation.verdicts import Verdicts
    return Verdicts(model, out / "verdicts.sqlite", url, concurrency=concurrency).ask


@dataclass
class Attempt:
    """What an agent did with one question. It is filled in while the agent runs."""

    turns: list[Turn] = field(default_factory=list)
    answer: str | None = None
    tokens: int | None = None
    error: str | None = None
    characters: int | None = None
    """The total length of the tools' replies."""

    def count_read(self, output: str) -> None:
        """Add the length of a tool's reply to `characters`."""
        self.characters = (self.characters or 0) + len(output)

    def count_tokens(self, tokens: int | None) -> None:
        """Add to `tokens`, unless the count is None."""
        if tokens is not None:
            self.tokens = (self.tokens or 0) + tokens


def check_agent(name: str, agent: object) -> None:
    """Raise unless the agent is of a kind that `attempt` can run."""
    if not (callable(agent) or any(hasattr(agent, m) for m in ("research", "invoke", "run"))):
        raise InputError(
            f"{name!r} is a {type(agent).__name__}. Give a LangChain agent, a LlamaIndex agent, "
            "or a function from the question to the answer."
        )


def attempt(agent: Any, question: str, loop: asyncio.AbstractEventLoop) -> Attempt:
    """Put the question to the agent, and return its turns with its answer or its error.

    Our own errors, except `InputError`, would meet every question, so they are raised instead.
    """
    result = Attempt()
    with runs_started() as runs:
        try:
            _ask(agent, question, result, loop)
        except IterError as error:
            if not isinstance(error, InputError):
                raise
            result.error = str(error)
        except Exception as error:
            result.error = f"{type(error).__name__}: {error}"
    result.turns = [turn for run in runs for turn in run.turns]
    return result


@contextmanager
def background_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Yield an event loop that runs in a thread of its own.

    All attempts share it, as async clients are bound to the first loop that they run in.
    """
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _ask(agent: Any, question: str, result: Attempt, loop: asyncio.AbstractEventLoop) -> None:
    """Run the agent through its framework's interface, and put its answer and usage in `result`."""
    if hasattr(agent, "research"):
        agent.research(question, result)
    elif hasattr(agent, "invoke"):
        messages = agent.invoke({"messages": [{"role": "user", "content": question}]})["messages"]
        for message in messages:
            usage = getattr(message, "usage_metadata", None) or {}
            result.count_tokens(usage.get("total_tokens"))
            if getattr(message, "type", None) == "tool":
                result.count_read(str(message.text))
        result.answer = str(messages[-1].text)
    elif hasattr(agent, "run"):
        asyncio.run_coroutine_threadsafe(_ask_workflow(agent, question, result), loop).result()
    else:
        answer = agent(question)
        if inspect.iscoroutine(answer):
            answer = asyncio.run_coroutine_threadsafe(answer, loop).result()
        result.answer = None if answer is None else str(answer)


async def _ask_workflow(agent: Any, question: str, result: Attempt) -> None:
    """Run a LlamaIndex agent, and put its answer and usage in `result`."""
    running = agent.run(user_msg=question)
    async for event in running.stream_events():
        raw = getattr(event, "raw", None)
        if type(event).__name__ == "AgentOutput" and isinstance(raw, Mapping):
            result.count_tokens((raw.get("usage") or {}).get("total_tokens"))
        elif type(event).__name__ == "ToolCallResult":
            result.count_read(event.tool_output.content)
    result.answer = str(await running)
