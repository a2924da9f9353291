"""Filters on wrapped sources: inside the store's query, or else with a word on what was missed."""

import pytest
from conftest import CORPUS, QUESTION, SMALL_MODEL
from drivers import DOCUMENTS, langchain_store, llama_store
from langchain_classic.retrievers import EnsembleRetriever
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import InMemoryVectorStore

from iter_plugins import (
    Candidate,
    FilterError,
    IterError,
    Passage,
    Searcher,
    Source,
    langchain,
    llama_index,
    read_log,
)
from iter_plugins.core.filters import all_of, spec_of
from iter_plugins.sources.identity import Found
from iter_plugins.sources.narrowing import portable
from iter_plugins.sources.wrapped import Store, StoreSource, Traits

LAST_THREE = {"n": {"$in": ["21", 22, 23]}}


def endless(sizes):
    def search(query, max_results=5):
        sizes.append(max_results)
        return [{"id": f"p{n}", "text": f"Page {n}", "n": n} for n in range(max_results)]

    return search


@pytest.mark.parametrize("framework", [langchain, llama_index])
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_narrow_filter_fills_k_beyond_max_fetch(framework):
    store = langchain_store() if framework is langchain else llama_store()
    retriever = framework.IterRetriever.wrap(store, k=3, max_fetch=4).with_filter(LAST_THREE)
    hits = retriever.session(QUESTION).search("Kestrel Bridge").hits
    assert {hit.id for hit in hits} == {p["id"] for p in CORPUS[21:]}


def test_the_users_own_filter_still_holds():
    theirs = langchain_store().as_retriever(
        search_kwargs={"filter": lambda d: d.metadata["n"] < 23}
    )
    found = langchain.IterRetriever.wrap(theirs, filter=LAST_THREE).invoke("bridge")
    assert {document.metadata["n"] for document in found} == {21, 22}


@pytest.mark.parametrize(
    ("rule", "sure"),
    [
        ({"a": 7, "b": {"$ne": 1}, "c": {"$gt": 1}}, {"a": {"$in": [7, "7"]}}),
        ({"$or": [{"a": "x"}, {"b": {"$ne": 1}}]}, {}),
        ({"a') or ('1": "x"}, {}),
        ({"a": {"$in": []}}, {}),
    ],
)
def test_only_what_loses_nothing_is_sure(rule, sure):
    assert spec_of(portable(all_of(rule), guesses=False)) == sure


@pytest.mark.parametrize("metered", [True, False])
def test_a_fetch_that_runs_out_says_so(metered):
    searcher = Searcher.wrap(endless([]), metered=metered, max_fetch=100)
    with pytest.raises(FilterError, match="Set the filter on the store"):
        searcher.search("page", filter={"n": -1})
    search = searcher.session("", filter={"n": {"$lt": 2}}).tools()[0]
    assert f"Only the best {10 if metered else 100} results could be checked" in search("page")
    with pytest.warns(UserWarning, match="fewer than k"):
        assert len(searcher.search("page", filter={"n": 1}).hits) == 1


def test_a_source_that_is_spent_has_simply_no_results():
    searcher = Searcher.wrap(lambda query, k=5: endless([])(query, 3))
    assert searcher.search("page", filter={"n": -1}).hits == []


def test_a_metered_source_keeps_to_its_budget_when_where_matches_nothing():
    class Paid(Source):
        is_metered = True

        def search(self, request):
            results = endless(sizes)(request.query, request.limit)
            return [Candidate(Passage(id=r["id"], text=r["text"], metadata=r)) for r in results]

    for searcher in (Searcher.wrap(endless(sizes := [])), Searcher(Paid(), 5)):
        sizes.clear()
        text = searcher.session("Q").tools(metadata=["n"], leads=0)[0]("page", ["n=-1"])
        assert "None of the best" in text
        assert sum(sizes) <= 10


def test_a_widened_ensemble_keeps_its_own_first_result():
    faq = Document("The toll is two crowns.", metadata={"source": "faq"})
    manual = [Document(d.page_content, metadata={"source": "manual"}) for d in DOCUMENTS[:8]]
    store = InMemoryVectorStore.from_documents(
        [faq, *manual], langchain.IterEmbeddings(SMALL_MODEL)
    )
    members = [store.as_retriever(search_kwargs={"k": 1})] * 2
    theirs = EnsembleRetriever(retrievers=members, id_key="source")
    with (ours := langchain.IterRetriever.wrap(theirs)).session("How much is the toll?"):
        assert ours.invoke("toll in crowns")[0].page_content == faq.page_content


def test_the_log_has_the_text_that_the_users_own_embeddings_got(log):
    class Theirs(Embeddings):
        def embed_documents(self, texts):
            return inner.embed_documents(texts)

        def embed_query(self, text):
            embedded.append(text)
            return inner.embed_query(text)

    inner, embedded = langchain.IterEmbeddings(SMALL_MODEL), []
    store = InMemoryVectorStore.from_documents(DOCUMENTS, Theirs())
    retriever = langchain.IterRetriever.wrap(store, query_format="history", log=log)
    retriever.session(QUESTION).search("bridge")
    [run] = read_log(log)
    assert embedded == [run.searches[0].encoded_query]
    assert QUESTION in embedded[0]


def test_a_query_side_model_encodes_no_passages(monkeypatch):
    embeddings = langchain.IterEmbeddings(SMALL_MODEL)
    profile = embeddings.encoder.profile.changed(passage_revision="base")
    monkeypatch.setattr(embeddings.encoder, "profile", profile)
    assert embeddings.embed_query("bridge")
    with pytest.raises(IterError, match="queries only"):
        embeddings.embed_documents(["bridge"])


def test_a_function_that_makes_a_filter_is_not_taken_for_the_stores_predicate():
    retriever = langchain.IterRetriever.wrap(langchain_store())
    assert len(retriever.invoke("bridge", filter=lambda document: document.id == "bird")) == 1
    with pytest.raises(FilterError, match="with_filter"):
        retriever.invoke("bridge", filter=lambda config: {"tenant": "a"})


def test_a_guessed_filter_that_finds_too_little_is_not_trusted():
    years = [2024, "2024", "2025", 2020]

    class StrictAboutTypes(Store):
        traits = Traits("strict", 3, can_widen=True, is_metered=False, filtering="equalities")

        async def ask(self, text, size, request, narrowing, *, blocking):
            kept = [2024] if narrowing else years
            return [Found(repr(year), "Text", {"year": year}, None) for year in kept]

    searcher = Searcher(StoreSource(StrictAboutTypes()), 3, filter={"year": {"$gte": 2024}})
    assert len(searcher.search("text").hits) == 3
