from pathlib import Path

import llama_index.core
import pytest
from conftest import CORPUS
from loopback import serving

from iter_plugins import EmbeddingServer, Index, IterError, Searcher
from iter_plugins.encoders.loading import load_encoder
from iter_plugins.encoders.profiles import SMALL_MODEL


@pytest.fixture
def server(encoder):
    requests = []

    def answer(body, headers):
        requests.append((body["input"], headers["Authorization"]))
        if body["model"] == "unknown":
            return 404, {"error": {"message": "no such model"}}
        vectors = enumerate(encoder.encode_passages(body["input"]).tolist())
        return 200, {"data": [{"index": n, "embedding": v} for n, v in vectors][::-1]}

    with serving(answer) as url:
        yield url, requests


def test_an_index_encodes_on_the_server_and_never_stores_or_lends_a_key(
    server, tmp_path, monkeypatch
):
    url, requests = server
    remote = EmbeddingServer("intfloat/e5-small-v2", url, api_key="secret", batch_size=10)
    Index.create(tmp_path / "kb", remote).add(CORPUS)
    assert [len(texts) for texts, _ in requests[1:]] == [10, 10, 4]
    assert requests[1][0][0].startswith("passage: Kestrel")
    monkeypatch.setenv("OPENAI_API_KEY", "for OpenAI only")
    searcher = Searcher(Index.open(tmp_path / "kb"), lexical_weight=0)
    assert searcher.search("falcon").hits[0].id == "bird"
    assert requests[-1] == (["query: falcon"], "Bearer none")
    assert not any(b"secret" in path.read_bytes() for path in (tmp_path / "kb").glob("*.*"))


def test_texts_are_cut_with_the_models_tokenizer(server, encoder):
    url, requests = server
    load_encoder(EmbeddingServer("m", url, tokenizer=SMALL_MODEL)).encode_passages(["word " * 999])
    assert encoder.tokens.count(requests[0][0][0]) == 256


def test_openai_models_keep_to_openais_limits(server, monkeypatch):
    tables = Path(llama_index.core.__file__).parent / "_static" / "tiktoken_cache"
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tables))
    url, requests = server
    remote = load_encoder(EmbeddingServer("text-embedding-3-small", url))
    assert len(remote.encode_passages(["<|endoftext|>" + " word" * 9000] * 37)) == 37
    assert [len(texts) for texts, _ in requests] == [29, 8]
    assert remote.tokens.count(requests[0][0][0]) == 8191


def test_a_server_error_is_explained(server, tmp_path):
    with pytest.raises(IterError, match="no such model"):
        Index.create(tmp_path / "kb", EmbeddingServer("unknown", server[0]))
    assert not (tmp_path / "kb").exists()
