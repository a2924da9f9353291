import shutil

import numpy as np
import pytest
import torch
from conftest import CORPUS, QUESTION
from random_qwen import plain_transformers
from sentence_transformers import SentenceTransformer

from iter_plugins import Index, IterError, Searcher
from iter_plugins.encoders.checkpoints import _automatic_choice, find_checkpoint
from iter_plugins.encoders.loading import load_encoder
from iter_plugins.encoders.local import dtype_for
from iter_plugins.encoders.profiles import ITER_MODEL, SMALL_MODEL

TEXTS = ["short", CORPUS[0]["text"], "holds the pad token <|endoftext|> inside"]


@pytest.mark.parametrize("name", ["ITER-Qwen3-Embedding-0.6B", "renamed"])
def test_a_bare_qwen3_checkpoint_matches_plain_transformers(tiny_qwen, tmp_path, name):
    encoder = load_encoder(shutil.copytree(tiny_qwen, tmp_path / name), device="cpu")
    expected = plain_transformers(tiny_qwen, TEXTS)
    assert encoder.model[0].model.dtype == torch.float32
    np.testing.assert_allclose(encoder.encode_passages(TEXTS), expected, atol=1e-5)
    np.testing.assert_allclose(encoder.encode_queries(TEXTS), expected, atol=1e-5)


def test_older_pooling_settings_do_not_bring_the_chat_template_back(tiny_qwen, tmp_path):
    load_encoder(tiny_qwen).model.save(str(tmp_path), create_model_card=False)
    (tmp_path / "sentence_bert_config.json").unlink()
    vectors = load_encoder(tmp_path, device="cpu").encode_passages(TEXTS)
    np.testing.assert_allclose(vectors, plain_transformers(tiny_qwen, TEXTS), atol=1e-5)


def test_iter_gets_history_as_text_and_ranks_by_its_vectors_alone(tiny_qwen):
    index = Index.create(None, tiny_qwen, device="cpu")
    index.add(CORPUS[:3])
    with Searcher(index, repeats="show").session(QUESTION) as session:
        session.search("one")
        result = session.search("two", reasoning="Because.")
    assert result.encoded_query.endswith("Previous SubQuery 1: one")
    assert len(result.hits) == 3
    best = result.hits[0]
    query, passage = plain_transformers(tiny_qwen, [result.encoded_query, best.titled_text])
    assert best.score == pytest.approx(query @ passage, abs=1e-4)


def test_vectors_match_sentence_transformers(encoder):
    texts = [*TEXTS, "long " * 900]
    expected = SentenceTransformer(SMALL_MODEL, device="cpu").encode(texts)
    assert (encoder.encode_passages(texts) * expected).sum(1).min() > 0.9999


def test_e5_prefixes_appear_once_after_reopening_and_truncation(tmp_path):
    # A model is recognised by its folder's name, so any real encoder shows what it is given.
    name = str(shutil.copytree(find_checkpoint(SMALL_MODEL).folder, tmp_path / "e5-small-v2"))
    Index.create(tmp_path / "kb", name).add([{"text": "A falcon hovers."}])
    with Searcher(Index.open(tmp_path / "kb"), lexical_weight=0, query_format="history").session(
        "long " * 800
    ) as session:
        result = session.search("bird")
    assert result.encoded_query.startswith("query: Main Question: long")
    assert "Current Subquery: bird" in result.encoded_query
    (plain := SentenceTransformer(name)).max_seq_length = 512
    query, passage = plain.encode([result.encoded_query, "passage: A falcon hovers."])
    assert result.hits[0].score == pytest.approx(query @ passage, abs=1e-3)


@pytest.mark.parametrize(("gpu", "chosen"), [(False, SMALL_MODEL), (True, ITER_MODEL)])
def test_auto_says_which_model_it_took(monkeypatch, caplog, gpu, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    assert _automatic_choice() == chosen
    assert SMALL_MODEL in caplog.text
    assert ITER_MODEL in caplog.text


def test_only_cuda_gets_half_precision(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    dtypes = [dtype_for(device) for device in ("cuda:1", "mps", "cpu")]
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32]


def test_an_index_pins_the_hub_commit(index):
    assert len(index.revision) == 40
    assert find_checkpoint(SMALL_MODEL, index.revision).folder.name == index.revision


def test_an_index_refuses_changed_weights(tiny_qwen, tmp_path):
    folder = shutil.copytree(tiny_qwen, tmp_path / "model")
    Index.create(tmp_path / "kb", folder)
    with (folder / "model.safetensors").open("ab") as weights:
        weights.write(b" ")
    with pytest.raises(IterError, match="have changed"):
        Searcher(Index.open(tmp_path / "kb"))


@pytest.mark.parametrize("fault", ["missing", "empty", "damaged"])
def test_a_model_that_cannot_be_loaded_leaves_no_index(tmp_path, fault):
    folder = tmp_path / "model"
    if fault != "missing":
        folder.mkdir()
    if fault == "damaged":
        (folder / "model.safetensors").write_text("no weights")
    with pytest.raises(IterError, match="Cannot load the model"):
        Index.create(tmp_path / "kb", folder)
    assert not (tmp_path / "kb").exists()
