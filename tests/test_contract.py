"""The same scenarios in plain Python, LangChain and LlamaIndex, over our index and over theirs."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from conftest import CORPUS, QUESTION, ids
from drivers import METADATA, LangChain, LlamaIndex, Plain
from filter_shapes import KEY, SHAPES, A, B, configured, from_config, run_of
from langchain_core.runnables import RunnableLambda
from scripted import call, search

from iter_plugins import FilterError, read_log
from iter_plugins.history.guessing import ids_in

DRIVERS = {
    "plain": Plain,
    "langchain": LangChain,
    "llama_index": LlamaIndex,
    "langchain store": partial(LangChain, wrapped=True),
    "llama_index store": partial(LlamaIndex, wrapped=True),
}


@pytest.fixture(params=DRIVERS)
def driver(request, index):
    return partial(DRIVERS[request.param], index)


async def test_repeats_are_listed_and_replaced(driver):
    first, second = await driver(k=3).play(QUESTION, [search("bridge")] * 2)
    assert len({*ids_in(first), *ids_in(second)}) == 6
    assert f"\nAlready seen: {ids_in(first)[0]} (" in second


async def test_the_tool_says_when_nothing_new_is_left(driver):
    texts = await driver(k=10).play(QUESTION, [search("bridge")] * 4)
    assert [len(ids_in(text)) for text in texts] == [10, 10, 4, 0]
    assert "No new results" in texts[3]
    assert "Kestrel Bridge" in texts[3]


async def test_the_whole_run_is_learnt(driver, log):
    steps = [search("falcon", "Birds."), call("get_document", docid="bird"), search("tram", "Now.")]
    texts = await driver(k=2, log=log, query_format="history+reasoning").play(QUESTION, steps)
    [run] = read_log(log)
    assert CORPUS[14]["text"] in texts[1]
    assert (run.question, run.answer, ids(run.visits)) == (QUESTION, "done", ["bird"])
    assert run.searches[1].encoded_query == (
        f"Main Question: {QUESTION}\nCurrent Reasoning: Now.\nCurrent Subquery: tram\n"
        "Previous Interactions:\nPrevious SubQuery 1: falcon"
    )


async def test_hide_read_withholds_only_what_was_opened(driver):
    steps = [search("falcon"), call("get_document", docid="bird"), search("falcon")]
    first, _, second = await driver(k=3, repeats="hide-read").play("Birds?", steps)
    assert ids_in(first)[0] == "bird"
    assert "bird" not in ids_in(second)
    assert set(ids_in(second)) & set(ids_in(first))


async def test_a_list_of_queries_gives_no_duplicates(driver):
    steps = [search(["bridge", "the bridge", "bridge"])]
    [text] = await driver(k=3, repeats="show").play(QUESTION, steps)
    assert len(ids_in(text)) == len(set(ids_in(text))) == 6


async def test_filters_apply_together_to_search_and_reading(driver):
    steps = [search("Kestrel Bridge closure"), call("get_document", docid="closure")]
    found, read = await driver(k=9, filter={"n": {"$lt": 9}}).play(QUESTION, steps, {"tenant": "a"})
    allowed = [p["id"] for p, m in zip(CORPUS, METADATA, strict=True) if m["n"] in (0, 2, 4, 6, 8)]
    assert sorted(ids_in(found)) == sorted(allowed)
    assert read.startswith("Error: There is no document")


async def test_mistakes_are_answered_in_words(driver):
    steps = [search(" "), call("get_document", docid=7), search("falcon")]
    empty, unknown, fine = await driver(k=1).play("Birds?", steps)
    assert ("empty" in empty, "no document" in unknown, ids_in(fine)) == (True, True, ["bird"])


async def test_concurrent_runs_of_one_question_stay_apart(driver):
    player = driver(k=2)
    alone = await player.play(QUESTION, [search("bridge")] * 3)
    together = [player.play(QUESTION, [search("bridge")] * 3) for _ in range(6)]
    assert await asyncio.gather(*together) == [alone] * 6


async def test_frameworks_return_the_same_text(index):
    steps = [search("bridge"), call("get_document", docid="tolls"), search(["owner", "cables"])]
    texts = [await make(index).play(QUESTION, steps) for make in (Plain, LangChain, LlamaIndex)]
    assert texts[0] == texts[1] == texts[2]


async def tenants_shown(shape, retriever):
    """None if the search was refused. LlamaIndex's agents turn the error into the tool's text."""
    try:
        text = await shape(retriever)
    except FilterError:
        return None
    found = {m["tenant"] for p, m in zip(CORPUS, METADATA, strict=True) if p["text"][:50] in text}
    assert found or "with_filter" in text
    return found or None


IN_A_SESSION = [name for name in SHAPES if "session" in name or "block" in name]
IN_A_CONFIG = [name for name in SHAPES if name not in IN_A_SESSION]


@pytest.mark.parametrize("name", SHAPES)
async def test_a_filter_holds_or_the_search_raises(index, name):
    framework, shape, reaches_us = SHAPES[name]
    options = {"filter": from_config} if name in IN_A_CONFIG else {}
    shown = await tenants_shown(shape, DRIVERS[framework](index, **options).retriever)
    assert shown == {"a"} or (shown is None and not reaches_us)


@pytest.mark.parametrize(
    "name",
    [name for name in IN_A_CONFIG if SHAPES[name][2] or "its_own" in name or "resumed" in name]
    + ["llama_index: inner_tags"],
)
async def test_iter_filter_is_refused_with_the_upgrade(index, name):
    framework, shape, _ = SHAPES[name]
    KEY.set("iter_filter")
    try:
        text = await shape(DRIVERS[framework](index).retriever)
    except FilterError as error:
        text = str(error)
    assert "iter_filter is no longer read" in text


@pytest.mark.parametrize("rule", [None, {}, {"$and": []}, {"tenant": None}, "a"])
def test_a_function_that_gives_no_filter_is_an_error_and_no_reply(index, rule):
    search = LangChain(index, filter=lambda config: rule).retriever.get_tools()[0]
    with pytest.raises(FilterError, match="filter function"):
        search.invoke("bridge")


def test_a_session_takes_the_config_of_the_run_that_it_starts_in(index):
    retriever = LangChain(index, filter=from_config).retriever
    chain = RunnableLambda(lambda query: retriever.session("Q").search(query).hits)
    assert {hit.metadata["tenant"] for hit in chain.invoke("bridge", configured())} == {"a"}
    with retriever.session("Q") as session:
        assert retriever.invoke("bridge", configured())
        with pytest.raises(FilterError, match="config"):
            session.search("bridge")


def test_after_a_filtered_block_a_search_needs_a_session_or_a_filter_on_its_fields(index):
    retriever = LangChain(index).retriever
    with retriever.session("Q", filter=A):
        retriever.invoke("bridge")
    with pytest.raises(FilterError, match="block of its own"):
        retriever.invoke("bridge")
    assert {found.metadata["tenant"] for found in retriever.with_filter(B).invoke("bridge")} == {
        "b"
    }
    with retriever.session("Q"):
        assert {found.metadata["tenant"] for found in retriever.invoke("bridge", k=9)} == {"a", "b"}


def test_the_unfiltered_retriever_is_refused_in_a_thread_of_a_copys_block(index):
    retriever = LangChain(index).retriever
    others = retriever.with_filter({"tenant": {"$in": ["b", "c"]}})
    with retriever.with_filter(A).session("Q"), ThreadPoolExecutor() as pool:
        assert pool.submit(others.invoke, "bridge").result()
        with pytest.raises(FilterError):
            pool.submit(retriever.invoke, "bridge").result()
    assert retriever.invoke("bridge")


def test_a_copys_block_leaves_no_doubt_for_other_copies(index):
    retriever = LangChain(index).retriever
    with retriever.with_filter(A).session("Q"):
        pass
    others = retriever.with_filter({"tenant": {"$in": ["b", "c"]}})
    assert {found.metadata["tenant"] for found in others.invoke("bridge")} == {"b"}


@pytest.mark.parametrize("name", [name for name in SHAPES if "worker" not in name])
async def test_with_filter_holds_in_every_shape(index, name):
    framework, shape, _ = SHAPES[name]
    retriever = DRIVERS[framework](index, require_filter="tenant").retriever
    assert await tenants_shown(shape, retriever.with_filter(A)) == {"a"}


@pytest.mark.parametrize("framework", ["langchain", "llama_index"])
async def test_a_worker_that_calls_our_tool_for_another_running_tenant_is_refused(index, framework):
    retriever = DRIVERS[framework](index, filter=from_config).retriever
    jobs, started, finished = asyncio.Queue(), asyncio.Event(), asyncio.Future()

    async def first(_):
        started.set()
        query = await jobs.get()
        try:
            if framework == "langchain":
                finished.set_result(await retriever.get_tools()[0].ainvoke(query))
            else:
                finished.set_result(await retriever.to_tool_list()[0].acall(query))
        except FilterError:
            finished.set_result("refused")
        return ""

    async def second(query):
        jobs.put_nowait(query)
        return str(await finished)

    run = run_of(retriever)
    host = asyncio.create_task(run(first, {"tenant": "b"}, "Other"))
    await started.wait()
    assert await run(second) == "refused"
    await host


async def test_a_wider_bound_filter_does_not_settle_a_doubtful_one(index):
    retriever = LangChain(index).retriever.with_filter({"tenant": {"$in": ["a", "b"]}})
    _, shape, _ = SHAPES["langchain: task_that_outlives_the_block"]
    assert await tenants_shown(shape, retriever) is None
