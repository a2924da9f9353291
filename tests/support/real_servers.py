"""OpenSearch and PostgreSQL from the conda-forge environment that `make test-servers` makes."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from opensearchpy import OpenSearch, helpers

PREFIX = Path(".servers").resolve()
# Both servers refuse to run as root.
USER = "nobody" if os.geteuid() == 0 else None


@contextmanager
def running(prepare, is_ready, stop=signal.SIGTERM):
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        Path(folder).chmod(0o777)
        command, environment = prepare(Path(folder), port)
        server = subprocess.Popen(
            command, env=environment, user=USER, cwd=folder, stdout=subprocess.DEVNULL
        )
        try:
            deadline = time.monotonic() + 180
            while not is_ready(port):
                assert server.poll() is None, "the server stopped"
                assert time.monotonic() < deadline, "the server did not start"
                time.sleep(0.5)
            yield port
        finally:
            server.send_signal(stop)
            server.wait()


@contextmanager
def postgres():
    def prepare(folder, port):
        data = folder / "data"
        command = [PREFIX / "bin/initdb", "-U", "test", "-A", "trust", "-E", "UTF8", data]
        subprocess.run(command, user=USER, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        options = ["-D", data, "-h", "127.0.0.1", "-p", str(port), "-k", folder]
        return [PREFIX / "bin/postgres", *options], None

    def is_ready(port):
        return not subprocess.call([PREFIX / "bin/pg_isready", "-qh", "127.0.0.1", "-p", str(port)])

    # On SIGTERM it would wait for its clients to leave.
    with running(prepare, is_ready, signal.SIGINT) as port:
        yield f"postgresql+psycopg://test@127.0.0.1:{port}/postgres"


@contextmanager
def opensearch(passages):
    def prepare(folder, port):
        [settings] = PREFIX.glob("**/config/opensearch.yml")
        (settings.parents[1] / "plugins").mkdir(exist_ok=True)  # the package leaves it out
        config = shutil.copytree(settings.parent, folder / "config")
        config.chmod(0o777)
        (config / "jvm.options").write_text("-Xmx1g\n" + _agent_options(settings))
        (config / "opensearch.yml").write_text(
            f"path.data: {folder}/data\npath.logs: {folder}/logs\nnetwork.host: 127.0.0.1\n"
            f"http.port: {port}\ndiscovery.type: single-node\n"
            "cluster.routing.allocation.disk.threshold_enabled: false\n"
        )
        environment = {"OPENSEARCH_PATH_CONF": config, "JAVA_HOME": PREFIX / "lib/jvm"}
        return [settings.parents[1] / "bin/opensearch"], {"PATH": os.defpath} | environment

    def client(port):
        return OpenSearch(f"http://127.0.0.1:{port}")

    with running(prepare, lambda port: client(port).ping()) as port:
        english = {"properties": {"text": {"type": "text", "analyzer": "english"}}}
        client(port).indices.create(index="kb", body={"mappings": english})
        rows = [{"_id": p["id"], "text": f"{p['title']}\n{p['text']}"} for p in passages]
        helpers.bulk(client(port), rows, index="kb", refresh=True)
        yield OpenSearchRetriever(client=client(port))


def _agent_options(settings):
    """The stock options without those that write logs into the installation."""
    lines = settings.with_name("jvm.options").read_text().splitlines()
    return "\n".join(line for line in lines if "javaagent" in line or "add-" in line)


class OpenSearchRetriever(BaseRetriever):
    client: Any
    k: int = 3

    def _get_relevant_documents(self, query, *, run_manager):
        body = {"size": self.k, "query": {"match": {"text": query}}}
        hits = self.client.search(index="kb", body=body)["hits"]["hits"]
        return [Document(hit["_source"]["text"], id=hit["_id"]) for hit in hits]
