"""The contract for research agents: one changed line in every shape, and the job they make."""

import asyncio
import gc
import weakref
from functools import partial

import pytest
from agent_shapes import IN_LANGCHAIN, IN_LLAMA_INDEX, KEY, QUERIES, urls
from agent_shapes import supervisor_with_summarising_researchers as supervisor
from conftest import CORPUS, QUESTION
from drivers import langchain_store, llama_store
from langchain.agents import create_agent
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from scripted import Scripted, ask, call, outputs, search
from web import pages_for, url_of, web_on_loopback
from workflows import Workflow, step
from workflows.events import StartEvent, StopEvent

from iter_plugins import add_verdict, langchain, llama_index, read_log

SHAPES = [(langchain, shape) for shape in IN_LANGCHAIN]
SHAPES += [(llama_index, shape) for shape in IN_LLAMA_INDEX]
every_shape = pytest.mark.parametrize(
    ("adapter", "shape"), SHAPES, ids=[shape.__name__ for _, shape in SHAPES]
)


@pytest.fixture
def web():
    with web_on_loopback() as web:
        yield web


def distinct(found):
    return {url for one_search in found for url in one_search}


@every_shape
async def test_one_line_gives_new_results_and_a_whole_log(web, log, adapter, shape):
    before = await shape(web, lambda function: function, QUESTION)
    paid_before = web.results_paid_for
    after = await shape(web, partial(adapter.remember, log=log), QUESTION)

    assert all(3 <= len(one_search) <= 4 for one_search in after)
    assert len(distinct(before)) <= 6 < 8 <= len(distinct(after))
    assert web.results_paid_for - paid_before <= 2 * paid_before
    runs = list(read_log(log))
    assert sorted(s.query for run in runs for s in run.searches) == sorted(QUERIES)
    assert len({run.job.id for run in runs}) == 1
    for run in (run.for_the_user() for run in runs):
        assert run.question == QUESTION
        assert [cited["holds"] for cited in run.cited()] == [True]
    assert KEY not in log.read_text()


@every_shape
async def test_jobs_at_the_same_time_stay_apart(web, log, adapter, shape):
    questions = [f"Who closed bridge number {number}?" for number in range(4)]
    swap = partial(adapter.remember, log=log)
    results = await asyncio.gather(*(shape(web, swap, question) for question in questions))
    best = pages_for(QUERIES[0], 1)[0]["url"]
    assert all(best in distinct(found) for found in results)
    searches = {}
    for run in read_log(log):
        searches.setdefault((run.job.id, run.job.question), []).extend(run.searches)
    assert sorted(question for _, question in searches) == questions
    assert [len(made) for made in searches.values()] == [3] * 4


async def test_a_job_checks_its_report_and_takes_a_verdict(web, log, cli, tmp_path):
    with langchain.research() as job:
        found = await supervisor(web, partial(langchain.remember, log=log), QUESTION)
    assert {pages_for(query, 1)[0]["url"] for query in QUERIES} <= distinct(found)
    unread = next(url_of(p["id"]) for p in CORPUS if url_of(p["id"]) not in distinct(found))
    report = f"So [1], and so [2].\n\nSources:\n[1] A: {found[0][-1]}\n[2] B: {unread}"
    assert [cited.status for cited in job.citations(report)] == ["given", "not given"]
    assert job.with_footnotes(report).endswith("(not among what was read)")

    add_verdict(log, job.id, True)
    assert [run.verdict for run in read_log(log)] == [True] * 3
    cli("report", log, "--out", tmp_path / "report.html")
    assert QUESTION[:40] in (tmp_path / "report.html").read_text()


async def test_nothing_is_kept_of_a_finished_job(web):
    with langchain.research() as job:
        await supervisor(web, langchain.remember, QUESTION)
    runs = [weakref.ref(run) for run in job.runs.values()]
    del job
    gc.collect()
    assert [run() for run in runs] == [None] * 3


def test_branches_under_other_filters_and_inner_blocks_are_other_jobs(index, log):
    retriever = langchain.IterRetriever(index, 2, log=log)

    def branches(question):
        for tenant in "ab":
            retriever.with_filter({"tenant": tenant}).invoke("bridge")
        with langchain.research("And the tram?"):
            retriever.invoke("tram")

    RunnableLambda(branches).invoke(QUESTION)
    runs = list(read_log(log))
    assert len({run.job.id for run in runs}) == 3
    assert [run.question for run in runs] == [QUESTION, QUESTION, "And the tram?"]


def test_a_wiki_and_the_web_are_one_run_with_two_descriptions(web, index, log):
    def web_search(query, max_results=2):
        """Search the web. It costs money."""
        return web.client().search(query, max_results=max_results)

    wiki_tools = langchain.IterRetriever(index, 2, log=log).get_tools()
    web_tools = langchain.IterRetriever.wrap(web_search, log=log).get_tools(
        search_name="web", document_name="open_page"
    )
    page = pages_for("falcon", 1)[0]
    script = [search("bridge"), call("web", query="falcon"), call("open_page", docid=page["url"])]
    agent = create_agent(Scripted(script={QUESTION: script}), [*wiki_tools, *web_tools])
    assert page["raw_content"] in outputs(agent.invoke(ask(QUESTION)))[2]
    assert web_tools[0].description.startswith("Search the web. Give all")
    [run] = read_log(log)
    assert [one.query for one in run.searches] == ["bridge", "falcon"]


def test_a_thinking_tool_is_reasoning_and_a_clarification_is_no_question(index, log):
    @tool
    def think_tool(reflection: str) -> str:
        """Think."""
        return "Noted."

    script = iter([call("think_tool", reflection="The maker first."), search("cables")])
    tools = [*langchain.IterRetriever(index, log=log).get_tools(), think_tool]
    chat = [("user", QUESTION), ("assistant", "Do you mean in 2031?"), ("user", "Yes, that year")]
    create_agent(Scripted(script=script), tools).invoke({"messages": chat})
    [run] = read_log(log)
    assert run.question == QUESTION
    assert [turn.reasoning for turn in run.turns if turn.searches] == ["The maker first."]


def test_a_search_without_a_run_says_so_once(web):
    search = langchain.remember(web.client().search)
    with pytest.warns(UserWarning, match="research") as warned:
        assert urls(search("bridge")) == urls(search("bridge"))
    assert len(warned) == 1


@pytest.fixture
def spans():
    pytest.importorskip("openinference")
    from openinference.instrumentation.langchain import LangChainInstrumentor
    from openinference.instrumentation.llama_index import LlamaIndexInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrumentors = [LangChainInstrumentor(), LlamaIndexInstrumentor()]
    for instrumentor in instrumentors:
        instrumentor.instrument(tracer_provider=provider)
    yield exporter
    for instrumentor in instrumentors:
        instrumentor.uninstrument()


@pytest.mark.parametrize("adapter", [langchain, llama_index])
async def test_a_tracer_shows_the_history_and_one_trace(spans, adapter):
    if adapter is langchain:
        retriever = adapter.IterRetriever.wrap(langchain_store().as_retriever(), k=2)
    else:
        retriever = adapter.IterRetriever.wrap(llama_store().as_retriever(), k=2)

    class Twice(Workflow):
        @step
        async def search(self, ev: StartEvent) -> StopEvent:
            return StopEvent([retriever.retrieve("bridge") for _ in range(2)])

    spans.clear()
    if adapter is langchain:
        RunnableLambda(lambda _: [retriever.invoke("bridge") for _ in range(2)]).invoke(QUESTION)
    else:
        await Twice().run(question=QUESTION)
    finished = spans.get_finished_spans()
    assert len({span.context.trace_id for span in finished}) == 1
    values = [str(value) for span in finished for value in span.attributes.values()]
    first, second = (value for value in values if "iter_withheld" in value)
    assert ('"iter_withheld": 0' in first, '"iter_withheld": 2' in second) == (True, True)
    for shown in (QUESTION, '"iter_run": "', '"iter_encoded_query": "bridge"'):
        assert shown in second
