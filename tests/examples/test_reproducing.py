"""The commands of docs/reproducing.md, on a tiny random model and a scripted agent."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from conftest import CORPUS, QUESTION
from loopback import serving
from random_qwen import save_random_qwen

from iter_plugins.training.groups import write_lines

PAGE = Path(__file__).parents[2] / "docs" / "reproducing.md"


def agent_and_judge(body, headers):
    message = {"role": "assistant", "content": "<answer>Halvard</answer>"}
    if body["messages"][-1]["role"] == "user" and body.get("tools"):
        search = {"name": "search", "arguments": '{"query": "cables"}'}
        call = {"id": "c1", "type": "function", "function": search}
        message = {"role": "assistant", "tool_calls": [call]}
    return 200, {"choices": [{"message": message}]}


def test_the_commands_give_the_table(tmp_path):
    model = save_random_qwen(tmp_path / "ielabgroup")
    shutil.copytree(model, tmp_path / "Yuqi-Zhou" / "LRAT-Qwen3-Embedding-0.6B")
    write_lines(tmp_path / "corpus.jsonl", ({"docid": p["id"], "text": p["text"]} for p in CORPUS))
    question = {"query_id": "7", "query": f"{QUESTION}\nName it.", "answer": "Halvard"}
    write_lines(tmp_path / "decrypted.jsonl", [question])
    qrels = tmp_path / "BrowseComp-Plus" / "topics-qrels" / "qrel_evidence.txt"
    qrels.parent.mkdir(parents=True)
    qrels.write_text(f"7 Q0 {CORPUS[0]['id']} 1\n")

    blocks = re.findall(r"```sh\n(.*?)```", PAGE.read_text().partition("**3.")[2], re.DOTALL)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with serving(agent_and_judge) as url:
        script = re.sub(r"http://localhost:\d+/v1", url, "".join(blocks))
        output = subprocess.check_output(
            ["bash", "-ec", script], cwd=tmp_path, env=environment, text=True
        )
    assert re.search(r"bm25\s+dense\s+ours", output)
    assert re.search(r"success\D+1\.000", output)
    assert (tmp_path / "table.html").exists()
