"""Which files a walk takes: as git does, and none from outside or of our own making."""

import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from iter_plugins import Index, Searcher
from iter_plugins.ingest.walk import LINK_OUT, OUR_OWN, Walk

FOLDERS = ["", "a/", "build/", "a/build/", "a/d/", "d/", "d/e/", "d/e/a/"]
NAMES = ["x.py", "keep.py", "b", "a b", "[x]", "é.md", "!", "#c", "1.txt"]
GLOBS = ["*", "**", "a", "build", "d", "e", "*.py", "keep.py", "?", "??.md", "b*", "***", "a**"]
GLOBS += ["[a-d]", "[!a]*", "[[:digit:]]*", "[x]", r"\[x]", "[x", "[]x[]*", r"\!", r"\#c", "a b"]
LINES = st.builds(
    "{}{}{}{}".format,
    st.sampled_from(["", "", "!"]),
    st.sampled_from(["", "", "/"]),
    st.lists(st.sampled_from(GLOBS), min_size=1, max_size=3).map("/".join),
    st.sampled_from(["", "", "/", " ", "\r"]),
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(LINES, max_size=5), st.lists(LINES, max_size=2), st.sampled_from(["", "a", "d"]))
@example(["*", "!*/", "!*.py"], [], "")
@example(["build/**", "!build/keep.py"], [], "")
@example(["d/**/"], [], "")
@pytest.mark.slow
def test_the_walk_agrees_with_git(outer, inner, start):
    with tempfile.TemporaryDirectory() as name:
        top = Path(name).resolve()
        for folder in FOLDERS:
            (top / folder).mkdir(exist_ok=True)
            for file in NAMES:
                (top / folder / file).write_text("x")
        (top / ".gitignore").write_bytes("\n".join(outer).encode() + b"\n")
        (top / "a/.gitignore").write_bytes("\n".join(inner).encode() + b"\n")
        git = ["git", "-c", "core.excludesFile=", "-C", top / start]
        subprocess.run(["git", "init", "-q", top], check=True)
        listed = subprocess.check_output([*git, "ls-files", "-zo", "--exclude-standard"], text=True)
        is_ignored = start and not subprocess.call([*git, "check-ignore", "-q", top / start])
        walked = Walk((), None, None, True, print).files(top / start)
        found = {one.path.relative_to(top / start).as_posix() for one in walked}
    expected = {path for path in listed.split("\0") if path and not path.endswith(".gitignore")}
    assert found == expected or (is_ignored and found)  # a folder that is named is read


def test_links_out_and_our_own_files_are_named_and_not_read(cli, index, tmp_path):
    (docs := tmp_path / "docs").mkdir()
    (tmp_path / "salaries.md").write_text("Salaries.")
    (docs / "real.md").write_text("The ferry leaves at noon.")
    (docs / "alias.md").symlink_to("real.md")
    (docs / "out.md").symlink_to("../salaries.md")
    (docs / "up").symlink_to("..")
    session = Searcher(index, log=docs / "runs.jsonl").session("When?")
    session.visit(session.search("falcon").hits[0].id)
    session.finish("An invented answer.")
    (docs / "session.json").write_text(session.dump())
    cli("mine", docs / "runs.jsonl", "--index", index.path, "--out", docs / "groups.jsonl")
    cli("report", docs / "runs.jsonl", "--out", docs / "report.html")
    inside = Index.create(docs / "kb", index.model)
    skipped = {Path(one.path).name: one.cause for one in inside.add_files(docs).skipped}
    ours = ["groups.jsonl", "kb", "report.html", "runs.jsonl", "session.json"]
    assert skipped == dict.fromkeys(ours, OUR_OWN) | dict.fromkeys(["out.md", "up"], LINK_OUT)
    assert [one["id"] for one in inside.ls()] == ["docs/real.md"]
