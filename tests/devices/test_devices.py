"""What differs from one device to another. `make test-gpu` runs this on CUDA, and CI on the CPU."""

import gc
import os

import faiss
import numpy as np
import pytest
import torch
from conftest import CORPUS, QUESTION, ids
from random_qwen import ITER_SHAPE, TINY, long_groups, plain_transformers, save_random_qwen
from transformers import AutoModel

from iter_plugins import Index, IterError, Passage, Searcher
from iter_plugins.encoders.base import unit
from iter_plugins.encoders.checkpoints import find_checkpoint
from iter_plugins.encoders.loading import load_encoder
from iter_plugins.index.local.dense import gpu_named
from iter_plugins.training.groups import Group
from iter_plugins.training.settings import Settings
from iter_plugins.training.trainer import train

TEXTS = ["short", "long " * 120, *(passage["text"] for passage in CORPUS)]


@pytest.fixture(scope="module")
def encoder():
    """In place of the one that all other tests download."""


@pytest.fixture(scope="module")
def device(request):
    device = request.config.getoption("--device")
    if device.startswith("cuda") and not torch.cuda.is_available():
        pytest.exit(f"torch {torch.__version__} sees no CUDA GPU. Install a CUDA build of it.", 1)
    return device


@pytest.fixture(scope="module")
def model(request, device, tmp_path_factory):
    if name := request.config.getoption("--model"):
        return find_checkpoint(name).folder
    shape = TINY if device == "cpu" else ITER_SHAPE
    return save_random_qwen(tmp_path_factory.mktemp("models"), shape)


@pytest.fixture(scope="module")
def expected(model):
    return plain_transformers(model, TEXTS)


def assert_alike(vectors, expected, device):
    """A random model's vectors all lie close together, so each must also be nearest its own."""
    cosines = vectors @ expected.T
    assert vectors.dtype == np.float32
    assert cosines.diagonal().min() > (0.99999 if device == "cpu" else 0.99)
    assert cosines.argmax(1).tolist() == list(range(len(expected)))


def test_vectors_are_those_of_plain_transformers_on_the_cpu(model, device, expected):
    encoder = load_encoder(model, device=device)
    weights = next(encoder.model.parameters())
    assert weights.device.type == torch.device(device).type
    assert weights.dtype.itemsize == (2 if device.startswith("cuda") else 4)
    assert_alike(encoder.encode_passages(TEXTS), expected, device)
    assert_alike(encoder.encode_queries(TEXTS), expected, device)


def test_the_prefix_cache_gives_the_vectors_of_whole_queries(model, device):
    encoder, run_cache = load_encoder(model, device=device), {}
    queries = [f"{QUESTION} {text}" for text in TEXTS[2:7]]
    cached = np.concatenate([encoder.encode_queries([query], run_cache) for query in queries])
    assert encoder.prefixes.size > 0
    assert_alike(cached, plain_transformers(model, queries), device)


@pytest.mark.slow
def test_a_pool_of_devices_gives_the_same_vectors_in_order(model, device, expected):
    count = torch.cuda.device_count()
    several = [f"cuda:{n}" for n in range(count)] if device != "cpu" and count > 1 else [device] * 2
    encoder = load_encoder(model, device=",".join(several))
    vectors = encoder.encode_passages(TEXTS * 3)
    assert len(encoder._pool["processes"]) == len(several)
    for part in np.split(vectors, 3):
        assert_alike(part, expected, device)
    assert_alike(encoder.encode_queries(TEXTS), expected, device)
    del encoder
    gc.collect()


def test_a_child_that_is_forked_after_loading_works_or_says_why_not(model, device):
    encoder = load_encoder(model, device=device)
    encoder.encode_queries(["before"])
    if not (child := os.fork()):
        try:
            os._exit(len(encoder.encode_queries(["after"])))
        except IterError as error:
            os._exit(2 * ("--preload" in str(error)))
        finally:
            os._exit(3)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (1 if device == "cpu" else 2)


def test_faiss_searches_on_the_named_device_and_keeps_to_a_filter(model, device):
    if device == "cuda":
        device = f"cuda:{torch.cuda.device_count() - 1}"
    index = Index.create(None, model, device=device)
    vectors = unit(np.random.default_rng(0).standard_normal((6_000, index.encoder.dimension)))
    index.add([{"id": n, "text": f"N{n}", "odd": n % 2} for n in range(6_000)], vectors=vectors)
    result = Searcher(index, 5, filter={"odd": 1}).search("falcon")
    [query] = index.encoder.encode_queries([result.encoded_query])
    best = 2 * np.argsort(-vectors[1::2] @ query)[:5] + 1
    assert ids(result.hits) == list(map(str, best))
    flat = faiss.downcast_index(index.backend._derived.dense._faiss.index)
    place = f"cuda:{flat.getDevice()}" if hasattr(flat, "getDevice") else "cpu"
    assert place == device.replace("mps", "cpu"), "A GPU needs faiss-gpu in place of faiss-cpu."


def test_the_gpu_for_faiss_is_the_first_that_is_named(monkeypatch):
    monkeypatch.setattr(faiss, "GpuMultipleClonerOptions", object, raising=False)
    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 2)
    names = [None, "cuda", "cuda:1", "cuda:1,cuda:0", "cuda:2", "cpu", "mps"]
    assert list(map(gpu_named, names)) == [0, 0, 1, 1, None, None, None]


def test_training_changes_the_weights(model, device, tmp_path):
    passages = [Passage(id=one["id"], text=one["text"]) for one in CORPUS[:5]]
    groups = [
        Group(QUESTION, [], "", one["title"], passage, {"weak": passages[4:]}, 0)
        for one, passage in zip(CORPUS, passages[:4], strict=False)
    ]
    settings = Settings("paper", batch_size=4, group_size=2, learning_rate=1e-4)
    figures = train(groups, tmp_path / "trained", str(model), settings)
    before, after = (
        AutoModel.from_pretrained(folder, dtype=torch.float32).norm.weight
        for folder in (model, tmp_path / "trained")
    )
    assert 0 < figures["loss"] < np.inf
    assert after.isfinite().all()
    assert not before.equal(after)
    assert device == "cpu" or torch.cuda.max_memory_allocated(0) > 0


def test_default_training_fits_a_card_of_24_gb(model, device, tmp_path):
    if not device.startswith("cuda"):
        pytest.skip("Needs a CUDA GPU. benchmarks/training_memory.py measures it on the CPU.")
    torch.cuda.reset_peak_memory_stats(0)
    train(long_groups(32), tmp_path / "trained", str(model))
    assert torch.cuda.max_memory_allocated(0) < 20e9
