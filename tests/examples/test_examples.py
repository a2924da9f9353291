"""The notebooks and the README's code run as they are written."""

import re
from pathlib import Path

import nbformat
import pytest
from conftest import DEMO, QUESTION
from drivers import langchain_store
from nbclient import NotebookClient
from scripted import Scripted, search
from tavily import TavilyClient

from iter_plugins import read_log

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_plots(path, tmp_path, monkeypatch):
    monkeypatch.delenv("CHAT_MODEL", raising=False)
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("scripted" in output.get("text", "") for output in outputs)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    if path.stem.endswith("_research"):
        assert outputs[-1]["text"].count("(not among what was read)") == 1


def test_the_readmes_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "corpus.jsonl").write_bytes((DEMO / "corpus.jsonl").read_bytes())
    names = {
        "vector_store": langchain_store(),
        "tavily": TavilyClient("no key"),
        "llm": Scripted(script=iter([search("cables")] * 2)),
    }
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL):
        exec(block, names)
    assert len(names["retriever"].invoke(QUESTION)) > 0
    [run] = read_log("runs.jsonl")
    first, second = ({hit.id for hit in one.hits} for one in run.searches)
    assert first.isdisjoint(second)
