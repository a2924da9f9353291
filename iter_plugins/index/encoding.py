"""Giving stored passages their vectors, in batches that any process can take up."""

from __future__ import annotations

import atexit
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

from iter_plugins.core.passages import Passage
from iter_plugins.encoders.base import Encoder, Vectors
from iter_plugins.index.backend import Backend
from iter_plugins.index.entries import Entry
from iter_plugins.ingest.splitting import Capacity

Progress = Callable[[int, int], object]
"""A callback that gets the number of items done, and their total."""
_SMALLEST_BATCH = 64
"""The size of the first batch, in passages."""
_LARGEST_BATCH = 4_096
"""The size at which batches stop growing, in passages."""
_SECONDS_A_BATCH = 4
"""Batches grow until they take about so long, which is all that an interruption loses."""
_MOST_CHARS_A_TOKEN = 20
"""Characters allowed for each token, so that only the start of a long text is tokenised."""
_logger = logging.getLogger("iter_plugins")


def encode_missing(
    backend: Backend,
    encoder: Callable[[], Encoder],
    progress: Progress | None = None,
    is_stopped: Callable[[], bool] = lambda: False,
) -> int:
    """Give vectors to the passages that lack them, and return how many texts were encoded.

    A text that the index already has vectors for is not encoded again.
    """
    encoded = 0

    def vectors_of(entries: Sequence[Entry]) -> list[Vectors]:
        """Return each entry's stored vectors or else encode it, and count the encoded texts."""
        nonlocal encoded
        with backend.snapshot() as records:
            known = records.vectors_by_digest([entry.digest for entry in entries])
        new = {entry.digest: entry.passage for entry in entries if entry.digest not in known}
        if new:
            has_windows = backend.settings.get("windows", False)
            known |= zip(new, _encoded(list(new.values()), encoder(), has_windows), strict=True)
        encoded += len(new)
        return [known[entry.digest] for entry in entries]

    size = _SMALLEST_BATCH
    done = 0
    while (left := _unencoded_count(backend)) and not is_stopped():
        if progress:
            progress(done, done + left)
        start = time.monotonic()
        done += backend.fill_vectors(size, vectors_of)
        if time.monotonic() - start < _SECONDS_A_BATCH / 2:
            size = min(2 * size, _LARGEST_BATCH)
    if progress and done:
        progress(done, done + left)
    return encoded


def windows_of(passage: Passage, capacity: Capacity) -> Iterator[str]:
    """Yield the texts to encode for a passage, each of which gets a vector.

    The first is the whole text, which the encoder truncates. The others hold what it cuts off, in
    parts that fit, each under the title.
    """
    text = passage.indexed_text
    yield text
    tokens = capacity.tokens
    room = capacity.limit - tokens.count(capacity.prefix)
    at = len(tokens.head(text[: room * _MOST_CHARS_A_TOKEN], room))
    if at == len(text):
        return
    room = capacity.room_beside(passage.title)
    title = f"{tokens.head(passage.title, capacity.limit // 4)}\n" if passage.title else ""
    while (ahead := text[at : at + room * _MOST_CHARS_A_TOKEN]).strip():
        part = tokens.head(ahead, room) or ahead
        yield title + part.strip()
        at += len(part)


def _encoded(passages: Sequence[Passage], encoder: Encoder, has_windows: bool) -> list[Vectors]:
    """Return a matrix for each passage: a vector for each window, or one without `has_windows`."""
    capacity = Capacity.of(encoder)
    if has_windows:
        windows = [list(windows_of(passage, capacity)) for passage in passages]
    else:
        windows = [[passage.indexed_text] for passage in passages]
    vectors = encoder.encode_passages([text for texts in windows for text in texts])
    offsets = accumulate(map(len, windows), initial=0)
    return [vectors[start:end] for start, end in pairwise(offsets)]


def _unencoded_count(backend: Backend) -> int:
    with backend.snapshot() as records:
        return records.unencoded_count()


class BackgroundEncoding:
    """Runs encoding in a thread, which ends when it is done, on `stop`, or with the process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._has_more = False

    def start(self, work: Callable[[Callable[[], bool]], object]) -> None:
        """Run `work` in a new thread. A thread that is already running repeats its own instead.

        `work` gets a function that returns whether it should stop.
        """
        with self._lock:
            self._has_more = True
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, args=[work], daemon=True)
                atexit.register(self.stop)  # a model must not be running while Python shuts down
                self._thread.start()

    def stop(self) -> None:
        """Tell this and all later runs to stop, and wait until the current batch is finished."""
        self._stopping.set()
        if (thread := self._thread) is not None:
            thread.join()

    def _run(self, work: Callable[[Callable[[], bool]], object]) -> None:
        """Run `work` until no more runs are requested. An error ends that, and is only logged."""
        try:
            while self._takes_turn():
                work(self._stopping.is_set)
        except Exception as error:
            if not self._stopping.wait(1):
                _logger.error("Encoding has stopped, and index.encode() resumes it: %s", error)

    def _takes_turn(self) -> bool:
        """Return whether another run was requested, and clear the request. If not, retire."""
        with self._lock:
            has_more = self._has_more
            self._has_more = False
            if not has_more:
                self._thread = None
                atexit.unregister(self.stop)
            return has_more
