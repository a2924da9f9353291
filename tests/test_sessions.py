"""Sessions, their dumps, required filters, and sources of the user's own."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from conftest import CORPUS, QUESTION, ids

from iter_plugins import Candidate, FilterError, IterError, Passage, Searcher, Source, read_log


class Words(Source):
    def search(self, request):
        words = set(request.query.split())
        ranked = sorted(CORPUS, key=lambda p: -len(words & set(p["text"].split())))
        return [Candidate(Passage(**p)) for p in ranked[: request.limit]]


class SlowWords(Source):
    delay = 0

    async def asearch(self, request):
        await asyncio.sleep(self.delay)
        return Words().search(request)


@pytest.mark.parametrize("source", [Words, SlowWords])
async def test_a_source_of_the_users_own_gets_history(source):
    session = Searcher(source(), 2).session(QUESTION)
    first, second = [await session.asearch("small falcon") for _ in range(2)]
    assert ids(second.already_seen) == ids(first.hits)
    assert len({*ids(first.hits), *ids(second.hits)}) == 4
    assert "falcon" in (await session.avisit("bird")).text


def test_an_async_source_says_so_to_a_sync_caller():
    with pytest.raises(IterError, match="asearch"):
        Searcher(SlowWords()).search("falcon")


async def test_a_search_that_times_out_has_given_nothing():
    source = SlowWords()
    session, source.delay = Searcher(source, 1).session(QUESTION), 60
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(session.asearch("small falcon"), 0.01)
    source.delay = 0
    assert ids((await session.asearch("small falcon")).hits) == ["bird"]


def test_parallel_searches_of_a_session_give_nothing_twice(index):
    session = Searcher(index, 2).session(QUESTION)
    with ThreadPoolExecutor(6) as pool:
        found = [i for result in pool.map(session.search, ["bridge"] * 6) for i in ids(result.hits)]
    assert len(set(found)) == 12


def test_a_dump_goes_on_with_its_history_filter_and_log(index, log):
    queries = ["bridge", "cables", "bridge"]
    straight = Searcher(index, 2).session(QUESTION, filter={"tenant": "a"})
    expected = [straight.search(query) for query in queries]
    state = Searcher(index).with_filter({"tenant": "a"}).session(QUESTION).dump()
    for query, result in zip(queries, expected, strict=True):
        session = Searcher(index, 2, log=log, require_filter="tenant").resume(state)
        found = session.search(query)
        assert {h.id: h.score for h in found.hits} == pytest.approx(
            {h.id: h.score for h in result.hits}, abs=1e-5
        )
        assert ids(found.already_seen) == ids(result.already_seen)
        state = session.dump()
    [run] = read_log(log)
    assert [search.query for search in run.searches] == queries


def test_a_dump_cannot_widen_the_searchers_filter(index):
    state = Searcher(index).session(QUESTION, filter={"tenant": "a"}).dump()
    assert Searcher(index).with_filter({"tenant": "b"}).resume(state).search("bridge").hits == []


def test_a_bad_or_newer_dump_is_refused(index):
    searcher = Searcher(index)
    state = searcher.session(QUESTION).dump()
    with pytest.raises(IterError, match="not the text of a session"):
        searcher.resume(state[:-5])
    with pytest.raises(IterError, match="Upgrade"):
        searcher.resume(json.dumps(json.loads(state) | {"version": 99}))


@pytest.mark.parametrize(
    "rule",
    [
        None,
        {"n": 1},
        {"tenant": {"$ne": "b"}},
        {"$nor": [{"tenant": "b"}]},
        {"$or": [{"tenant": "a"}, {"n": 1}]},
    ],
)
def test_a_condition_that_passes_without_the_field_is_not_enough(index, rule):
    session = Searcher(index, require_filter="tenant").session(QUESTION, filter=rule)
    with pytest.raises(FilterError, match="tenant"):
        session.search("bridge")
    with pytest.raises(FilterError, match="tenant"):
        session.visit("bridge")


def test_a_condition_in_every_branch_is_enough(index):
    rule = {"$or": [{"tenant": "a", "n": 0}, {"tenant": "b", "n": 1}]}
    assert len(Searcher(index, require_filter="tenant").search("x", filter=rule).hits) == 2


@pytest.mark.slow
def test_mypy_knows_every_option(tmp_path):
    pytest.importorskip("mypy")
    calls = [
        "Searcher(index, {})",
        *(
            f"{module}.IterRetriever{make}, {{}})"
            for module in ("langchain", "llama_index")
            for make in ("(index", ".wrap(store", ".from_documents([]")
        ),
    ]
    lines = ["from typing import Any", "from iter_plugins import Searcher, langchain, llama_index"]
    lines += ["index: Any", "store: Any", *(one.format('repeats="hide"') for one in calls)]
    bad = [
        one.format(option) for one in calls for option in ('repeats="hidden"', "contxt_weight=1")
    ]
    bad += ["langchain.IterRetriever(index).get_tools(page_token=1)"]
    (tmp_path / "program.py").write_text("\n".join(lines + bad))
    command = [sys.executable, "-m", "mypy", tmp_path / "program.py"]
    errors = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    flagged = {
        int(error.split(":")[1]) for error in errors if "program.py" in error and "error:" in error
    }
    assert flagged == set(range(len(lines) + 1, len(lines + bad) + 1))


@pytest.mark.parametrize("source", [Words, SlowWords])
async def test_the_filter_is_checked_on_a_source_that_ignores_it(source):
    def with_tenant(candidates):
        tenants = {p["id"]: "ab"[n % 2] for n, p in enumerate(CORPUS)}
        return [
            Candidate(replace(c.passage, metadata={"tenant": tenants[c.passage.id]}))
            for c in candidates
        ]

    class Careless(source):
        async def asearch(self, request):
            return with_tenant(await super().asearch(request))

        def get(self, passage_id):
            return Passage(id=passage_id, text="Secret.", metadata={"tenant": "a"})

    session = Searcher(Careless(), 5).session(QUESTION, filter={"tenant": "b"})
    result = await session.asearch("small falcon")
    assert [hit.metadata["tenant"] for hit in result.hits] == ["b"] * 5
    with pytest.raises(IterError, match="no document"):
        await session.avisit("bird")


def test_a_whole_document_is_given_only_as_far_as_the_filter_allows(empty_index):
    text = "\n\n".join(f"## {p['title']}\n\n{p['text']}" for p in CORPUS[12:])
    empty_index.add([{"id": "all", "text": text}], split=True, section_words=40)
    rule = {"section": {"$ne": CORPUS[14]["title"]}}
    whole = Searcher(empty_index, filter=rule).session(QUESTION).visit("all").text
    assert (CORPUS[13]["text"] in whole, CORPUS[14]["text"] in whole) == (True, False)
