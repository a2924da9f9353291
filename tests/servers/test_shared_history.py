import subprocess
import time

from mcp import Client
from mcp_servers import call, check_parallel_calls, handle_in
from real_servers import PREFIX, running

from iter_plugins import Searcher
from iter_plugins.mcp.server import build_service


def valkey():
    def is_ready(port):
        return not subprocess.run([PREFIX / "bin/valkey-cli", "-p", str(port), "ping"]).returncode

    command = [PREFIX / "bin/valkey-server", "--bind", "127.0.0.1", "--save", "", "--port"]
    return running(lambda _, port: ([*command, str(port)], None), is_ready)


async def test_workers_share_history_in_valkey_and_outlive_it(index):
    with valkey() as port:
        url = f"valkey://127.0.0.1:{port}"
        services = [build_service(Searcher(index, 2), history=url, expiry=s) for s in (60, 60, 1)]
        one, other, brief = (Client(service.server) for service in services)
        async with one, other, brief:
            await check_parallel_calls(one, other)
            _, note = await call(brief, query="falcon", question="Birds?")
            time.sleep(1.1)
            assert "expired" in (await call(brief, query="a", handle=handle_in(note)))[1]
    async with Client(services[0].server) as client:
        text, note = await call(client, query="falcon", question="Birds?")
    assert "falcon" in text
    assert "cannot reach its history" in note
