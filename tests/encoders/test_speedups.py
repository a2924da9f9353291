"""The faster paths give the results of the plain ones. Their speed is in benchmarks/."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import CORPUS, QUESTION, ids
from drivers import langchain_store
from sentence_transformers import CrossEncoder

from iter_plugins import Index, Searcher
from iter_plugins.encoders import exported
from iter_plugins.encoders.batching import Batcher, Job, texts_of
from iter_plugins.encoders.export import export
from iter_plugins.encoders.exported import ExportedEncoder, ExportedModel
from iter_plugins.encoders.loading import _faithful_int8, load_encoder
from iter_plugins.encoders.prefix_cache import PrefixCache
from iter_plugins.encoders.profiles import SMALL_MODEL
from iter_plugins.langchain import IterRetriever

TEXTS = [p["text"] for p in CORPUS] + ["x", " padded \n", "long " * 900]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def test_the_export_matches_torch_and_int8_comes_close():
    fast, plain, small = (
        load_encoder(SMALL_MODEL, device="cpu", runtime=name) for name in ("auto", "torch", "int8")
    )
    expected = plain.encode_queries(TEXTS)
    assert isinstance(fast, ExportedEncoder)
    assert (fast.encode_queries(TEXTS) * expected).sum(1).min() > 0.9999
    assert 0.95 < (small.encode_queries(TEXTS) * expected).sum(1).mean() < 0.9999
    assert (small.encode_passages(TEXTS) * expected).sum(1).min() > 0.9999


@pytest.mark.parametrize("spoilt", [["int8.onnx"], ["int8.onnx", "int8-reduced.onnx"]])
def test_int8_that_gives_wrong_vectors_is_not_used(tmp_path, spoilt):
    exact = load_encoder(SMALL_MODEL, device="cpu")
    for file in ("model.onnx", "tokenizer.json", "export.json"):
        (tmp_path / file).symlink_to(exact._folder / file)
    model = onnx.load(tmp_path / "model.onnx")
    weights = next(one for one in model.graph.initializer if list(one.dims) == [384, 1536])
    weights.raw_data = (-onnx.numpy_helper.to_array(weights)).tobytes()
    for file in spoilt:
        onnx.save(model, tmp_path / file)
    assert _faithful_int8(tmp_path, exact.profile) == ["int8-reduced.onnx", None][len(spoilt) - 1]


@pytest.mark.parametrize(("tokens", "at_once"), [(100, 2), (250, 1)])
def test_long_passages_are_not_encoded_side_by_side(monkeypatch, tokens, at_once):
    folder = load_encoder(SMALL_MODEL, device="cpu")._folder
    model, threads = ExportedModel(folder, 256, threads=2, side_by_side=True), set()
    one_pass = model._pass
    monkeypatch.setattr(exported, "_ATTENTION_CELLS", 300**2)
    model._pass = lambda texts: threads.add(threading.get_ident()) or one_pass(texts)
    assert len(model.run(["word " * tokens] * 12)) == 12
    assert len(threads) == at_once


@pytest.mark.slow
def test_an_export_is_kept_only_if_it_matches(tmp_path, caplog):
    model = load_encoder(SMALL_MODEL, device="cpu", runtime="torch").model
    assert not export(model, "sentence_embedding", tmp_path / "export", 256, lambda _: False)
    assert "its results differ" in caplog.text
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_an_export_is_fused_where_that_matches_and_leaves_the_model_alone(tmp_path):
    model = load_encoder(SMALL_MODEL, device="cpu", runtime="torch").model

    def steps(name, *verdicts):
        left = iter(verdicts)
        assert export(model, "sentence_embedding", tmp_path / name, 256, lambda _: next(left))
        [file] = (tmp_path / name).glob("*.onnx")
        return {node.op_type for node in onnx.load(file).graph.node}

    # ONNX Runtime 1.22, our lower bound, does not recognise this attention.
    is_old = onnxruntime.__version__.startswith("1.22.")
    merged = {"BiasGelu"} if is_old else {"BiasGelu", "Attention"}
    assert merged <= steps("fused", True)
    assert merged.isdisjoint(steps("plain", False, True))
    assert model[0].config._attn_implementation == "sdpa"


def test_a_warm_search_imports_no_torch(index):
    program = (
        "import sys; from iter_plugins import Index, Searcher; import iter_plugins.cli.main\n"
        "assert Searcher(Index.open(sys.argv[1], device='cpu')).search('falcon').hits\n"
        "print({'torch', 'transformers', 'huggingface_hub', 'scipy'} & set(sys.modules))"
    )
    load_encoder(SMALL_MODEL, device="cpu")
    assert subprocess.check_output([sys.executable, "-c", program, index.path]) == b"set()\n"


@pytest.mark.parametrize("query_format", ["history+reasoning", "history-first"])
def test_a_cached_prefix_gives_the_same_vector_and_goes_with_its_run(tiny_qwen, query_format):
    index = Index.create(None, tiny_qwen, device="cpu")
    index.add(CORPUS[:1])
    encoder, lengths = index.encoder, []
    [passage] = encoder.encode_passages([index.get("bridge").titled_text])
    with Searcher(index, query_format=query_format, repeats="show").session(QUESTION) as session:
        for query in ["one", "one", "two words", "three"]:
            with encoder.model[0].model.embed_tokens.register_forward_hook(
                lambda module, inputs, output: lengths.append(inputs[0].shape[1])
            ):
                result = session.search(query, reasoning=f"About {query}.")
            [whole] = encoder.encode_queries([result.encoded_query])
            assert result.hits[0].score == pytest.approx(whole @ passage, abs=1e-5)
        assert lengths[-1] < encoder.tokens.count(result.encoded_query) / 2
        assert encoder.prefixes.size > 0
    assert encoder.prefixes.size == 0


def test_the_prefix_cache_keeps_to_its_bytes(tiny_qwen):
    cache = PrefixCache(load_encoder(tiny_qwen, device="cpu").model[0].model, max_bytes=30_000)
    run_caches = [{} for _ in range(5)]
    states = [cache.last_state(list(range(50)), run_cache) for run_cache in run_caches * 2]
    assert 0 < cache.size <= 30_000
    np.testing.assert_allclose(
        cache.last_state(list(range(50)), run_caches[-1]), states[0], atol=1e-4
    )


def test_waiting_searches_share_a_pass_and_one_failure_is_its_own():
    batcher, passes, release = Batcher(), [], threading.Event()

    def run(jobs):
        passes.append(texts_of(jobs))
        release.wait()
        return np.array([[float(text)] for text in texts_of(jobs)])

    def together(texts):
        release.clear()
        with ThreadPoolExecutor(len(texts)) as pool:
            futures = [pool.submit(batcher.encode, Job([text], None), run) for text in texts]
            while not passes or len(passes[0]) + len(batcher._waiting) < len(texts):
                time.sleep(0.01)
            release.set()
        return [None if f.exception() else f.result().item() for f in futures]

    assert together(["0", "1", "2", "3"]) == [0, 1, 2, 3]
    assert len(passes) <= 2
    passes.clear()
    assert together(["0", "1", "bad", "3"]) == [0, 1, None, 3]


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_reranker_orders_unseen_candidates(index, wrapped):
    def make(**options):
        if wrapped:
            return IterRetriever.wrap(langchain_store(), **options)
        return IterRetriever(index, ranker="blend", **options)

    query = "what was wrong with the cables"
    candidates = make(k=13).session(QUESTION).search(query).hits
    logits = CrossEncoder(RERANKER).predict([(query, hit.titled_text) for hit in candidates])
    best = np.argsort([-hit.score - logit for hit, logit in zip(candidates, logits, strict=True)])
    with make(k=2, reranker=RERANKER).session(QUESTION) as session:
        first, second = ids(session.search(query).hits), ids(session.search(query).hits)
    assert first == [candidates[n].id for n in best[:2]] != ids(candidates[:2])
    assert not set(first) & set(second)
