import json
import sys
from pathlib import Path

import pytest

from iter_plugins import Index
from iter_plugins.cli.main import main
from iter_plugins.demo import material
from iter_plugins.encoders.loading import load_encoder
from iter_plugins.encoders.profiles import SMALL_MODEL

DEMO, CORPUS = material.CORPUS.parent, material.passages()
QUESTION = "Who now owns the firm whose faulty cables closed the Kestrel Bridge?"


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=6, help="How often to kill a writer.")
    parser.addoption("--device", default="cpu", help="Where tests/devices runs.")
    parser.addoption("--model", help="Real weights for tests/devices.")


@pytest.fixture(scope="session", autouse=True)
def encoder():
    """Held for the whole session, so that every index shares one loaded model."""
    return load_encoder(SMALL_MODEL)


@pytest.fixture(scope="session")
def index(tmp_path_factory):
    """Shared: tests must not change it."""
    index = Index.create(tmp_path_factory.mktemp("shared") / "kb", SMALL_MODEL)
    index.add([{**p, "metadata": {"tenant": "ab"[n % 2], "n": n}} for n, p in enumerate(CORPUS)])
    return index


@pytest.fixture
def empty_index(tmp_path):
    return Index.create(tmp_path / "kb", SMALL_MODEL)


@pytest.fixture
def log(tmp_path):
    return tmp_path / "runs.jsonl"


@pytest.fixture
def cli(capsys):
    """Runs a command and returns its output, or its error where `fails` is set."""

    def run(*arguments, fails=False):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert bool(stop.value.code) == fails, err
        if fails:
            return err
        return json.loads(out) if "--json" in arguments else out

    return run


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    from random_qwen import save_random_qwen

    return save_random_qwen(tmp_path_factory.mktemp("models"))


def as_a_script(file):
    """The command that runs a test file's own main block."""
    folder = Path(__file__).parent
    start = f"import runpy, sys; sys.path += {[str(folder), str(folder / 'support')]}; "
    return [sys.executable, "-c", start + f"runpy.run_path({file!r}, run_name='__main__')"]


def ids(hits):
    return [hit.id for hit in hits]
