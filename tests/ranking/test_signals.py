"""For each signal, a case that only it decides. The source's own scores are fixed."""

import pytest
from conftest import ids

from iter_plugins import Candidate, Passage, Searcher, Source
from iter_plugins.ranking.signals import SIGNALS
from iter_plugins.ranking.weights import Weights, shipped

QUERY = "copper wire price"
REPORT, SURVEY = ("Orlan Report", "Sales rose."), ("Vexley Survey", "Sales fell.")
CASES = {
    "coverage": {"wanted": ("", "Price, wire, copper."), "rival": ("", "Rain, wind, snow.")},
    "phrase": {"wanted": ("", "Copper wire price."), "rival": ("", "Price wire copper.")},
    "heading": {"wanted": ("Copper", "Sales rose."), "rival": ("Sales", "Copper rose.")},
    "length": {
        "wanted": ("", "Sales rose across every region last year."),
        "rival": ("", "Sales."),
    },
    "link_from_best": {"best": ("", "See the Orlan Report.")},
    "named_in_question": {"question": "What does the Orlan Report say?"},
    "link_from_given": {"given": [("", "See the Orlan Report.")]},
    "link_back": {
        "given": [REPORT],
        "wanted": ("", "Readers doubt the Orlan Report."),
        "rival": ("", "Readers doubt the Vexley Survey."),
    },
}


class Fixed(Source):
    def search(self, request):
        return [
            Candidate(Passage(id=name, title=title, text=text), {"dense": score})
            for name, (title, text), score in self.results
        ]


def winner(tmp_path, without=None, *, wanted=REPORT, rival=SURVEY, gap=0.02, **run):
    """Of two passages, the rival is a little ahead by the source's score."""
    weights = Weights(weights=shipped().weights | ({without: 0} if without else {}))
    weights.write(tmp_path / "ranker.json")
    options = {"lexical_weight": 0.001, "ranker": tmp_path / "ranker.json"}
    session = Searcher(source := Fixed(), **options).session(run.get("question", "Why?"))
    for number, given in enumerate(run.get("given", ())):
        source.results = [(f"given{number}", given, 0.5)]
        session.search("earlier")
    source.results = [("best", run["best"], 0.9)] if "best" in run else []
    source.results += [("rival", rival, 0.5), ("wanted", wanted, 0.5 - gap)]
    hits = session.search(QUERY).hits
    assert [hit.score for hit in hits] == pytest.approx([sum(h.signals.values()) for h in hits])
    return next(one for one in ids(hits) if one != "best")


@pytest.mark.parametrize("signal", SIGNALS)
def test_the_signal_decides_its_case(tmp_path, signal):
    assert winner(tmp_path, **CASES[signal]) == "wanted"
    assert winner(tmp_path, without=signal, **CASES[signal]) == "rival"


def test_a_link_fades_with_the_turns_since(tmp_path):
    older, newer = ("", "See the Vexley Survey."), ("", "See the Orlan Report.")
    assert winner(tmp_path, given=[older, newer], gap=0.003) == "wanted"
    assert winner(tmp_path, given=[newer, older], gap=0.003) == "rival"
