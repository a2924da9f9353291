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

import yaml
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from opensearchpy import OpenSearch, helpers

PREFIX = Path(__file__).resolve().parents[2] / ".servers"
# Both servers refuse to run as root.
USER = "nobody" if os.geteuid() == 0 else None


@contextmanager
def running(prepare, is_ready, stop=signal.SIGTERM):
    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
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


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Node:
    """One OpenSearch process on loopback. It keeps its data when it is killed."""

    def __init__(self, folder, number, transport_ports, memory):
        [stock] = PREFIX.glob("**/config/opensearch.yml")
        self.home = stock.parents[1]
        (self.home / "plugins").mkdir(exist_ok=True)  # the package leaves it out
        self.folder = folder / str(number)
        self.config = shutil.copytree(stock.parent, self.folder / "config")
        self.port = free_port()
        for own in (self.folder, self.config):
            own.chmod(0o777)
        settings = {
            "node.name": f"node{number}",
            "path.data": f"{self.folder}/data",
            "path.logs": f"{self.folder}/logs",
            "network.host": "127.0.0.1",
            "http.port": self.port,
            "transport.port": transport_ports[number],
            "discovery.seed_hosts": [f"127.0.0.1:{port}" for port in transport_ports],
            "cluster.initial_cluster_manager_nodes": [
                f"node{n}" for n in range(len(transport_ports))
            ],
            "cluster.routing.allocation.disk.threshold_enabled": False,
        }
        (self.config / "opensearch.yml").write_text(yaml.safe_dump(settings))
        (self.config / "jvm.options").write_text(f"-Xmx{memory}\n{_agent_options(stock)}")
        self.client = OpenSearch(f"http://127.0.0.1:{self.port}", timeout=200)

    def start(self):
        environment = {
            "PATH": os.defpath,
            "OPENSEARCH_PATH_CONF": self.config,
            "JAVA_HOME": PREFIX / "lib/jvm",
        }
        self.process = subprocess.Popen(
            [self.home / "bin/opensearch"],
            env=environment,
            user=USER,
            cwd=self.folder,
            stdout=subprocess.DEVNULL,
        )

    def wait_for(self, nodes):
        deadline = time.monotonic() + 300
        while not self.client.ping():
            assert self.process.poll() is None, "the node stopped"
            assert time.monotonic() < deadline, "the node did not start"
            time.sleep(0.5)
        wanted = f"wait_for_nodes={nodes}&wait_for_status=green"
        waits = "timeout=180s&cluster_manager_timeout=180s"
        self.client.transport.perform_request("GET", f"/_cluster/health?{wanted}&{waits}")

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def cluster(size=1, memory="1g"):
    """Yields the nodes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        ports = [free_port() for _ in range(size)]
        nodes = [Node(Path(folder), number, ports, memory) for number in range(size)]
        for node in nodes:
            node.start()
        try:
            for node in nodes:
                node.wait_for(size)
            yield nodes
        finally:
            for node in nodes:
                node.kill()


def address_on(nodes, name):
    return f"opensearch+http://{','.join(f'127.0.0.1:{node.port}' for node in nodes)}/{name}"


@contextmanager
def opensearch(passages):
    with cluster() as [node]:
        english = {"properties": {"text": {"type": "text", "analyzer": "english"}}}
        node.client.indices.create(index="kb", body={"mappings": english})
        rows = [{"_id": p["id"], "text": f"{p['title']}\n{p['text']}"} for p in passages]
        helpers.bulk(node.client, rows, index="kb", refresh=True)
        yield OpenSearchRetriever(client=node.client)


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
