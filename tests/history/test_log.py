import json
import subprocess
import sys

import pytest
from conftest import QUESTION, ids

from iter_plugins import IterError, Searcher, read_log


def record_run(index, log):
    with Searcher(index, 2, log=log).session(QUESTION) as session:
        hits = session.search("bridge", reasoning="Start with the bridge.").hits
        session.visit(hits[0].id)
        session.finish("Halvard", reasoning="That settles it.")
    return hits


def test_a_run_reads_back(index, log):
    hits = record_run(index, log)
    [run] = read_log(log)
    assert (run.question, run.answer) == (QUESTION, "Halvard")
    assert [t.reasoning for t in run.turns] == ["Start with the bridge.", "", "That settles it."]
    assert ids(run.searches[0].hits) == ids(hits)
    assert run.visits[0].text == hits[0].text


def test_events_are_written_as_they_happen(index, log):
    with Searcher(index, log=log).session(QUESTION) as session:
        session.search("bridge")
        [run] = read_log(log)
    assert (len(run.searches), run.answer) == (1, None)


def test_a_torn_line_costs_only_itself(index, log):
    record_run(index, log)
    log.write_bytes(log.read_bytes()[:-9])
    record_run(index, log)
    problems = []
    assert [run.answer for run in read_log(log, problems.append)] == [None, "Halvard"]
    assert len(problems) == 1
    assert "line 6" in problems[0]


def test_processes_share_a_log(log):
    program = (
        "import sys; from iter_plugins.history.log import LogWriter; log = LogWriter(sys.argv[1])\n"
        "for n in range(200):\n"
        "  log.write(f'{sys.argv[2]}{n}', dict(event='turn', turn='1', after=None, question='q', "
        "reasoning='r' * 30_000))"
    )
    writers = [subprocess.Popen([sys.executable, "-c", program, log, name]) for name in "abc"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len(list(read_log(log))) == 600


def test_a_newer_log_is_refused(log):
    log.write_text(json.dumps({"version": 99, "run": "a", "event": "turn"}))
    with pytest.raises(IterError, match="Upgrade"):
        list(read_log(log))


def test_a_log_that_fails_does_not_end_the_run(index, log, caplog):
    searcher = Searcher(index, log=log)
    log.unlink()
    log.mkdir()
    with searcher.session(QUESTION) as session:
        assert session.search("bridge").hits
    assert caplog.text.count("missing from the log") == 1


def test_a_log_in_the_home_folder_is_read_by_the_same_name(index, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Searcher(index, log="~/runs.jsonl").session("Why?").search("bridge")
    assert [run.question for run in read_log("~/runs.jsonl")] == ["Why?"]


def test_a_log_is_private_also_if_it_was_not_or_is_rotated(index, log):
    log.touch(0o644)
    session = Searcher(index, log=log).session("Q")
    assert log.stat().st_mode & 0o777 == 0o600
    log.unlink()
    session.search("bridge")
    assert log.stat().st_mode & 0o777 == 0o600
