"""An import replaces what its files gave before, and nothing else."""

import shutil
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
from conftest import CORPUS, SMALL_MODEL
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from iter_plugins import Index, IterError
from iter_plugins.index.opening import cached_index

LONG = "\n\n".join(p["text"] for p in CORPUS)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def stored(index, **which):
    return {one["id"]: index.get(one["id"]).text for one in index.ls(**which)}


def rows(*pairs):
    return "id,text\n" + "".join(f"{key},{text}\n" for key, text in pairs)


def test_another_files_id_is_refused_before_any_write(cli, empty_index):
    many = [(n, "New") for n in range(2, 700)]
    write({"tickets.csv": rows((1, "Ticket")), "faq.csv": rows(*many, (1, "Answer"))})
    empty_index.add_files("tickets.csv")
    assert "--replace" in cli("index", "faq.csv", "--index", empty_index.path, fails=True)
    assert stored(empty_index) == {"1": "Ticket"}
    for _ in range(2):
        empty_index.add_files("tickets.csv", "faq.csv", replace=True)
        assert (len(empty_index), empty_index.get("1").text) == (699, "Answer")
    empty_index.add([{"id": 1, "text": "By hand"}])
    with pytest.raises(IterError, match=r"Index\.add"):
        empty_index.add_files("tickets.csv")


def test_a_served_folder_keeps_both_and_survives_its_drive(tmp_path):
    write({"docs/a.csv": rows((1, "Ticket")), "docs/faq.csv": rows((1, "Answer"))})
    index = cached_index(tmp_path / "docs", SMALL_MODEL, {})
    assert stored(index) == {"1": "Ticket", "1~faq.csv": "Answer"}
    Path("docs").rename("drive")
    Path("docs").mkdir()
    with pytest.raises(IterError, match="mounted"):
        cached_index(tmp_path / "docs", SMALL_MODEL, {})
    assert len(index) == 2


def test_a_record_keeps_its_id_and_is_deleted_by_its_own(empty_index):
    write({"docs/a.csv": rows((1, "Ticket")), "docs/faq.csv": rows((1, "Answer"))})
    empty_index.add_files("docs")
    write({"docs/faq.csv": rows((1, "Edited"))})
    empty_index.add_files("docs/faq.csv")
    assert stored(empty_index) == {"1": "Ticket", "1~faq.csv": "Edited"}
    empty_index.delete(["1"], path="docs/faq.csv")
    assert stored(empty_index) == {"1": "Ticket"}


@pytest.mark.parametrize("is_offline", [False, True])
def test_namesakes_in_two_folders_stay_apart(empty_index, monkeypatch, is_offline):
    write({f"{one}/docs/readme.md": f"Of {one}" for one in "xy"})
    write({f"{one}/docs/{name}.md": "Alike" for one in "xy" for name in ("licence", "conduct")})
    empty_index.add_files("x/docs")
    before = stored(empty_index)
    if is_offline:
        Path("x").rename("offline")
    empty_index.add_files("y/docs")
    Path("y/docs/licence.md").unlink()
    Path("y/docs/conduct.md").unlink()
    empty_index.add_files("y/docs", prune=True)
    assert stored(empty_index) == before | {"y/docs/readme.md": "Of y"}
    monkeypatch.chdir("y")
    empty_index.delete(path="docs")
    assert stored(empty_index) == before


def test_a_moved_folder_takes_its_edits_and_losses_along(empty_index):
    write({f"old/docs/{n}.md": f"Text {n}" for n in range(5)})
    empty_index.add_files("old/docs")
    Path("old").rename("new")
    write({"new/docs/0.md": "Edited"})
    Path("new/docs/1.md").unlink()
    changes = empty_index.add_files("new/docs")
    assert (changes.encoded, changes.gone, len(empty_index)) == (1, 1, 5)
    assert empty_index.add_files("new/docs", prune=True).removed == 1


def test_files_that_left_an_empty_folder_for_another_are_not_kept_twice(empty_index):
    write({"docs/keep.md": "K", "docs/inbox/a.md": "A", "docs/inbox/b.md": "B"})
    empty_index.add_files("docs")
    Path("docs/inbox").rename("docs/done")
    Path("docs/inbox").mkdir()
    empty_index.add_files("docs", prune=True)
    assert sorted(stored(empty_index)) == ["docs/done/a.md", "docs/done/b.md", "docs/keep.md"]


def test_new_files_of_the_same_names_do_not_prune_a_mount_point(empty_index):
    write({"docs/a.md": "A", "docs/share/index.md": "Old", "docs/share/readme.md": "Older"})
    empty_index.add_files("docs")
    Path("docs/share").rename("drive")
    Path("docs/share").mkdir()
    write({"docs/new/index.md": "New", "docs/new/readme.md": "Newer"})
    assert empty_index.add_files("docs", prune=True).removed == 0


def test_an_unreadable_file_is_said_to_keep_its_earlier_version(empty_index):
    write({"docs/a.md": "Old", "docs/b.md": "B"})
    empty_index.add_files("docs")
    write({"docs/a.md": "---\nby: a\nby: b\n---\nNew"})
    [skipped] = empty_index.add_files("docs").skipped
    assert skipped.cause.endswith("its earlier version is still searched.")


def test_a_mount_point_inside_the_folder_is_not_pruned(empty_index):
    write({"docs/a.md": "A", "docs/share/b.md": "B", "docs/share/more/c.md": "C"})
    empty_index.add_files("docs")
    Path("docs/share").rename("drive")
    write({"docs/share/.keep": ""})
    assert "suddenly empty" in empty_index.add_files("docs", prune=True).skipped[0].cause
    assert len(empty_index) == 3
    shutil.rmtree("docs/share")
    assert empty_index.add_files("docs", prune=True).removed == 2


@pytest.mark.parametrize(
    ("name", "before", "after", "left"),
    [
        ("a.csv", "text\nOld\nSame", "text\nNew\nSame", ["New", "Same"]),
        ("a.csv", rows((1, "Old"), (2, "Same")), rows((2, "Same")), ["Same"]),
        *((name, text, "", []) for name, text in [("a.csv", "text\nOld"), ("a.html", "<p>Old")]),
        ("a.json", '[{"text": "Old"}]', " ", []),
        ("a.md", LONG, "Short", ["Short"]),
    ],
    ids=lambda value: str(value)[:12],
)
@pytest.mark.parametrize("path", ["docs", "docs/hr/{}", "link/{}", "docs/../docs/hr"])
def test_a_file_replaces_all_that_it_gave_by_any_path(empty_index, name, before, after, left, path):
    write({f"docs/hr/{name}": before})
    Path("link").symlink_to("docs/hr")
    empty_index.add_files("docs")
    write({f"docs/hr/{name}": after})
    empty_index.add_files(path.format(name))
    assert sorted(stored(empty_index).values()) == left


def test_an_export_of_increments_is_refused(empty_index):
    write({"export.csv": rows(*((n, "Monday") for n in range(30)))})
    empty_index.add_files("export.csv")
    write({"export.csv": rows((30, "Tuesday"))})
    with pytest.raises(IterError, match="lacks 30 of the 30"):
        empty_index.add_files("export.csv")
    assert len(empty_index) == 30
    assert empty_index.add_files("export.csv", prune=True).removed == 30


def test_a_record_named_like_a_piece_is_refused_before_any_write(empty_index):
    many = [{"id": n, "text": "New"} for n in range(600)]
    empty_index.add([{"id": "faq", "text": LONG}], split=True)
    write({"a.csv": rows(*((n, "New") for n in range(600)), ("faq#2", "Mine"))})
    with pytest.raises(IterError, match="another id"):
        empty_index.add_files("a.csv", replace=True)
    with pytest.raises(IterError, match="another id"):
        empty_index.add([*many, {"id": "faq#2", "text": "Mine"}])
    assert stored(empty_index) == {"faq": LONG}


FOLDERS = st.sampled_from(["x", "y"])
FILES = st.sampled_from(["readme.md", "sub/readme.md", "a.csv", "b.csv"])
TENANTS = st.sampled_from("ab")


class Imports(RuleBasedStateMachine):
    """The model holds, for each tenant and file, the texts that its latest import gave."""

    def __init__(self, place):
        super().__init__()
        self.top = Path(tempfile.mkdtemp()).resolve()
        self.index = Index.create(place, SMALL_MODEL, tenant_field="tenant")
        self.numbers = count()
        self.roots = {name: self.top / name / "docs" for name in "xy"}
        self.on_disk, self.model = {}, {}
        for name in self.roots:
            for file in ("readme.md", "a.csv"):
                self.edit(name, file, [1, 2])

    def teardown(self):
        self.index.close()
        shutil.rmtree(self.top)

    @rule(folder=FOLDERS, file=FILES, keys=st.lists(st.integers(1, 3), unique=True))
    def edit(self, folder, file, keys):
        path = self.roots[folder] / file
        texts = [f"Text {next(self.numbers)}" for _ in (keys if ".csv" in file else keys[:1])]
        write({path: rows(*zip(keys, texts, strict=True)) if ".csv" in file else "".join(texts)})
        self.on_disk[path] = texts

    @rule(folder=FOLDERS, file=FILES)
    def remove(self, folder, file):
        (path := self.roots[folder] / file).unlink(missing_ok=True)
        self.on_disk.pop(path, None)

    @rule(folder=FOLDERS, tenant=TENANTS, prune=st.booleans())
    def import_a_folder(self, folder, tenant, prune):
        self.import_folder(folder, tenant, prune)

    def import_folder(self, folder, tenant, prune):
        """Whether the import was taken."""
        root = self.roots[folder]
        files = {path: texts for path, texts in self.on_disk.items() if root in path.parents}
        try:
            self.index.add_files(root, metadata={"tenant": tenant}, prune=prune)
        except IterError as error:
            has_rival = any(t == tenant and root not in p.parents for t, p in self.model)
            assert has_rival if "has the id" in str(error) else not any(files.values())  # noqa: PT017
            return False
        for key in list(self.model) if prune else ():
            if key[0] == tenant and root in key[1].parents:
                del self.model[key]
        self.model |= {(tenant, path): texts for path, texts in files.items()}
        return True

    @rule(folder=FOLDERS, file=FILES, tenant=TENANTS)
    def import_file(self, folder, file, tenant):
        path = self.roots[folder] / file
        with suppress(IterError):  # the invariant shows that a refusal changes nothing
            self.index.add_files(path, metadata={"tenant": tenant})
            self.model[tenant, path] = self.on_disk[path]

    @rule(folder=FOLDERS, tenant=TENANTS, leaves_mount_point=st.booleans())
    def vanish_and_prune(self, folder, tenant, leaves_mount_point):
        away = (root := self.roots[folder]).rename(self.top / "away")
        if leaves_mount_point:
            root.mkdir()
        with suppress(IterError):
            self.index.add_files(root, metadata={"tenant": tenant}, prune=True)
        other = "y" if folder == "x" else "x"
        self.import_folder(other, tenant, prune=True)
        shutil.rmtree(root, ignore_errors=True)
        away.rename(root)

    @rule(folder=FOLDERS)
    def move(self, folder):
        old = self.roots[folder]
        files = {path: texts for path, texts in self.on_disk.items() if old in path.parents}
        self.delete(folder, "b")
        if not files or not all(files.values()) or not self.import_folder(folder, "a", True):
            return
        new = self.roots[folder] = self.top / f"moved{next(self.numbers)}" / "docs"
        old.parent.rename(new.parent)
        for path, texts in files.items():
            del self.on_disk[path], self.model["a", path]
            self.on_disk[new / path.relative_to(old)] = texts
        assert self.import_folder(folder, "a", prune=False)

    @rule(folder=FOLDERS, tenant=TENANTS)
    def delete(self, folder, tenant):
        root = self.roots[folder]
        self.index.delete(path=root, filter={"tenant": tenant})
        for key in [key for key in self.model if key[0] == tenant and root in key[1].parents]:
            del self.model[key]

    @invariant()
    def holds_what_the_model_does(self):
        found = sorted(
            (passage.metadata["tenant"], Path(one["file"]), passage.text)
            for one in self.index.ls()
            for passage in [self.index.get(one["id"])]
        )
        assert found == sorted((*key, text) for key, texts in self.model.items() for text in texts)


@pytest.mark.slow
def test_any_order_of_imports_loses_nothing(new_place):
    chosen = settings(derandomize=True, max_examples=25, stateful_step_count=25, deadline=None)
    run_state_machine_as_test(lambda: Imports(new_place()), settings=chosen)
