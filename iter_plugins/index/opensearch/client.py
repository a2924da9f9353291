"""Requests to a cluster. A reply is whole, or else it is asked for again, or an error is raised."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import opensearchpy

from iter_plugins.core.errors import StorageError
from iter_plugins.index.opensearch.address import Address
from iter_plugins.index.writer import batches
from iter_plugins.system.processes import in_forked_child

Json = dict[str, Any]
PAGE = 5_000
"""Hits or buckets in one reply. OpenSearch refuses more than 10,000."""
PATIENCE_SECONDS = 45.0
"""Long enough for a cluster to notice a lost node, and to put replicas in its place."""
_BULK_BYTES = 8_000_000
_Result = TypeVar("_Result")


class RefusedError(StorageError):
    """The cluster has refused a request, and would do so again."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _PassingError(Exception):
    """The same request may succeed later."""


class Client:
    def __init__(self, address: Address, connection: Mapping[str, Any] | None) -> None:
        self.address = address
        self.passages = address.name
        self.state = f"{address.name}.state"
        """The name of the small index beside that of the passages."""
        self._options = address.client_options(dict(connection or {}))
        self._has_connected = False
        self._connect()
        in_forked_child(self, Client._connect)

    def close(self) -> None:
        self._client.close()

    def request(self, method: str, path: str, body: Any = None, **parameters: Any) -> Json:
        """Return the cluster's reply, asking again after passing faults.

        Raises RefusedError for a refusal, and StorageError if no whole reply comes in time.
        """
        return self._patiently(lambda: self._once(method, path, body, parameters))

    def search(self, index: str, body: Json, **parameters: Any) -> Json:
        """Return the whole reply to a search, by default without a total count of hits."""
        parameters["allow_partial_search_results"] = "false"
        body = {"track_total_hits": False} | body
        return self.request("POST", f"/{index}/_search", body, **parameters)

    def counts(self, queries: Iterable[Json]) -> list[int]:
        """Return how many passages each query finds. No state's visibility is added to them."""
        bodies = [{"query": query, "size": 0, "track_total_hits": True} for query in queries]
        lines = "".join(f"{{}}\n{json.dumps(body)}\n" for body in bodies)

        def ask() -> list[int]:
            replies = self._once("POST", f"/{self.passages}/_msearch", lines, {})["responses"]
            for reply in replies:
                if "error" in reply:
                    raise self._failure(reply["status"], reply["error"])
                _check_whole(reply)
            return [reply["hits"]["total"]["value"] for reply in replies]

        return self._patiently(ask) if bodies else []

    def hits(self, index: str, query: Json, fields: Any, order: str = "row") -> Iterator[Json]:
        """Yield every hit, page by page, in the order of a field whose values are unique."""
        body: Json = {"query": query, "_source": fields, "sort": [order], "size": PAGE}
        while True:
            page = self.search(index, body)["hits"]["hits"]
            yield from page
            if len(page) < PAGE:
                return
            body["search_after"] = page[-1]["sort"]

    def buckets(self, query: Json, fields: list[str], prefix: str = "") -> Iterator[Json]:
        """Yield a bucket for each combination of the fields' values in the query's passages.

        The first field's value must start with the prefix, and be longer than it.
        """
        sources = [{field: {"terms": {"field": field}}} for field in fields]
        composite: Json = {"sources": sources, "size": PAGE}
        if prefix:
            composite["after"] = dict.fromkeys(fields, "") | {fields[0]: prefix}
        body = {"query": query, "size": 0, "aggs": {"all": {"composite": composite}}}
        while True:
            page = self.search(self.passages, body)["aggregations"]["all"]
            for bucket in page["buckets"]:
                if not bucket["key"][fields[0]].startswith(prefix):
                    return
                yield bucket
            if len(page["buckets"]) < PAGE:
                return
            composite["after"] = page["after_key"]

    def bulk(
        self, index: str, actions: Iterable[list[Json]], harmless: Container[int] = ()
    ) -> None:
        """Send the actions in batches, so that searches see them all when this returns.

        Each action is a list of its lines, and must do no harm if it is done twice. `harmless` are
        statuses that are no error. After an error, some of the actions may have been done.
        """
        texts = ("".join(f"{json.dumps(line)}\n" for line in action) for action in actions)
        for batch in batches(texts, _BULK_BYTES, weight=len):
            self._send(index, batch, harmless)

    def _send(self, index: str, waiting: list[str], harmless: Container[int]) -> None:
        """Send one batch, and again those actions that failed in passing. Empties `waiting`."""

        def send() -> None:
            reply = self._once("POST", f"/{index}/_bulk", "".join(waiting), {"refresh": "true"})
            outcomes = [outcome for item in reply["items"] for outcome in item.values()]
            failed = [
                (action, self._failure(outcome["status"], outcome["error"]))
                for action, outcome in zip(waiting, outcomes, strict=True)
                if "error" in outcome and outcome["status"] not in harmless
            ]
            waiting[:] = [action for action, _ in failed]
            if failed:
                errors = [error for _, error in failed]
                raise next((e for e in errors if isinstance(e, RefusedError)), errors[0])

        self._patiently(send)

    def _once(self, method: str, path: str, body: Any, parameters: Json) -> Json:
        """Send one request, and return its reply. Raises _PassingError if a retry may help."""
        try:
            reply: Json = self._client.transport.perform_request(method, path, parameters, body)
        except opensearchpy.SSLError as error:
            raise StorageError(
                f"The certificate of {self.address.text} was not accepted: {error.error}. Name its "
                "authority's file in OPENSEARCH_CA_CERTS."
            ) from None
        except opensearchpy.ConnectionError as error:
            raise _PassingError(error.error) from None
        except opensearchpy.TransportError as error:
            self._has_connected = True
            cause = error.info.get("error", error.error) if isinstance(error.info, dict) else ""
            raise self._failure(int(error.status_code), cause) from None
        self._has_connected = True
        _check_whole(reply)
        return reply

    def _failure(self, status: int, cause: object) -> Exception:
        """Return the error for a status: a passing one for 429 and 5xx, else a RefusedError."""
        if status == 429 or status >= 500:
            return _PassingError(f"status {status}, {str(cause)[:500]}")
        remedy = "Check the address, and the cluster's log."
        if status in (401, 403):
            remedy = "Check OPENSEARCH_USERNAME, OPENSEARCH_PASSWORD and that user's rights."
        return RefusedError(
            f"{self.address.text} has refused a request ({status}): {str(cause)[:500]}. {remedy}",
            status,
        )

    def _patiently(self, attempt: Callable[[], _Result]) -> _Result:
        """Return the attempt's result, retrying passing faults, and raise StorageError in the end.

        It tries for `PATIENCE_SECONDS`, or only a few times if the cluster has never answered.
        """
        deadline = time.monotonic() + PATIENCE_SECONDS
        attempts = 0
        while True:
            try:
                return attempt()
            except _PassingError as error:
                attempts += 1
                is_mistyped = not self._has_connected and attempts > 2 * len(self.address.hosts)
                if is_mistyped or time.monotonic() > deadline:
                    raise StorageError(
                        f"{self.address.text} gives no whole answer: {error}. Check the address "
                        "and the cluster's health. Every finished batch is kept."
                    ) from None
                time.sleep(min(0.01 * 2**attempts, 2))

    def _connect(self) -> None:
        """Make a new connection pool, at first and in a forked child. Nothing is sent yet."""
        self._client = opensearchpy.OpenSearch(**self._options)


def _check_whole(reply: Any) -> None:
    """Raise _PassingError if the reply is partial.

    A search that has missed a shard, or run out of time, still has the status 200.
    """
    if not isinstance(reply, dict):
        return
    if reply.get("timed_out") or reply.get("failures"):
        raise _PassingError("it ran out of time, or failed in part")
    shards = reply.get("_shards", {})
    if "hits" in reply and shards["successful"] < shards["total"]:
        raise _PassingError(f"only {shards['successful']} of {shards['total']} shards answered")
