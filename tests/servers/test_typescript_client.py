"""The official TypeScript client, on which most desktop clients are built. Needs npm."""

import json
import subprocess

from mcp_servers import SERVE, worker

CLIENT = """
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const [url, command, ...args] = process.argv.slice(2);
const stdio = new StdioClientTransport({ command, args, env: process.env });
for (const transport of [stdio, new StreamableHTTPClientTransport(new URL(url))]) {
  const client = new Client({ name: "test", version: "1" });
  await client.connect(transport);
  const search = async (given) =>
    (await client.callTool({ name: "search", arguments: given })).content[0].text;
  const tools = (await client.listTools()).tools.map((tool) => tool.name);
  const first = await search({ query: "falcon", question: "Birds?", where: null, handle: "" });
  const second = await search({ query: "falcon", handle: first.match(/handle: (\\S+)/)[1] });
  console.log(JSON.stringify([tools, ...[first, second].map((t) => t.includes("[docid: bird]"))]));
  await client.close();
}
"""


def test_a_run_over_stdio_and_over_http(index, tmp_path):
    subprocess.run(
        ["npm", "install", "--silent", "--prefix", tmp_path, "@modelcontextprotocol/sdk"],
        check=True,
    )
    (tmp_path / "client.mjs").write_text(CLIENT)
    options = (index.path, "--history", tmp_path / "h")
    with worker(*options) as (_, url):
        output = subprocess.check_output(
            ["node", tmp_path / "client.mjs", f"{url}/", *SERVE, *options]
        )
    assert (
        list(map(json.loads, output.splitlines()))
        == [[["search", "get_document", "find"], True, False]] * 2
    )
