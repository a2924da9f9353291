"""A program that follows the docs of release 0.1, with the upgrade steps of CHANGELOG.md."""

import gzip
import json
from importlib.metadata import metadata
from itertools import chain

import numpy as np
import pytest
from conftest import CORPUS, DEMO, QUESTION, ids
from drivers import DOCUMENTS, llama_model, llama_outputs
from langchain.agents import create_agent
from langchain_core.vectorstores import InMemoryVectorStore
from llama_index.core import Document, VectorStoreIndex
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.callbacks import CallbackManager
from llama_index.core.schema import TextNode
from llama_index.core.vector_stores import ExactMatchFilter, MetadataFilters
from llama_index_instrumentation.dispatcher import instrument_tags
from loopback import serving
from scripted import Scripted, ask, call, outputs
from typer.main import get_command

from iter_plugins import (
    EmbeddingServer,
    Index,
    IterError,
    Passage,
    Searcher,
    evaluate,
    langchain,
    llama_index,
    read_log,
)
from iter_plugins.cli.main import app

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
OPTIONS = {
    "repeats": "hide",
    "context_weight": 0.3,
    "lexical_weight": 0.5,
    "query_format": "subquery",
    "instruction": "Find it.",
    "use_reasoning": False,
    "reranker": None,
}
TOOLS = {
    "search_name": "find",
    "search_description": "Find.",
    "document_name": "read",
    "document_description": "Read.",
    "snippet_tokens": 8,
    "page_tokens": 100,
}
STEPS = [call("find", query=["falcon"]), call("read", docid="bird", page=1)]
RANKING = "--repeats --context-weight --lexical-weight --query-format --query-model --reranker"
MINING = (
    "--recipe --judge --questions --qrels --only-correct --judge-model --base-url --judge-cache "
    "--concurrency --index --query-format"
)
TRAINING = "--preset --query-format --epochs --learning-rate --batch-size --most-uses"
FLAGS = {
    "demo": "--model",
    "index": "--index --model --base-url --id-field --text-field --title-field --split "
    "--no-split --prune --vectors --structure --device",
    "search": f"--question -k --filter --log --device {RANKING}",
    "replay": f"--split --index --model -k --parts --no-parts --log --device {RANKING}",
    "mine": f"--out --corpus --format {MINING}",
    "train": "--out --index --model --mini-batch-size --bf16 --no-bf16 --save-steps --seed "
    f"--resume {TRAINING}",
    "learn": f"--rollback -k --min-questions {MINING} {TRAINING}",
    "evaluate": "--index --model --out --base-url --retriever --qrels -k --limit --max-turns "
    "--request --concurrency --judge-model --judge-url --device",
    "report": "--out",
}


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    parameters = get_command(app).commands[command].params
    known = set(chain.from_iterable([*p.opts, *p.secondary_opts] for p in parameters))
    assert {"--json", *FLAGS[command].split()} <= known


def test_extras():
    released = {"langchain", "llamaindex", "openai", "train", "files", "report", "all"}
    assert released <= set(metadata("iter-plugins").get_all("Provides-Extra"))


def test_commands(cli, tmp_path, log):
    kb, source = tmp_path / "kb", tmp_path / "a.jsonl.gz"
    rows = [{"key": p["id"], "head": p["title"], "body": p["text"], "n": 1} for p in CORPUS]
    source.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    flags = "--id-field key --text-field body --title-field head --no-split --prune --json"
    made = cli("index", source, "--index", kb, "--model", MODEL, "--device", "cpu", *flags.split())
    counts = {"passages": 24, "added": 24, "replaced": 0, "unchanged": 0, "removed": 0}
    assert made.items() >= {"index": str(kb), "model": MODEL, "encoded": 24, **counts}.items()
    flags = '--question Birds -k 2 --filter {"n":1} --repeats hide --lexical-weight 1 --json'
    [found] = cli("search", kb, "falcon", "--log", log, *flags.split())["searches"]
    assert found.keys() >= {"query", "hits", "already_seen", "encoded_query"}
    assert found["hits"][0].keys() >= {"id", "title", "text", "metadata", "score"}
    [plain, ours] = cli("replay", DEMO, "--index", kb, "--no-parts", "--json")["settings"]
    assert ours["recall"]["value"] >= plain["recall"]["value"] > 0
    assert cli("replay", DEMO, "--index", kb, "--split", "test", "--log", log, "--json")["runs"]
    assert cli("mine", log, "--index", kb, "--out", tmp_path / "g.jsonl", "--json")["positives"]
    assert cli("report", log, "--out", tmp_path / "r.html", "--json")["runs"] == 4


def test_an_index(tmp_path):
    path, done = tmp_path / "kb", []
    made = Index.create(
        path=path, model=MODEL, revision=None, device="cpu", runtime="auto", structure="exact"
    )
    passage = Passage(id="a", title="T", text="Falcons hover.", metadata={"n": 1})
    assert made.add(passages=[passage], split=False, vectors=np.ones((1, 384))).added == 1
    made.close()
    (tmp_path / "a.csv").write_text("key,head,body\nb,U,Trams run.\n")
    with Index.open(path=path, device="cpu", runtime="auto", wait=1, server=None) as index:
        changes = index.add_files(
            tmp_path / "a.csv",
            id_field="key",
            text_field="body",
            title_field="head",
            split=None,
            prune=True,
            vectors=None,
            progress=lambda *counts: done.append(counts),
        )
        assert (changes.added, changes.replaced, changes.unchanged) == (1, 0, 0)
        assert (changes.removed, changes.encoded, done) == (0, 1, [(1, 1)])
        assert (index.path, index.model, len(index.revision)) == (path, MODEL, 40)
        assert index.get("a") == passage
        assert (index.delete(ids=["a"]), len(index)) == (1, 1)
    with pytest.raises(IterError):
        Index.open(tmp_path)


def test_an_embedding_server():
    def answer(body, _):
        data = [{"index": n, "embedding": [1.0, len(t)]} for n, t in enumerate(body["input"])]
        return 200, {"data": data}

    with serving(answer) as url:
        server = EmbeddingServer(
            model="m", base_url=url, api_key="k", batch_size=2, max_tokens=99, tokenizer=None
        )
        index = Index.create(None, server)
        index.add([{"id": "a", "text": "falcon"}])
        assert ids(Searcher(Index.open(index.path, server=server)).search("x").hits) == ["a"]


def test_a_session_its_log_and_an_evaluation(index, log, tmp_path):
    searcher = Searcher(index=index, k=3, query_model=MODEL, filter={}, log=log, **OPTIONS)
    assert searcher.index is index
    assert ids(searcher.search(query="falcon", k=1, filter={"tenant": "a"}).hits) == ["bird"]

    def research(question):
        with searcher.session(question=question, filter={"n": {"$gte": 0}}) as session:
            result = session.search(query="falcon", reasoning="Birds.", k=2, filter=None)
            assert (result.already_seen, result.encoded_query) == ([], "falcon")
            assert result.hits[0].score > result.hits[1].score
            session.narrow(ids=["bird"])
            assert session.visit(id="bird", reasoning="This.").metadata["tenant"] == "a"
            session.finish(answer="A falcon", reasoning="Done.")
        assert ids(session.trajectory.searches[0].hits) == ["bird"]
        return session.trajectory.answer

    (tmp_path / "q.tsv").write_text("1\tWhat is a kestrel?\tfalcon\n")
    (tmp_path / "qrels").write_text("1 Q0 bird 1\n")
    scores = evaluate(
        questions=tmp_path / "q.tsv",
        agents={"ours": research},
        out=tmp_path / "out",
        qrels=tmp_path / "qrels",
        limit=1,
        concurrency=1,
        judge_model=None,
        judge_url=None,
        settings={"ours": {"a": 1}},
        progress=lambda done, total: None,
    )["ours"]
    assert (scores.runs, scores.failed, scores.unjudged, scores.p_value) == (1, 0, 0, None)
    figures = (scores.success, scores.recall_searched, scores.recall_visited, scores.searches)
    assert [figure.value for figure in figures] == [1] * 4
    assert (scores.tokens, scores.repeats.low, f"{scores.success:.1f}") == (None, None, "1.0")
    [run] = read_log(path=log, on_problem=print)
    assert (run.question, run.answer, run.simulated) == ("What is a kestrel?", "A falcon", False)
    assert [turn.reasoning for turn in run.turns] == ["Birds.", "This.", "Done."]
    assert (run.searches[0].query, ids(run.visits), bool(run.id)) == ("falcon", ["bird"], True)


async def test_langchain(index, log, tmp_path):
    make = langchain.IterRetriever
    store = InMemoryVectorStore.from_documents(
        DOCUMENTS, langchain.IterEmbeddings(model=MODEL, revision=None, device="cpu")
    )
    options = OPTIONS | {"k": 2, "log": log, "filter": {"n": {"$gte": 0}}, "auto_attach": False}
    options |= {"question": lambda messages: "Chosen", "visit_tools": {"open": "url"}}
    options |= {"name": "kb", "tags": ["t"], "metadata": {"m": 1}}
    for retriever in (
        make(index=index, query_model=MODEL, **options),
        make.from_documents(DOCUMENTS, path=tmp_path / "kb", model=MODEL, split=False, **options),
        make.wrap(store=store, search_kwargs={}, max_fetch=50, **options),
    ):
        assert (retriever.k, retriever.name, retriever.tags) == (2, "kb", ["t"])
        [found] = await retriever.ainvoke("falcon", k=1, filter={"tenant": "a"})
        assert (found.id, found.metadata["title"]) == ("bird", CORPUS[14]["title"])
        assert ("score" in found.metadata) or retriever.index is None
        copy = retriever.with_filter({"tenant": "a"})
        with copy.session(question=QUESTION):
            assert ids(copy.invoke("bridge")) != ids(copy.invoke("bridge"))
        agent = create_agent(Scripted(script={QUESTION: STEPS}), retriever.get_tools(**TOOLS))
        configurable = {"iter_question": "Birds?"}
        config = {"configurable": configurable, "callbacks": [langchain.IterCallbackHandler()]}
        state = agent.invoke(ask(QUESTION), config)
        assert state["messages"][2].artifact["hits"][0].keys() >= {"id", "title", "score"}
        assert "[docid: bird]" in outputs(state)[0]
        assert CORPUS[14]["text"] in outputs(state)[1]
        assert list(read_log(log))[-1].question == "Birds?"


async def test_llama_index(index, log, tmp_path):
    make = llama_index.IterRetriever
    nodes = [TextNode(id_=d.id, text=d.page_content, metadata=d.metadata) for d in DOCUMENTS]
    documents = [Document(id_=node.id_, text=node.text, metadata=node.metadata) for node in nodes]
    embedding = llama_index.IterEmbedding(MODEL, revision=None, device="cpu", embed_batch_size=8)
    tenant = MetadataFilters(filters=[ExactMatchFilter(key="tenant", value="a")])
    options = OPTIONS | {"k": 2, "log": log, "filter": tenant, "auto_attach": True}
    options |= {"question": lambda messages: "Chosen", "visit_tools": "open"}
    options |= {"callback_manager": CallbackManager()}
    assert llama_index.IterSpanHandler().open_spans == {}
    for retriever in (
        make(index=index, query_model=MODEL, **options),
        make.from_nodes(nodes=nodes, path=tmp_path / "kb", model=MODEL, split=False, **options),
        make.from_documents(documents=documents, model=MODEL, split=True, **options),
        make.wrap(
            store=VectorStoreIndex(nodes, embed_model=embedding),
            search_kwargs={},
            max_fetch=50,
            **options,
        ),
    ):
        found = await retriever.aretrieve("falcon")
        assert (len(found), retriever.k, found[0].node_id) == (2, 2, "bird")
        with retriever.session(question=QUESTION, filter=tenant):
            assert retriever.retrieve("bridge")[0].id_ != retriever.retrieve("bridge")[0].id_
        tools = retriever.to_tool_list(**TOOLS)
        assert "[docid: bird]" in tools[0].call("falcon").raw_output
        agent = FunctionAgent(tools=tools, llm=llama_model({QUESTION: STEPS}))
        with instrument_tags({"iter_question": "Birds?"}):
            assert CORPUS[14]["text"] in (await llama_outputs(agent, QUESTION))[1]
        assert list(read_log(log))[-1].question == "Birds?"
