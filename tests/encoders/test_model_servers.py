"""What real model servers do that their specification does not say."""

import json
import threading

import pytest
from conftest import DEMO, QUESTION
from loopback import serving

from iter_plugins import EmbeddingServer, IterError, Passage, Searcher, read_log
from iter_plugins.encoders.loading import load_encoder
from iter_plugins.encoders.profiles import built_in_profile
from iter_plugins.evaluation.research_agent import _OVERFLOW
from iter_plugins.evaluation.scores import holds_answer
from iter_plugins.text.tokens import CautiousTokens


@pytest.mark.parametrize(
    "text", ["| 3.14 | 15,926 | -5 |\n" * 400, "東京大学" * 400, "0x3FA9 " * 900]
)
def test_the_estimate_of_tokens_is_on_the_safe_side(encoder, text):
    assert 150 < encoder.tokens.count(CautiousTokens().head(text, 510)) <= 512


def test_an_omitted_index_and_a_server_that_hangs():
    released = threading.Event()

    def answer(body, _):
        if body["input"] == ["hang"]:
            released.wait(60)
        return 200, {"data": [{"embedding": [0, 1], "index": 1}, {"embedding": [1, 0]}]}

    with serving(answer) as url:
        assert load_encoder(EmbeddingServer("m", url)).encode_passages("ab").tolist() == [
            [1, 0],
            [0, 1],
        ]
        with pytest.raises(IterError, match="timed out"):
            load_encoder(EmbeddingServer("m", url, timeout=0.1)).encode_queries(["hang"])
        released.set()


@pytest.mark.parametrize(
    "name",
    [
        "qwen3-embedding:0.6b",
        "qwen3-embedding:latest",
        "Qwen3-Embedding-0.6B-Q8_0.gguf",
        "Qwen/Qwen3-Embedding-0.6B-GGUF:Q4_K_M",
        "hub/models--Qwen--Qwen3-Embedding-0.6B/snapshots/c54f2e6",
    ],
)
def test_a_repackaged_model_keeps_its_profile(name):
    assert built_in_profile(name) == built_in_profile("Qwen/Qwen3-Embedding-0.6B") is not None


@pytest.mark.parametrize(
    ("message", "is_overflow"),
    [
        ("The decoder prompt (length 9) is longer than the maximum model length of 8.", True),
        ("The input token count (9) exceeds the maximum number of tokens allowed (8).", True),
        ("Too many tokens, please wait before trying again.", False),
    ],
)
def test_an_overflow_is_told_from_a_rate_limit(message, is_overflow):
    assert bool(_OVERFLOW.search(message)) == is_overflow


def test_signatures_go_back_and_a_cut_reply_is_no_answer(cli, index, tmp_path):
    function = {"name": "search", "arguments": '{"query": "bridge"}'}
    call = {"id": "1", "type": "function", "function": function, "extra_content": {"google": "sig"}}
    replies = [
        ({"tool_calls": [call], "reasoning_details": [{"data": "kept"}]}, "tool_calls"),
        ({"content": "It is probably"}, "length"),
        ({"content": "<answer>It is the Halvard Group, based in Nyrsund.</answer>"}, "stop"),
    ]
    requests = []

    def answer(body, _):
        requests.append(body)
        message, reason = replies[len(requests) - 1]
        return 200, {"choices": [{"message": message, "finish_reason": reason}]}

    with serving(answer) as url:
        given = ("--index", index.path, "--model", "m", "--base-url", url, "--out", tmp_path / "o")
        options = ("--retriever", "ours", "--limit", 1, "--interface", "paper", "--json")
        report = cli("evaluate", DEMO / "test.jsonl", *given, *options)
    sent, result = requests[1]["messages"][2:]
    assert sent["reasoning_details"] == [{"data": "kept"}]
    assert sent["tool_calls"][0]["extra_content"] == {"google": "sig"}
    assert "Leads" not in result["content"]
    assert report["settings"]["ours"]["success"]["value"] == 1
    assert not holds_answer("Unpleasant", "pleasant")


def test_a_log_with_huge_hits_or_a_null_query_can_be_read(cli, log, tmp_path):
    pages = [Passage(id=str(n), text=f"{n} " + "x" * 2_000_000) for n in range(10)]
    searcher = Searcher.wrap(lambda _: pages, log=log, repeats="show")
    for _ in range(2):
        searcher.session(QUESTION).search("x")
    *lines, last = log.read_text().splitlines()
    log.write_text("\n".join([*lines, json.dumps(json.loads(last) | {"query": None})]))
    assert [len(run.searches[0].hits) for run in read_log(log, lambda _: None)] == [10]
    assert cli("report", log, "--out", tmp_path / "r.html", "--json")["runs"] == 1


def test_a_groups_size_does_not_grow_with_its_run(cli, log, tmp_path):
    searcher = Searcher.wrap(lambda query: [{"id": query, "text": "Text. " * 99}], log=log)
    session = searcher.session(QUESTION)
    for number in range(200):
        session.visit(session.search(f"q{number}").hits[0].id)
    cli("mine", log, "--out", tmp_path / "groups.jsonl")
    sizes = list(map(len, (tmp_path / "groups.jsonl").read_text().splitlines()))
    assert sizes[-1] < 1.1 * sizes[99]
