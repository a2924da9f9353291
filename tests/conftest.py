import json
import sys
from pathlib import Path
from uuid import uuid4

import pytest

from iter_plugins import Index
from iter_plugins.cli.main import main
from iter_plugins.demo import material
from iter_plugins.encoders.loading import load_encoder
from iter_plugins.encoders.profiles import SMALL_MODEL
from iter_plugins.index.engines import has_index

DEMO, CORPUS = material.CORPUS.parent, material.passages()
QUESTION = "Who now owns the firm whose faulty cables closed the Kestrel Bridge?"


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=6, help="How often to kill a writer.")
    parser.addoption("--device", default="cpu", help="Where tests/devices runs.")
    parser.addoption("--cluster", help="Make indexes on a cluster: opensearch+http://HOST, or new.")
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


@pytest.fixture(scope="session")
def cluster_address(request):
    """None unless --cluster is given."""
    address = request.config.getoption("--cluster")
    if address != "new":
        yield address
        return
    from real_servers import address_on, cluster

    with cluster() as nodes:
        yield address_on(nodes, "").rstrip("/")


@pytest.fixture
def new_place(tmp_path, cluster_address):
    """Gives the path of a new index: a folder or, with --cluster, an address."""
    places = []

    def new_place():
        name = f"kb{len(places) or ''}"
        places.append(
            f"{cluster_address}/{uuid4().hex}?shards=2" if cluster_address else tmp_path / name
        )
        return places[-1]

    yield new_place
    for place in filter(has_index, places if cluster_address else ()):
        Index.open(place).backend.discard()


@pytest.fixture
def empty_index(new_place):
    return Index.create(new_place(), SMALL_MODEL)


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
