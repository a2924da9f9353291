import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from mcp import Client
from mcp_servers import call, check_parallel_calls, free_port, handle_in
from real_servers import PREFIX, running

from iter_plugins import Searcher
from iter_plugins.mcp.server import Service


def valkey():
    def is_ready(port):
        return not subprocess.run([PREFIX / "bin/valkey-cli", "-p", str(port), "ping"]).returncode

    command = [PREFIX / "bin/valkey-server", "--bind", "127.0.0.1", "--save", "", "--port"]
    return running(lambda _, port: ([*command, str(port)], None), is_ready)


async def test_workers_share_history_in_valkey_and_outlive_it(index):
    with valkey() as port:
        url = f"valkey://127.0.0.1:{port}"
        services = [Service(Searcher(index, 2), history=url, expiry=s) for s in (60, 60, 1)]
        one, other, brief = (Client(service) for service in services)
        async with one, other, brief:
            await check_parallel_calls(one, other)
            _, note = await call(brief, query="falcon", question="Birds?")
            time.sleep(1.1)
            assert "expired" in (await call(brief, query="a", handle=handle_in(note)))[1]
    async with Client(services[0]) as client:
        text, note = await call(client, query="falcon", question="Birds?")
    assert "falcon" in text
    assert "cannot reach its history" in note


async def test_a_cluster_over_tls(index):
    shared = tempfile.TemporaryDirectory()  # the servers run as another user
    key, certificate = Path(shared.name, "key.pem"), Path(shared.name, "certificate.pem")
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            *subject,
            "-keyout",
            key,
            "-out",
            certificate,
        ],
        check=True,
    )
    key.chmod(0o644), key.parent.chmod(0o755)
    cli = [PREFIX / "bin/valkey-cli", "--tls", "--cacert", certificate]

    def node(folder, port):
        options = {
            "bind": "127.0.0.1", "save": "", "dir": folder, "port": 0, "tls-port": port,
            "tls-cert-file": certificate, "tls-key-file": key, "tls-ca-cert-file": certificate,
            "tls-auth-clients": "no", "tls-cluster": "yes", "cluster-enabled": "yes",
            "cluster-port": free_port(),
        }  # fmt: skip
        return [
            PREFIX / "bin/valkey-server",
            *(one for name, value in options.items() for one in (f"--{name}", str(value))),
        ], None

    def answer(port, *command):
        return subprocess.run(
            [*cli, "-p", str(port), *command], capture_output=True, text=True
        ).stdout

    with ExitStack() as stack:
        ports = [
            stack.enter_context(running(node, lambda port: "PONG" in answer(port, "ping")))
            for _ in range(3)
        ]
        answer(
            ports[0],
            "--cluster",
            "create",
            *(f"127.0.0.1:{port}" for port in ports),
            "--cluster-yes",
        )
        for _ in range(100):
            time.sleep(
                0.1 * any("state:ok" not in answer(port, "cluster", "info") for port in ports)
            )
        url = f"redis://127.0.0.1:{ports[0]}?ssl=true&ssl_ca_certs={certificate}"
        async with (
            Client(Service(Searcher(index, 2), history=url)) as one,
            Client(Service(Searcher(index, 2), history=url)) as other,
        ):
            for _ in range(8):
                await check_parallel_calls(one, other)
        assert sum(int(answer(port, "dbsize")) > 0 for port in ports) > 1
