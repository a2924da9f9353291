"""From the authors' files to the paper's retriever. The strings here are written from the paper."""

import json
import pickle
import shutil

import faiss
import numpy as np
import pytest
from conftest import CORPUS, DEMO, QUESTION, ids
from langchain.agents import create_agent
from loopback import serving
from scripted import Scripted, ask, call, search
from sentence_transformers import SentenceTransformer

from iter_plugins import EmbeddingServer, Index, IterError, Searcher, read_log
from iter_plugins.encoders.base import unit
from iter_plugins.langchain import IterRetriever
from iter_plugins.training.examples import Examples
from iter_plugins.training.groups import read_groups

ITER = "ielabgroup/ITER-Qwen3-Embedding-0.6B"
PREFIX = (
    "Instruct: Given the main question, the agent's reasoning and the current sub-query it led to, "
    "and the sub-queries already tried in previous interactions, retrieve documents relevant to "
    "the current sub-query that provide NEW information not yet found.\nQuery: "
)


def second_query(question):
    return (
        f"Main Question: {question}\nCurrent Reasoning: Now the maker.\nCurrent Subquery: cables\n"
        "Previous Interactions:\nPrevious SubQuery 1: bridge"
    )


def authors_run(number):
    """As the Tongyi agent of ITER and LRAT writes it, with the question in one of three places."""

    def searched(thought, query, passages):
        hits = "\n\n".join(f"DocID:{p['id']}\n[{p['title']}]\n{p['text'][:60]}" for p in passages)
        yield {"type": "reasoning", "output": thought}
        yield {
            "type": "tool_call",
            "tool_name": "search",
            "arguments": json.dumps({"query": [query]}),
            "output": hits,
        }

    opened = CORPUS[number + 4]
    visit = {
        "type": "tool_call",
        "tool_name": "visit",
        "arguments": json.dumps({"docid": opened["id"]}),
    }
    result = [
        *searched("First the bridge.", "bridge", CORPUS[:3]),
        *searched("Now  the\nmaker.", "cables", [opened, *CORPUS[16:]]),
        visit | {"output": f"Document {opened['id']}:\n{opened['text']}"},
        {"type": "output_text", "output": "Done."},
    ]
    question = f"Question {number}?"
    places = [
        {
            "raw_messages": [
                {"role": "system", "content": "Work."},
                {"role": "user", "content": question},
            ]
        },
        {"metadata": {"query_source": question}},
    ]
    return {"query_id": str(number), "result": result} | (places[number % 2] if number < 8 else {})


@pytest.fixture
def runs(tmp_path):
    (tmp_path / "runs").mkdir()
    for number in range(10):
        (tmp_path / "runs" / f"{number}.json").write_text(json.dumps(authors_run(number)))
    return tmp_path / "runs"


@pytest.fixture
def qwen(tiny_qwen, tmp_path):
    return shutil.copytree(tiny_qwen, tmp_path / "Qwen3-Embedding-0.6B")


@pytest.fixture
def encoded(monkeypatch):
    """Every text that sentence-transformers is given."""
    texts = []
    preprocess = SentenceTransformer.preprocess

    def noting(model, inputs, *values, **named):
        texts.extend(inputs)
        return preprocess(model, inputs, *values, **named)

    monkeypatch.setattr(SentenceTransformer, "preprocess", noting)
    return texts


@pytest.mark.slow
def test_from_the_authors_runs_to_an_agents_search(cli, runs, qwen, encoded, tmp_path, log):
    (tmp_path / "questions.tsv").write_text("8\tQuestion 8?\n")
    mining = [
        "mine",
        runs,
        "--corpus",
        DEMO / "corpus.jsonl",
        "--questions",
        tmp_path / "questions.tsv",
    ]
    mined = cli(*mining, "--out", tmp_path / "groups.jsonl", "--json")
    assert mined["problems"] == ["run 9: it has no main question."]

    cli(
        "train",
        tmp_path / "groups.jsonl",
        "--model",
        qwen,
        "--preset",
        "paper",
        "--out",
        tmp_path / "m",
        "--no-bf16",
    )
    passages = {f"{p['title']}\n{p['text']}" for p in CORPUS}
    assert set(encoded) - passages == {PREFIX + second_query(f"Question {n}?") for n in range(9)}

    encoded.clear()
    index = Index.create(None, tmp_path / "m")
    index.add(CORPUS)
    assert passages <= set(encoded)

    steps = [search("bridge"), call("find", pattern="KLM-43"), search("cables", "Now the maker.")]
    tools = IterRetriever(index, 3, log=log).get_tools(find=True)
    create_agent(Scripted(script={QUESTION: steps}), tools).invoke(ask(QUESTION))
    first, _, second = next(read_log(log)).searches
    assert second.encoded_query == PREFIX + second_query(QUESTION)
    assert set(ids(first.hits)).isdisjoint(ids(second.hits))
    assert {name for hit in second.hits for name in hit.signals} == {"blend"}


def test_the_papers_jsonl_trains_in_its_own_format(cli, runs, qwen, encoded, tmp_path):
    lines = tmp_path / "lines.jsonl"
    cli(
        "mine",
        runs,
        "--out",
        lines,
        "--format",
        "flagembedding",
        "--query-format",
        "history+reasoning",
    )
    cli(
        "train",
        lines,
        "--model",
        qwen,
        "--preset",
        "paper",
        "--epochs",
        1,
        "--out",
        tmp_path / "m",
        "--no-bf16",
    )
    assert PREFIX + second_query("Question 0?") in encoded


def test_fine_tuning_iter_keeps_its_format_and_rate(cli, runs, tiny_qwen, tmp_path, monkeypatch):
    drawn = {}
    row = Examples._row

    def noting(examples, place):
        made = row(examples, place)
        drawn[examples._epoch, place] = made["label"]
        assert examples.settings.learning_rate == 1e-6
        return made

    monkeypatch.setattr(Examples, "_row", noting)
    cli("mine", runs, "--out", tmp_path / "groups.jsonl")
    cli(
        "train",
        tmp_path / "groups.jsonl",
        "--model",
        tiny_qwen,
        "--out",
        tmp_path / "m",
        "--no-bf16",
    )
    assert Index.create(None, tmp_path / "m").encoder.profile.query_format == "history+reasoning"
    assert drawn[0, 0][:11] == [1, 1, *[0.3] * 9]
    assert drawn[0, 0] != drawn[1, 0]


def test_a_training_that_changes_nothing_is_an_error(cli, runs, qwen, tmp_path):
    cli("mine", runs, "--out", tmp_path / "groups.jsonl")
    training = [
        "train",
        tmp_path / "groups.jsonl",
        "--model",
        qwen,
        "--out",
        tmp_path / "m",
        "--epochs",
        1,
    ]
    assert "changed no weight" in cli(*training, "--learning-rate", 1e-30, fails=True)


def test_a_section_is_trained_on_as_it_is_encoded(cli, empty_index, tmp_path, log):
    text = "## Birds\n\n### Falcons\n\nThey **hover**.\n\n### Owls\n\nThey hoot."
    empty_index.add([{"id": "a", "title": "Guide", "text": text}], split=True)
    session = Searcher(empty_index, log=log).session("Which bird hoots?")
    session.visit(session.search("owls").hits[0].id)
    cli("mine", log, "--index", empty_index.path, "--out", tmp_path / "groups.jsonl")
    [group] = read_groups(tmp_path / "groups.jsonl")
    assert group.positive.titled_text == "Guide\nBirds > Owls\nThey hoot."


def test_iter_withholds_repeats_and_finds_an_identifier(tiny_qwen):
    index = Index.create(None, tiny_qwen)
    index.add([*CORPUS, *({"id": f"p{n}", "text": f"Part KLM-43{n}"} for n in range(10, 40))])
    session = Searcher(index, 1).session(QUESTION)
    assert ids(session.search("KLM-4327").hits) == ["p27"]
    assert ids(session.search("KLM-4327").hits) != ["p27"]
    assert "not seen" in session.tools()[0].__doc__
    assert "not seen" not in Searcher(index, repeats="show").session("").tools()[0].__doc__


class Runs:
    def __reduce__(self):
        return print, ("It ran",)


def test_the_authors_faiss_index_is_imported_by_its_ids(empty_index, tmp_path, capsys):
    vectors = unit(np.random.default_rng(0).standard_normal((len(CORPUS), 384)))
    theirs = faiss.index_factory(384, "HNSW32", faiss.METRIC_INNER_PRODUCT)
    theirs.add(vectors)
    faiss.write_index(theirs, str(tmp_path / "index.faiss"))
    (tmp_path / "index.lookup.pkl").write_bytes(pickle.dumps([Runs()]))
    with pytest.raises(IterError, match="not just a list of ids"):
        empty_index.add_files(DEMO / "corpus.jsonl", vectors=tmp_path / "index.faiss")
    assert "It ran" not in capsys.readouterr().out

    (tmp_path / "index.lookup.pkl").write_bytes(pickle.dumps([p["id"] for p in reversed(CORPUS)]))
    assert (
        empty_index.add_files(DEMO / "corpus.jsonl", vectors=tmp_path / "index.faiss").encoded == 0
    )
    with empty_index.backend.snapshot() as records:
        assert np.allclose(
            records.vectors(list(records.entries_of([CORPUS[0]["id"]])))[1], vectors[-1]
        )


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_behind_a_server_a_passage_keeps_its_512_tokens(tiny_qwen, has_tokenizer):
    sent = []

    def embed(body, headers):
        sent.extend(body["input"])
        return 200, {
            "data": [{"index": n, "embedding": [1.0, 0.0]} for n in range(len(body["input"]))]
        }

    text = " ".join(p["text"] for p in CORPUS)
    with serving(embed) as url:
        model = str(tiny_qwen) if has_tokenizer else "iter-qwen3-embedding-0.6b"
        Index.create(None, EmbeddingServer(model, url)).add([{"id": "a", "text": text}])
    if has_tokenizer:
        assert 500 <= Index.create(None, tiny_qwen).encoder.tokens.count(sent[-1]) <= 512
    else:
        assert len(sent[-1]) == 4 * 512


def test_a_wrapped_store_of_iters_gets_the_history_query():
    sent = []
    searcher = Searcher.wrap(lambda query: sent.append(query) or ["A page"], query_model=ITER)
    session = searcher.session(QUESTION)
    session.search("bridge")
    session.search("cables", reasoning="Now the maker.")
    assert sent[-1] == PREFIX + second_query(QUESTION)
