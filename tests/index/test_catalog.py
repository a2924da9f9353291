"""Looking after an index: info, ls, show and delete."""

import shutil
from pathlib import Path

import pytest
from conftest import CORPUS

from iter_plugins import Index, IterError


@pytest.fixture
def kb(empty_index, tmp_path):
    (docs := tmp_path / "docs").mkdir()
    (docs / "a.md").write_text("\n\n".join(f"## {p['title']}\n\n{p['text']}" for p in CORPUS[:6]))
    (docs / "a.md.txt").write_text("\x1b[2J[bold]Short.")
    (docs / "faq.csv").write_text("id,text,team\n1,One,ops\n2,Two,ops\n3,Three,law")
    (docs / "logo.png").write_bytes(b"\0")
    empty_index.add_files(docs)
    return empty_index


def test_info_ls_and_show(cli, kb, tmp_path):
    info = cli("info", kb.path, "--json")
    assert (info["model"], info["passages"], info["documents"], info["files"]) == (
        kb.model,
        len(kb),
        5,
        3,
    )
    assert info["fields"]["team"] == {"values": 2, "typical": ["ops", "law"]}
    assert "logo.png" in cli("info", kb.path)
    assert [one["id"] for one in cli("ls", kb.path, tmp_path / "docs/faq.csv", "--json")] == list(
        "123"
    )
    assert "docs/a.md.txt" in cli("ls", kb.path)
    pieces = cli("show", kb.path, "docs/a.md", "--json")
    assert [one["id"] for one in pieces] == [f"docs/a.md#{n + 1}" for n in range(len(kb) - 4)]
    assert " [2J[bold]Short." in cli("show", kb.path, "docs/a.md.txt")
    assert "no document 'x'" in cli("show", kb.path, "x", fails=True)
    (tmp_path / "docs/logo.png").unlink()
    kb.add_files(tmp_path / "docs")
    assert kb.info()["skipped"] == []


def test_delete_says_what_went(cli, kb):
    def gone(*arguments):
        return [one["id"] for one in cli("delete", kb.path, *arguments, "--json")["documents"]]

    before = len(kb)
    for arguments in (
        {},
        {"filter": {}},
        {"path": ""},
        {"filter": {"line": 1}},
        {"ids": ["docs/a.md#2"]},
    ):
        with pytest.raises(IterError, match=r"Say what|whole or not at all"):
            kb.delete(**arguments)
    assert (kb.delete([]), len(kb)) == (0, before)
    assert gone("1", "3", "--filter", '{"team": "ops"}') == ["1"]
    assert gone("--path", kb.path.with_name("docs") / "a.md") == ["docs/a.md"]
    assert "Removed 3 (1)" in cli("delete", kb.path, "3")
    assert [one["id"] for one in kb.ls()] == ["2", "docs/a.md.txt"]


def test_indexing_a_folder_of_0_2_again_encodes_nothing_that_is_the_same(tmp_path):
    files = Path(__file__).parents[1] / "release_0_2" / "files"
    index = Index.open(shutil.copytree(files / "kb", tmp_path / "kb"))
    assert index.info()["skipped"] == []
    changes = index.add_files(files / "docs", section_words=40)
    assert (changes.encoded, changes.added, changes.removed) == (0, 0, 0)
    assert index.show("docs/archive.md")[0].metadata["line"] >= 1
