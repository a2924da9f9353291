"""Exact words win, in any script and any spelling."""

import unicodedata
from typing import get_args

import pytest
from conftest import CORPUS, QUESTION, ids
from hypothesis import given, settings
from hypothesis import strategies as st

from iter_plugins import Index, IterError, Searcher
from iter_plugins.index.backend import Query
from iter_plugins.text.words import Language, analyzer_for


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("가람정밀", "가람정밀은 새 공장을 열었다"),
        ("東京大学", "彼は東京大学で学んだ"),
        ("โรงงาน", "บริษัทเปิดโรงงานใหม่"),
        ("مصنع", "افتتحت الشركة المصنع الجديد"),
        ("заводы", "новый завод"),
        ("café", unicodedata.normalize("NFD", "Le Café")),
        ("ABC123", "\uff21\uff22\uff23\uff11\uff12\uff13"),
        ("office", "o\ufb03ce"),
        ("strasse", "Straße"),
        ("mem", "work_mem"),
        ("pg_class", "pg_catalog.pg_class"),
        ("1.2.3", "lib-1.2.3"),
    ],
)
def test_every_term_of_the_query_is_in_the_text(query, text):
    terms = analyzer_for().terms
    assert set(terms(query)) <= set(terms(text))
    assert terms(query)


def test_a_code_beats_its_look_alikes_and_the_main_question(empty_index):
    codes = [f"KLM-{n}" for n in range(4310, 4350)]
    empty_index.add([*CORPUS, *({"id": code, "text": f"Part {code} is sold."} for code in codes)])
    searcher = Searcher(empty_index, 1)
    assert [searcher.session(QUESTION).search(code).hits[0].id for code in codes] == codes


def test_an_index_keeps_its_language(tmp_path, index):
    german = Index.create(tmp_path / "kb", index.model, language="german")
    german.add([{"id": "a", "text": "Die Häuser"}, {"id": "b", "text": "Die Bäume"}])
    reader = Index.open(german.path).backend
    found = reader.search(Query(dict.fromkeys(reader.analyzer.terms("Haus"), 1.0)), 5)
    assert ids(match.passage for match in found) == ["a"]
    with pytest.raises(IterError, match="built for german"):
        Searcher(german, language="french")


@pytest.mark.parametrize("language", get_args(Language))
def test_every_language_reads_every_script(language):
    assert len(analyzer_for(language).terms("zebra завод σπίτι مصنع வீடு")) == 5


WORDS = ["The", "(running),", "und", "HTTPServer", "camelCase", "12345.", "x" * 90]


@settings(derandomize=True, deadline=None, max_examples=500)
@given(
    st.sampled_from(get_args(Language)),
    st.text("aeSIsing019(\"'.,:)", max_size=12) | st.sampled_from(WORDS),
)
def test_the_shortcut_for_usual_words_gives_the_same_terms(language, word):
    analyzer = analyzer_for(language)
    assert analyzer.terms(word) == list(analyzer._terms_of_any(word))
