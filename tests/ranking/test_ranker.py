"""The ranker's signals, its weights, and learning them from a log."""

import json
import random
import subprocess
import sys

import pytest
from conftest import CORPUS, QUESTION, ids
from drivers import LangChain, LlamaIndex, langchain_store
from loopback import serving
from scripted import call, search

from iter_plugins import Index, IterError, Searcher, read_log
from iter_plugins.langchain import IterRetriever
from iter_plugins.ranking.signals import SIGNALS
from iter_plugins.ranking.weights import shipped

FILM = {"id": "film", "title": "Winter Ferry", "text": "A 1961 film by Ilse Varnhagen.", "t": "a"}
MAKER = {"id": "maker", "title": "Ilse Varnhagen (director)", "text": "Born in Graz.", "t": "b"}
OTHERS = [
    {"id": n, "text": f"Pier {n} has a ferry timetable and a kiosk.", "t": "a"} for n in range(60)
]
OTHERS += [{"id": f"r{n}", "text": f"Recipe {n} needs flour.", "t": "a"} for n in range(200)]


def signals_of(result, passage_id):
    return next(hit.signals for hit in result.hits if hit.id == passage_id)


def test_the_shipped_weights_cover_every_signal():
    assert set(shipped().weights) == {"blend", *SIGNALS}


def test_a_mention_reaches_a_passage_that_no_search_finds_within_the_filter(empty_index):
    empty_index.add([FILM, MAKER, *OTHERS])

    def found(**options):
        return Searcher(empty_index, 5, **options).search("Winter Ferry 1961")

    assert signals_of(found(), "maker")["link_from_best"] > 0
    assert "maker" not in ids(found(ranker="blend").hits)
    assert "maker" not in ids(found(filter={"t": "a"}).hits)
    empty_index.add({**MAKER, "id": f"namesake{n}", "text": f"Line {n}."} for n in range(4))
    assert [hit.id for hit in found().hits if "link_from_best" in hit.signals] == []


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("See [the rules](b.md).", {"id": "b.md"}),
        ("See https://wiki.example/b/.", {"id": "b", "url": "http://wiki.example/b"}),
        ("It was caused by OPS-4312.", {"id": "OPS-4312"}),
    ],
)
def test_hyperlinks_and_identifiers_are_links_from_given_passages(empty_index, text, target):
    start = {"id": "a.md", "text": f"The outage began at noon. {text}"}
    empty_index.add([start, {**target, "text": "Rotate the keys."}, *CORPUS], split=True)
    session = Searcher(empty_index, 1).session("Why?")
    assert ids(session.search("outage").hits) == ["a.md"]
    assert signals_of(session.search("what to do", k=30), target["id"])["link_from_given"] > 0


@pytest.mark.parametrize("driver", [LangChain, LlamaIndex])
async def test_turns_that_bring_no_passage_do_not_age_the_history(empty_index, log, driver):
    outage, ticket = {"text": "The outage was OPS-4312."}, {"id": "OPS-4312", "text": "Bad keys."}
    empty_index.add([outage, ticket, *CORPUS])
    for between in ([], [call("get_document", docid="no such id")] * 7):
        steps = [search("outage"), *between, search("bad keys")]
        await driver(empty_index, k=1, log=log).play("Why?", steps)
    direct, delayed = (signals_of(run.searches[-1], "OPS-4312") for run in read_log(log))
    assert delayed.get("link_from_given") == direct["link_from_given"]


def test_weights_of_zero_turn_off_what_reads_history_or_words(index):
    def used(**options):
        session = Searcher(index, 1, **options).session(QUESTION)
        session.search("Kestrel Bridge")
        hits = session.search("Tessmark Wire", reasoning="Cables.", k=20).hits
        return {name for hit in hits for name in hit.signals}

    assert {"link_back", "phrase"} <= used()
    assert {"link_back", "phrase"} & used(context_weight=0) == {"phrase"}
    assert used(lexical_weight=0) == used(ranker="blend") == {"blend"}


def test_a_resumed_session_ranks_as_if_it_had_never_stopped(index):
    session = Searcher(index, 3).session(QUESTION)
    session.visit(session.search("bridge closure").hits[1].id)
    resumed = Searcher(index, 3).resume(session.dump())
    one, other = (s.search("who owns it").hits for s in (session, resumed))
    assert [(h.id, pytest.approx(h.score)) for h in one] == [(h.id, h.score) for h in other]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "Cannot read"),
        ('{"weights": {}}', "blend"),
        ('{"version": 2, "weights": {}}', "Upgrade"),
    ],
)
def test_a_bad_ranker_file_is_explained(index, tmp_path, text, message):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(IterError, match=message):
        Searcher(index, ranker=tmp_path / "r.json")


QUERY = "cables of the bridge and the tolls that drivers pay for crossing the river by car"


def log_runs(searcher, cites=False):
    """What proves useful is what the question names, which the shipped weights underrate."""
    chance = random.Random(0)
    for number in range(40):
        wanted = chance.choice(CORPUS)
        with searcher.session(f"Question {number}: {wanted['title']}") as session:
            session.search(QUERY)
            session.finish(f"See [{wanted['id']}].") if cites else session.visit(wanted["id"])


def test_learning_the_ranker_adopts_and_rolls_back_without_torch(cli, empty_index, log):
    empty_index.add(CORPUS)
    log_runs(Searcher(empty_index, 3, log=log))
    command = ["learn", log, "--index", empty_index.path, "--ranker", "--json"]
    program = "import atexit, sys; "
    program += "atexit.register(lambda: print('torch' in sys.modules, file=sys.stderr))"
    program += "; from iter_plugins.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", program, *command], capture_output=True, text=True)
    assert (json.loads(done.stdout)["adopted"], done.stderr) == (True, "False\n")
    learnt = Searcher(Index.open(empty_index.path)).pipeline.weights
    assert learnt.relative("named_in_question") > 2 * shipped().relative("named_in_question")
    assert not cli(*command)["adopted"]
    cli("learn", "--index", empty_index.path, "--ranker", "--rollback")
    assert Searcher(empty_index).pipeline.weights == shipped()


def test_a_wrapped_store_learns_from_what_answers_cite(cli, log, tmp_path):
    store, out = langchain_store(), tmp_path / "ranker.json"
    log_runs(IterRetriever.wrap(store, k=24, log=log), cites=True)
    assert cli("learn", log, "--ranker", "--out", out, "--json")["adopted"]
    session = IterRetriever.wrap(store, k=3, ranker=out).session(CORPUS[14]["title"])
    assert "bird" in ids(session.search(QUERY).hits)
    assert any("named_in_question" in hit.signals for hit in next(read_log(log)).searches[0].hits)


def test_a_log_without_candidates_is_played_again_on_the_index(cli, empty_index, log):
    empty_index.add(CORPUS)
    log_runs(Searcher(empty_index, 3, log=log, ranker="blend"))
    assert cli("learn", log, "--index", empty_index.path, "--ranker", "--json")["adopted"]


def test_replay_of_a_log_needs_no_labels(cli, index, log, tmp_path):
    with Searcher(index, 2, log=log).session(QUESTION) as session:
        session.search("tramway")
        session.visit(session.search("small falcon").hits[0].id)
    command = ("replay", log, "--index", index.path, "--no-parts", "-k", 1, "--json")
    report = cli(*command)
    assert report["settings"][0]["earliness"]["value"] == 0.5
    assert "favoured" in report["note"]

    def judge(body, _):
        verdict = "yes" if "four lines" in body["messages"][0]["content"] else "no"
        return 200, {"choices": [{"message": {"content": f"Verdict: {verdict}"}}]}

    with serving(judge) as url:
        judging = ("--judge-model", "m", "--base-url", url, "--judge-cache", tmp_path / "v")
        assert cli(*command, *judging)["settings"][0]["earliness"]["value"] == 1
