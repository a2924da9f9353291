"""Yes-or-no questions to a model on an OpenAI-compatible endpoint, cached on disk."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import openai

from iter_plugins.core.errors import ModelError, StorageError, check_count
from iter_plugins.core.passages import digest
from iter_plugins.encoders.remote import connect
from iter_plugins.history.transcript import split_thinking

_FATAL = (
    openai.APIConnectionError,
    openai.AuthenticationError,
    openai.PermissionDeniedError,
    openai.NotFoundError,
)
"""Errors that stop the judging at once."""
_MOST_FAILURES_IN_A_ROW = 20
"""The judging stops when so many requests in a row have failed."""


def verdict_in(reply: str) -> bool | None:
    """Return the reply's yes or no, ignoring its thinking, or None if it is unclear.

    It must follow "Verdict" or stand alone at the start. Verdicts that disagree are unclear.
    """
    if "<think>" in reply and "</think>" not in reply:
        return None
    text = split_thinking(reply)[1]
    marked = re.findall(r"verdict\W*(yes|no)\b", text, re.IGNORECASE)
    bare = re.findall(r"\A\W*(yes|no)(?:[^\w ]|\Z)", text, re.IGNORECASE)
    said = {word.lower() for word in marked or bare}
    return said.pop() == "yes" if len(said) == 1 else None


@dataclass
class Verdicts:
    """A chat model as a judge, with its verdicts cached in a SQLite file."""

    model: str
    cache: Path
    base_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    concurrency: int = 8
    _failures: int = 0

    def ask(self, prompts: Sequence[str]) -> list[bool | None]:
        """Return the verdict on each prompt, asking the model for those not yet in the cache.

        A failed or unclear verdict is None, and is asked again the next time. An unusable endpoint,
        or twenty failures in a row, raise `ModelError`.
        """
        check_count("concurrency", self.concurrency)
        keys = [digest(self.model, prompt) for prompt in prompts]
        try:
            with closing(sqlite3.connect(self.cache, isolation_level=None)) as cache:
                cache.execute("CREATE TABLE IF NOT EXISTS verdicts (key TEXT PRIMARY KEY, yes)")

                def cached(key: str) -> bool | None:
                    row = cache.execute("SELECT yes FROM verdicts WHERE key = ?", [key]).fetchone()
                    return bool(row[0]) if row else None

                asked = zip(keys, prompts, strict=True)
                self._fill(cache, {key: prompt for key, prompt in asked if cached(key) is None})
                return [cached(key) for key in keys]
        except sqlite3.Error as error:
            raise StorageError(f"Cannot use the judge's cache {self.cache}: {error}.") from None

    def _fill(self, cache: sqlite3.Connection, prompts: dict[str, str]) -> None:
        """Ask the model the prompts, given by cache key, and store each clear verdict.

        Raise `ModelError` after a fatal error or too many failures in a row.
        """
        client = connect(self.base_url, self.api_key, retries=2)
        stopped_by: BaseException | None = None

        def reply_to(prompt: str) -> str:
            reply = client.chat.completions.create(
                model=self.model, messages=[{"role": "user", "content": prompt}]
            )
            return reply.choices[0].message.content or ""

        with ThreadPoolExecutor(self.concurrency) as pool:
            futures = {pool.submit(reply_to, prompt): key for key, prompt in prompts.items()}
            try:
                for future in as_completed(futures):
                    if future.cancelled():
                        continue
                    error = future.exception()
                    self._failures = self._failures + 1 if error else 0
                    if isinstance(error, _FATAL) or self._failures >= _MOST_FAILURES_IN_A_ROW:
                        stopped_by = error
                        for waiting in futures:
                            waiting.cancel()
                    elif not error and (verdict := verdict_in(future.result())) is not None:
                        row = [futures[future], verdict]
                        cache.execute("INSERT OR REPLACE INTO verdicts VALUES (?, ?)", row)
            finally:
                pool.shutdown(cancel_futures=True)
        if stopped_by:
            raise ModelError(
                f"The judge {self.model} at {client.base_url} is not answering: {stopped_by} The "
                f"verdicts so far are in {self.cache}; run again to go on from there."
            )
