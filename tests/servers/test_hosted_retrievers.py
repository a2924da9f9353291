"""The real client classes of hosted services, each with a stand-in for its network client."""

from types import SimpleNamespace

import pytest
from conftest import CORPUS

from iter_plugins import IterError, langchain

TEXTS = [one["text"] for one in CORPUS]


class Bedrock:
    def retrieve(self, retrievalConfiguration=None, **_):
        settings = (retrievalConfiguration or {}).get("vectorSearchConfiguration", {})
        if (count := settings.get("numberOfResults", 5)) > 20:
            raise ValueError("Value at 'numberOfResults' must have value less than or equal to 20")
        found = [{"content": {"text": text}, "score": 1 - n / 99} for n, text in enumerate(TEXTS)]
        return {"retrievalResults": found[:count]}


def bedrock(settings):
    from langchain_aws import AmazonKnowledgeBasesRetriever

    return langchain.IterRetriever.wrap(
        AmazonKnowledgeBasesRetriever(
            knowledge_base_id="kb", client=Bedrock(), retrieval_config=settings
        )
    )


def vertex():
    from google.auth.credentials import AnonymousCredentials
    from google.cloud.discoveryengine_v1beta import Document, SearchResponse
    from langchain_google_community import VertexAISearchRetriever

    def search(request):
        documents = [
            Document(id=str(n), name=str(n), struct_data={"text": text})
            for n, text in enumerate(TEXTS)
        ]
        return SimpleNamespace(
            results=[
                SearchResponse.SearchResult(document=one) for one in documents[: request.page_size]
            ]
        )

    retriever = VertexAISearchRetriever(
        project_id="p", data_store_id="d", engine_data_type=1, credentials=AnonymousCredentials()
    )
    retriever._client = SimpleNamespace(search=search)
    return langchain.IterRetriever.wrap(retriever)


def elasticsearch(body):
    from langchain_elasticsearch import ElasticsearchRetriever

    def search(index, body):
        knn = body.get("knn", {"k": 99, "num_candidates": 99, "filter": {"term": {"size": 3}}})
        assert knn["k"] <= knn["num_candidates"]
        assert knn["filter"] == {"term": {"size": 3}}
        hits = [{"_id": str(n), "_source": {"text": text}} for n, text in enumerate(TEXTS)]
        return {"hits": {"hits": hits[: min(body.get("size", 10), knn["k"])]}}

    # Its constructor would connect.
    retriever = ElasticsearchRetriever.model_construct(
        client=SimpleNamespace(search=search),
        index_name="kb",
        body_func=lambda _: body,
        content_field="text",
    )
    retriever.document_mapper = retriever._single_field_mapper
    return langchain.IterRetriever.wrap(retriever)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bedrock(None),
        lambda: bedrock({"vectorSearchConfiguration": {"numberOfResults": 5}}),
        vertex,
        lambda: elasticsearch({"size": 5}),
        lambda: elasticsearch(
            {"knn": {"k": 5, "num_candidates": 6, "filter": {"term": {"size": 3}}}}
        ),
    ],
)
def test_later_searches_do_not_run_dry(make):
    with make().session("Why?") as session:
        found = [session.search("bridge").hits for _ in range(4)]
    assert len(found[0]) == 5
    assert all(found)
    assert len({hit.text for hits in found for hit in hits}) == sum(map(len, found)) >= 12


def failing(*_, **__):
    raise ValueError("Error 432: This request exceeds your plan's set usage limit.")


def tavily(results):
    from langchain_tavily import TavilySearch

    tool = TavilySearch(tavily_api_key="a", max_results=3)
    return tool.model_copy(update={"api_wrapper": SimpleNamespace(raw_results=results)})


def older_tavily(results):
    from langchain_community.tools import TavilySearchResults

    tool = TavilySearchResults(tavily_api_key="a")
    return tool.model_copy(update={"api_wrapper": SimpleNamespace(raw_results=results)})


def exa(results):
    from langchain_exa import ExaSearchResults

    tool = ExaSearchResults(exa_api_key="a")
    return tool.model_copy(
        update={"client": SimpleNamespace(search=results, search_and_contents=results)}
    )


@pytest.mark.parametrize("make", [tavily, older_tavily, exa])
def test_an_error_is_an_error(make):
    with pytest.raises(IterError, match="usage limit"):
        langchain.IterRetriever.wrap(make(failing)).invoke("bridge")


def test_tavilys_word_for_nothing_is_no_hit():
    assert langchain.IterRetriever.wrap(tavily(lambda **_: {"results": []})).invoke("bridge") == []
