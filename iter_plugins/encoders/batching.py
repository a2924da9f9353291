"""Letting searches that arrive together share a forward pass."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from iter_plugins.encoders.base import Vectors
from iter_plugins.history.run import RunCache
from iter_plugins.system.processes import in_forked_child


@dataclass
class Job:
    """One caller's texts, and their vectors once some thread has encoded them."""

    texts: Sequence[str]
    run_cache: RunCache | None
    vectors: Vectors | None = None


class Batcher:
    """Whoever gets the model next encodes for all who are waiting. Nobody waits for company."""

    def __init__(self) -> None:
        self._start()
        in_forked_child(self, Batcher._start)

    def _start(self) -> None:
        """Make new locks and an empty queue, at first and in a forked child."""
        self.model_lock = threading.RLock()
        self._changed = threading.Condition()
        self._waiting: list[Job] = []
        self._busy = False

    def encode(self, job: Job, run: Callable[[Sequence[Job]], Vectors]) -> Vectors:
        """Return the job's vectors, encoded together with those of any other waiting jobs.

        `run` gives the vectors of all texts of the jobs, in order.
        """
        with self._changed:
            self._waiting.append(job)
            self._changed.wait_for(lambda: job.vectors is not None or not self._busy)
            if job.vectors is not None:
                return job.vectors
            # After another's failure a job is no longer listed, and tries again by itself.
            jobs = [job]
            if any(other is job for other in self._waiting):
                jobs = self._waiting
                self._waiting = []
            self._busy = True
        try:
            with self.model_lock:
                try:
                    vectors = run(jobs)
                except Exception:
                    if len(jobs) == 1:
                        raise
                    jobs = [job]  # the fault may be another's
                    vectors = run(jobs)
            start = 0
            for finished in jobs:
                end = start + len(finished.texts)
                finished.vectors = vectors[start:end].copy()
                start = end
        finally:
            with self._changed:
                self._busy = False
                self._changed.notify_all()
        assert job.vectors is not None
        return job.vectors


def texts_of(jobs: Sequence[Job]) -> list[str]:
    return [text for job in jobs for text in job.texts]
