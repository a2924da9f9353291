"""The light install: the default model from its published export, and clear words for the rest."""

import subprocess
import sys

import pytest
from conftest import CORPUS, SMALL_MODEL

from iter_plugins import Index, MissingExtraError
from iter_plugins.encoders import loading, published
from iter_plugins.encoders.export import PROBES
from iter_plugins.encoders.loading import load_encoder


@pytest.fixture
def without_torch(monkeypatch):
    def without_torch():
        monkeypatch.setattr(loading, "has_torch", lambda: False)
        monkeypatch.setattr(loading, "_loaded", {})

    return without_torch


def test_the_published_export_gives_torchs_vectors(without_torch):
    texts = [*PROBES, *(passage["text"] for passage in CORPUS)]
    exact = load_encoder(SMALL_MODEL, published.SMALL_REVISION, device="cpu", runtime="torch")
    without_torch()
    light = load_encoder("auto")
    assert (light.revision, light.profile) == (exact.revision, exact.profile)
    assert (light.encode_passages(texts) * exact.encode_passages(texts)).sum(1).min() > 0.9999


@pytest.mark.parametrize("options", [{"model": "intfloat/e5-small-v2"}, {"device": "cuda"}])
def test_what_needs_torch_gives_the_command(without_torch, options):
    without_torch()
    with pytest.raises(MissingExtraError, match=r"pip install 'iter-plugins\[torch\]'"):
        Index.create(None, **options)


def test_an_unused_card_is_named_once(without_torch, monkeypatch, caplog):
    without_torch()
    monkeypatch.setattr(published.shutil, "which", lambda name: name)
    published.tell_of_unused_gpu.cache_clear()
    load_encoder("auto")
    load_encoder("auto")
    assert caplog.text.count("NVIDIA") == 1


def test_an_existing_index_and_the_demo_run_where_torch_cannot_be_imported(index):
    program = """
import sys
sys.modules.update(torch=None, transformers=None, sentence_transformers=None, onnx=None)
from iter_plugins import Index, Searcher
from iter_plugins.cli.main import main
print(Searcher(Index.open(sys.argv[1])).search("a small falcon").hits[0].id)
main(["demo"])
"""
    output = subprocess.check_output([sys.executable, "-c", program, index.path], text=True)
    assert output.startswith("bird\n")
    assert "0 of 10 results were repeats" in output


def test_the_version(cli):
    assert cli("--version") == "iter-plugins 0.4.0\n"
