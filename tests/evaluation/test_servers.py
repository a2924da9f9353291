"""`evaluate` on a server that wants the Responses API, and on one that cuts a chat silently."""

import json

from conftest import DEMO
from loopback import serving

REFUSAL = (
    "Function tools with reasoning_effort are not supported in /v1/chat/completions. "
    "Use /v1/responses."
)
THOUGHT = {
    "type": "reasoning",
    "id": "rs_1",
    "encrypted_content": "gAAA",
    "summary": [{"type": "summary_text", "text": "The cables."}],
}
CALL = {
    "type": "function_call",
    "call_id": "c1",
    "name": "search",
    "arguments": '{"query": "cables"}',
}


def evaluate(cli, index, url, out, *more, **named):
    questions = ["evaluate", DEMO / "test.jsonl", "--index", index.path, "--limit", 1]
    return cli(
        *questions,
        "--retriever",
        "ours",
        "--model",
        "m",
        "--base-url",
        url,
        "--out",
        out,
        *more,
        **named,
    )


def test_the_responses_api_keeps_the_reasoning_between_turns(cli, index, tmp_path):
    requests = []

    def answer(body, headers):
        if "messages" in body:
            return 400, {"error": {"message": REFUSAL}}
        requests.append(body)
        done = {
            "type": "message",
            "content": [{"type": "output_text", "text": "<answer>Halvard</answer>"}],
        }
        return 200, {"status": "completed", "output": [done] if requests[1:] else [THOUGHT, CALL]}

    with serving(answer) as url:
        evaluate(cli, index, url, tmp_path, "--request", '{"reasoning_effort": "low"}')
    thought, call, output = requests[1]["input"][2:]
    assert (thought, call["call_id"], output["type"]) == (THOUGHT, "c1", "function_call_output")
    assert (requests[1]["reasoning"], requests[1]["tools"][0]["name"]) == (
        {"effort": "low"},
        "search",
    )
    [run] = [json.loads(path.read_text()) for path in (tmp_path / "ours").glob("*.json")]
    assert (run["status"], run["result"][0]["output"]) == ("completed", "The cables.")


def test_a_silently_cut_run_is_not_scored(cli, index, tmp_path):
    def answer(body, headers):
        tokens = min(300 + sum(len(message["content"]) for message in body["messages"]) // 4, 1_024)
        message = {
            "role": "assistant",
            "tool_calls": [{"id": "c1", "type": "function", "function": CALL}],
        }
        return 200, {
            "choices": [{"message": message}],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    with serving(answer) as url:
        assert "OLLAMA_CONTEXT_LENGTH" in evaluate(cli, index, url, tmp_path, fails=True)
    assert not list((tmp_path / "ours").glob("*.json"))
