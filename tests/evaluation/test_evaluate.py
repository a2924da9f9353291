import itertools
import json
import threading

import pytest
from conftest import DEMO
from langchain.agents import create_agent
from llama_index.core.agent.workflow import FunctionAgent
from loopback import serving
from recorded_chat import RecordedChat, completion, tool_call

from iter_plugins import IterError, Searcher, evaluate, langchain, llama_index
from iter_plugins.demo.scripted import ScriptedChatModel
from iter_plugins.demo.scripted_llm import scripted_llm
from iter_plugins.evaluation.metrics import mcnemar
from iter_plugins.evaluation.questions import read_questions, read_runs
from iter_plugins.evaluation.replay import replay
from iter_plugins.evaluation.run_files import read_trajectories
from iter_plugins.evaluation.scores import final_answer

QUESTIONS = DEMO / "test.jsonl"
RUNS = read_runs(QUESTIONS)


@pytest.fixture
def command(cli, index, tmp_path):
    def run(answer, *more, questions=QUESTIONS, **options):
        with serving(answer) as url:
            arguments = ["--index", index.path, "--model", "m", "--base-url", url, "-k", 2]
            out = ["--out", tmp_path / "out"]
            return cli("evaluate", questions, *arguments, *out, *more, **options)

    return run


@pytest.fixture
def replayed(index):
    return {row.setting: row for row in replay(index, RUNS, 2)}


def test_recall_equals_replay_despite_faults(command, replayed):
    chat = RecordedChat(RUNS, faults=0.6)
    names = {"dense": "plain dense", "hybrid": "+ lexical, no history", "ours": "default"}
    chosen = [part for name in names for part in ("--retriever", name)]
    scores = command(chat, *chosen, "--json")["settings"]
    assert set(chat.injected) == set(chat.FAULTS)
    for name, row in names.items():
        assert scores[name]["recall_searched"]["value"] == pytest.approx(replayed[row].recall.value)
        assert scores[name]["repeats"]["value"] == pytest.approx(replayed[row].repeats.value)
        assert (scores[name]["failed"], scores[name]["success"]["value"]) == (0, 1)
    assert scores["ours"]["tokens"]["value"] > 0


def test_failed_runs_count_and_only_they_are_run_again(command):
    chat, asked = RecordedChat(RUNS), set()

    def broken(body, headers):
        is_victim = body["messages"][1]["content"] == RUNS[0].question and len(body["messages"]) > 4
        return (400, {"error": {"message": "no"}}) if is_victim else chat(body, headers)

    def mended(body, headers):
        asked.add(body["messages"][1]["content"])
        return chat(body, headers)

    ours = command(broken, "--json")["settings"]["ours"]
    assert (ours["runs"], ours["failed"]) == (3, 1)
    assert ours["success"]["value"] == pytest.approx(2 / 3)
    assert ours["searches"]["value"] == pytest.approx((2 + 3 + 3) / 3)
    assert command(mended, "--json")["settings"]["ours"]["failed"] == 0
    assert asked == {RUNS[0].question}
    assert "other settings" in command(chat, "--max-turns", 9, fails=True)


def test_runs_keep_reasoning_feed_mine_and_are_scored_from_tsv_and_qrels(command, cli, tmp_path):
    (tmp_path / "q.tsv").write_text("a/1\tWhat bird?\tThe falcon\n")
    (tmp_path / "qrels").write_text("a/1 Q0 bird 1\na/1 Q0 mirn 1\n")
    steps = [
        [tool_call("search", query=["falcon", "bridge"]), tool_call("search", query="tunnel")],
        [tool_call("get_document", docid="bird")],
    ]

    def answer(body, _):
        said = [m for m in body["messages"] if m["role"] == "assistant"]
        assert [m["reasoning_content"] for m in said] == [f"thought {n}" for n in range(len(said))]
        if len(said) == 2:
            return completion("<answer>falcon.</answer>", reasoning_content="A falcon it is.")
        return completion("", tool_calls=steps[len(said)], reasoning_content=f"thought {len(said)}")

    more = ["--qrels", tmp_path / "qrels", "--retriever", "mine:query_format=history", "--json"]
    scores = command(answer, *more, questions=tmp_path / "q.tsv")["settings"]["mine"]
    assert (scores["success"]["value"], scores["recall_visited"]["value"]) == (1, 0.5)
    [path] = (tmp_path / "out" / "mine").iterdir()
    stored = json.loads(path.read_text())
    assert (stored["query_id"], stored["status"]) == ("a/1", "completed")
    assert stored["tool_call_counts"] == {"search": 3, "get_document": 1}
    assert "bird" in stored["retrieved_docids"]
    assert stored["result"][-1]["type"] == "output_text"
    [run] = read_trajectories([path])
    assert [len(turn.searches) for turn in run.turns] == [3, 0, 0]
    assert run.searches[1].encoded_query.endswith("Previous SubQuery 1: falcon")
    mined = cli("mine", path.parent, "--only-correct", "--out", tmp_path / "g.jsonl", "--json")
    assert mined["positives"] == 1


def test_bm25_alone_returns_only_matching_words(command, tmp_path):
    def answer(body, _):
        calls = [tool_call("search", query=["Luftwerk", "raptor"])]
        return completion("", tool_calls=calls) if "tools" in body else completion("Unknown")

    assert "bm25" in command(answer, "--retriever", "bm25", "--limit", 1, "--max-turns", 2)
    [run] = read_trajectories([tmp_path / "out"])
    assert [{hit.id for hit in s.hits} for s in run.searches] == [{"fans", "luftwerk"}, set()]
    assert run.answer == "Unknown"


def test_a_window_too_small_for_any_search_still_gets_an_answer(command):
    def answer(body, _):
        if len(body["messages"]) > 5:
            return 400, {"error": {"message": "This model's maximum context length is 9 tokens"}}
        calls = [tool_call("search", query="falcon")]
        return completion("", tool_calls=calls) if "tools" in body else completion("Unknown")

    assert command(answer, "--limit", 1, "--json")["settings"]["ours"]["failed"] == 0


def test_a_judge_decides_what_is_no_exact_match(command):
    verdicts, lock = iter(["Verdict: yes", "Verdict: no", "Hmm"]), threading.Lock()

    def answer(body, _):
        with lock:
            return completion(next(verdicts) if body["model"] == "judge" else "Something else")

    more = ["--retriever", "ours", "--judge-model", "judge", "--json"]
    scores = command(answer, *more)["settings"]["ours"]
    assert (scores["success"]["value"], scores["unjudged"]) == (pytest.approx(1 / 3), 1)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([], "OPENAI_API_KEY"),
        (["--retriever", "best"], "bm25, dense"),
        (["--retriever", "x:size=3"], "lexical_weight"),
        (["--retriever", "x:repeats=no"], "hide-read"),
        (["--request", "[1]"], "not JSON"),
    ],
)
def test_mistakes_stop_the_command_at_once(command, tmp_path, more, message):
    assert message in command(lambda *_: (401, {"error": "who?"}), *more, fails=True)
    assert not (tmp_path / "out").exists()


async def test_the_users_own_agents_take_its_place(index, replayed, tmp_path):
    script = {run.question: run for run in RUNS}
    searcher = Searcher(index, 2)

    async def by_hand(question):
        with searcher.session(question) as session:
            for step in script[question].searches:
                session.search(step.query, reasoning=step.reasoning)
        return "No idea"

    tools = llama_index.IterRetriever(index, 2).to_tool_list()
    agents = {
        "langchain": create_agent(
            ScriptedChatModel(runs=script), langchain.IterRetriever(index, 2).get_tools()
        ),
        "llamaindex": FunctionAgent(tools=tools, llm=scripted_llm(script)),
        "by hand": by_hand,
        "no retriever of ours": lambda question: 1 / 0,
    }
    *searching, other = evaluate(QUESTIONS, agents, tmp_path).values()
    assert [s.recall_searched for s in searching] == [replayed["default"].recall] * 3
    assert [(s.success.value, s.p_value) for s in searching] == [(1, None), (1, 1), (0, 0.25)]
    assert (other.failed, other.recall_searched) == (3, None)


def test_the_share_of_citations_that_hold(index, tmp_path):
    def agent(question):
        [hit] = Searcher(index, 1).session(question).search(question).hits
        return f"So it is [docid: {hit.id}], and [docid: made-up]."

    assert evaluate(QUESTIONS, {"citing": agent}, tmp_path)["citing"].citations_hold.value == 0.5


def test_an_agent_that_always_fails_is_stopped(tmp_path):
    (tmp_path / "q.tsv").write_text("".join(f"{n}\tquestion {n}?\n" for n in range(500)))
    with pytest.raises(IterError, match=r"failed runs in a row.*ZeroDivisionError"):
        evaluate(tmp_path / "q.tsv", {"a": lambda _: 1 / 0}, tmp_path / "out")


def test_mcnemar_by_hand():
    pairs = [(False, True)] * 8 + [(True, False)] * 2 + list(itertools.repeat((True, True), 30))
    assert mcnemar(*zip(*pairs, strict=True)) == pytest.approx(2 * (1 + 10 + 45) / 2**10)


@pytest.mark.parametrize(
    "response",
    ["Oslo", "<think>Rome?</think> Oslo", "So: <answer> Oslo", "**Exact Answer:** Oslo\nSure: 90%"],
)
def test_the_final_answer_is_found(response):
    assert final_answer(response) == "Oslo"


def test_a_question_file_may_have_a_title_and_a_header(tmp_path):
    path = tmp_path / "q.tsv"
    path.write_bytes('\ufeffMy set\t\r\n\r\nID\tQuestion\r\n7\t"Who is ""X""?"\r\n'.encode())
    assert [(q.id, q.text) for q in read_questions([path])] == [("7", 'Who is "X"?')]


@pytest.mark.parametrize("kind", ["searcher", "langchain", "function", "function in a session"])
def test_searches_outside_any_agent_are_counted(index, tmp_path, kind):
    def web(query, k=2):
        return [{"id": h.id, "text": h.text} for h in index_hits[query]]

    script = {run.question: [step.query for step in run.searches] for run in RUNS}
    index_hits = {q: Searcher(index, 2).search(q).hits for found in script.values() for q in found}
    plain = {
        "searcher": Searcher(index, 2).search,
        "langchain": langchain.IterRetriever(index, 2).invoke,
        "function": Searcher.wrap(web).search,
    }

    def agent(question):
        search = plain.get(kind) or Searcher.wrap(web).session(question).search
        return len([search(query) for query in script[question]])

    scores = evaluate(QUESTIONS, {"plain": agent}, tmp_path)["plain"]
    assert scores.searches.value == sum(map(len, script.values())) / len(script)
    assert scores.recall_searched.value > 0.5


def test_grep_is_a_baseline_and_the_characters_read_are_counted(command, tmp_path):
    read = {}

    def model(body, _):
        names = tuple(tool["function"]["name"] for tool in body["tools"])
        if body["messages"][-1]["role"] != "tool":
            name = "grep" if "grep" in names else "find"
            return completion(None, tool_calls=[tool_call(name, pattern="tessmark|halvard")])
        read[names] = body["messages"][-1]["content"]
        return completion("<answer>Nyrsund</answer>")

    chosen = ("--retriever", "grep", "--retriever", "ours", "--find", "--limit", 1, "--json")
    scores = command(model, *chosen)["settings"]
    texts = {"grep": read["grep", "get_document"], "ours": read["search", "get_document", "find"]}
    assert texts["grep"].startswith("Orlan crossing inquiry\ninquiry: The inquiry traced")
    for name, text in texts.items():
        assert scores[name]["characters"]["value"] == len(text)
        assert scores[name]["recall_searched"]["value"] == 0.75
