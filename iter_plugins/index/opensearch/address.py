"""An index's address on a cluster, and the settings of a connection to it."""

from __future__ import annotations

import os
import re
import socket
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

from iter_plugins.core.errors import InputError, check_choice

# A command line's path has lost one of the two slashes.
_ADDRESS = re.compile(r"opensearch\+(https?):/+([^/?]+)/([a-z0-9][a-z0-9_-]{0,200})/?(?:\?(.*))?")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_SECONDS_A_REQUEST = 30
"""Less than the client's patience, so that a node that hangs is not the last to be asked."""


@dataclass(frozen=True)
class Address:
    text: str
    hosts: list[str]
    name: str
    origin: str
    """Whose files this writer's are. Two machines may have different files at the same path."""
    shards: int | None
    replicas: int | None

    @classmethod
    def of(cls, text: str) -> Self:
        """Return the parsed address. Raises InputError if it is malformed or holds a password."""
        if "@" in text:  # the message must not repeat it
            raise InputError(
                "An address is shown in messages, so it cannot hold a password. Set "
                "OPENSEARCH_USERNAME and OPENSEARCH_PASSWORD, or pass connection=."
            )
        found = _ADDRESS.fullmatch(text)
        if found is None:
            raise InputError(
                f"{text} is no address. Write opensearch+https://host:9200/name, with a name of "
                "small letters, digits, - and _."
            )
        scheme, hosts, name, query = found.groups()
        options = dict(parse_qsl(query or ""))
        for option, value in options.items():
            check_choice("option of an address", option, ("origin", "shards", "replicas"))
            if not re.fullmatch(r"[\w.-]+" if option == "origin" else r"[0-9]+", value):
                raise InputError(f"{option} takes a plain name or number, not {value!r}.")
        return cls(
            text=f"opensearch+{scheme}://{hosts}/{name}" + (f"?{query}" if query else ""),
            hosts=[f"{scheme}://{host}" for host in hosts.split(",")],
            name=name,
            origin=options.get("origin") or socket.gethostname(),
            shards=int(options["shards"]) if "shards" in options else None,
            replicas=int(options["replicas"]) if "replicas" in options else None,
        )

    def client_options(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return the options for `OpenSearch`: the caller's, the environment's, then defaults.

        The hosts and retries are always ours. Raises InputError if the environment's password would
        leave this machine unencrypted.
        """
        options: dict[str, Any] = {
            "verify_certs": True,
            "ca_certs": os.environ.get("OPENSEARCH_CA_CERTS"),
            "timeout": _SECONDS_A_REQUEST,
            "pool_maxsize": 32,
        }
        if "http_auth" not in given and (user := os.environ.get("OPENSEARCH_USERNAME")):
            self._check_is_private()
            options["http_auth"] = (user, os.environ.get("OPENSEARCH_PASSWORD", ""))
        return options | given | {"hosts": self.hosts, "max_retries": 0}

    def _check_is_private(self) -> None:
        """Raise InputError if a host other than this machine is reached by plain HTTP."""
        for host in map(urlsplit, self.hosts):
            if host.scheme == "http" and host.hostname not in _LOOPBACK:
                raise InputError(
                    f"OPENSEARCH_PASSWORD would go to {host.hostname} unencrypted. Use "
                    "opensearch+https://, or unset OPENSEARCH_USERNAME."
                )

    def stored_origin(self, path: str) -> str:
        """Return a file's path with this machine's name. Another machine's is left as it is."""
        return path if path.startswith("//@") else f"//@{self.origin}/{path}"

    def local_origin(self, stored: str) -> str:
        """Return the plain path of a file of ours. Another machine's keeps its `//@name/`."""
        return stored.removeprefix(self.stored_origin(""))
