import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from conftest import CORPUS, ids
from matplotlib.figure import Figure

from iter_plugins import IterError, Passage, Searcher
from iter_plugins.ingest.files import Fields, read_records
from iter_plugins.langchain import IterRetriever

EXPECTED = [
    Passage(id="1", title="Café", text="дж, и; я", metadata={"year": 2024}),
    Passage(id="2", title="007", text='He said "no"', metadata={"year": 1999}),
]
ROWS = [{"_id": int(p.id), "title": p.title, "contents": p.text, **p.metadata} for p in EXPECTED]
JSONL = "\n".join(map(json.dumps, ROWS))
CSV = 'id,title,text,year\n1,Café,"дж, и; я",2024\n2,007,"He said ""no""",1999\n'
SAVED = {
    "a.jsonl": JSONL,
    "windows.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "a.jsonl.gz": JSONL,
    "a.json": json.dumps(ROWS),
    "wrapped.json": json.dumps({"data": ROWS}),
    "a.csv": CSV,
    "excel.csv": '\ufeffMy export;;;\r\n\r\nID;Title;Text;year\r\n1;Café;"дж, и; я";2024\r\n'
    ';;;\r\n2;007;"He said ""no""";1999\r\n',
    "a.tsv": 'docid\ttitle\tcontent\tyear\n1\tCafé\tдж, и; я\t2024\n2\t007\tHe said "no"\t1999',
}
LONG = "\n\n".join(p["text"] for p in CORPUS)


def passages_in(path, **fields):
    return [record.passage for record in read_records([path], Fields(**fields))]


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    data = SAVED[name].encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert passages_in(tmp_path / name) == EXPECTED


def test_parquet_with_fields_of_other_names(tmp_path):
    rows = [{"key": p.id, "head": p.title, "body": p.text, **p.metadata} for p in EXPECTED]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert passages_in(tmp_path / "a.parquet", id="key", text="Body", title="head") == EXPECTED


def test_documents(tmp_path):
    folder = tmp_path / "docs"
    folder.mkdir()
    (folder / "a.md").write_text("# Falcons\n\nThey hover.")
    (folder / "b.html").write_text(
        "<title>T</title><script>x</script><p>O<span>ne</span>\n&amp;<p>two"
    )
    figure = Figure()
    figure.text(0, 0.5, "Printed words")
    figure.savefig(folder / "c.pdf")
    (folder / "d.png").write_bytes(b"")
    assert [(p.id, p.title, p.text) for p in passages_in(folder)] == [
        ("docs/a.md", "Falcons", "# Falcons\n\nThey hover."),
        ("docs/b.html", "T", "One &\n\ntwo"),
        ("docs/c.pdf", "c", "Printed words"),
    ]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", CSV.encode("cp1251", "replace"), "not UTF-8.*--encoding"),
        ("a.csv", b"id,body\n1,x", "--text-field"),
        ("a.csv", b"id,text\n1,x,y", "line 2: more cells"),
        ("a.csv", b'id,text\n1,"x\n2,y', "quotes"),
        ("a.csv", b"id,text\n1,x\n1,y", "line 3: the id '1' is already used"),
        ("a.json", JSONL.encode(), "name it .jsonl"),
        ("a.jsonl", b"x" * 16_000_001, "line 1: longer than the limit"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "Cannot read"),
        ("a.pdf", b"%PDF-", "not a readable PDF"),
        ("a.docx", b"", "not a readable Word"),
        ("a.png", b"", "known kinds"),
        ("a.jsonl", b"", "no text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_explained_and_stores_nothing(empty_index, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(IterError, match=message):
        empty_index.add_files(tmp_path / name)
    assert len(empty_index) == 0


def test_a_long_document_is_split_to_fit_and_reads_back_whole(empty_index, encoder, tmp_path):
    (tmp_path / "long.txt").write_text(LONG)
    empty_index.add_files(tmp_path / "long.txt")
    pieces = Searcher(empty_index).search("tramway").hits
    assert len(pieces) > 2
    assert "four lines" in pieces[0].text
    for piece in pieces:
        assert encoder.tokens.count(piece.text) <= 256
        assert LONG[piece.metadata["start_index"] :].startswith(piece.text)
        assert piece.text.strip().endswith(".")
    read = IterRetriever(empty_index).get_tools(page_tokens=330)[1].invoke
    assert "whose docid is long.txt" in read({"docid": pieces[0].id})
    assert "Page 1 of 2" in read({"docid": "long.txt"})
    assert "renewed in 2015" in read({"docid": "long.txt", "page": 2})
    assert empty_index.get("long.txt").text == LONG


def test_a_record_with_an_id_is_split_only_on_request(empty_index):
    empty_index.add([{"id": "a", "text": LONG}])
    assert len(empty_index) == 1
    empty_index.add([{"id": "a", "text": LONG}], split=True)
    assert len(empty_index) > 2
    empty_index.add([{"id": "a", "text": "Short now."}], split=True)
    assert len(empty_index) == 1


def test_indexing_a_folder_again(cli, empty_index, tmp_path):
    folder = tmp_path / "docs"
    folder.mkdir()
    for name, text in {"a": LONG, "b": "Stays.", "c": "Goes."}.items():
        (folder / f"{name}.txt").write_text(text)
    empty_index.add([{"id": "mine", "text": "Added by hand."}])
    empty_index.add_files(folder)
    (folder / "a.txt").write_text(LONG + " More.")
    (folder / "c.txt").unlink()
    report = cli("index", folder, "--index", empty_index.path, "--prune", "--json")
    assert (report["encoded"], report["removed"]) == (1, 1)
    assert [bool(empty_index.get(i)) for i in ("mine", "docs/b.txt", "docs/c.txt")] == [1, 1, 0]


def test_vectors_are_imported(empty_index, encoder, tmp_path):
    (tmp_path / "a.jsonl").write_text(JSONL)
    np.save(tmp_path / "v.npy", 3 * encoder.encode_passages(["tram", "falcon"]))
    assert empty_index.add_files(tmp_path / "a.jsonl", vectors=tmp_path / "v.npy").encoded == 0
    hits = Searcher(empty_index, lexical_weight=0).search("falcon").hits
    assert (ids(hits), hits[0].score) == (["2", "1"], pytest.approx(1, abs=1e-3))
    with pytest.raises(IterError, match=r"\(2, 384\)"):
        empty_index.add_files(tmp_path / "a.jsonl", vectors=np.ones((3, 384)))


def test_numbers_as_spreadsheets_write_them(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("title;text;a;b;c;d\nA title alone;;1,5;1.5E+03;1,234;1e5\n")
    with pytest.warns(UserWarning, match="decimals or for thousands"):
        [record] = read_records([path])
    assert record.passage.text == ""
    assert record.passage.metadata == {"a": 1.5, "b": 1500, "c": "1,234", "d": "1e5"}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_folders_of_one_name_are_both_kept_and_a_moved_one_replaces_itself(empty_index, tmp_path):
    for team in ("sales", "ops"):
        empty_index.add_files(write(tmp_path / team / "docs/readme.md", f"Of {team}.").parent)
    (tmp_path / "sales").rename(tmp_path / "moved")
    empty_index.add_files(tmp_path / "moved/docs", tmp_path / "ops/docs")
    assert len(empty_index) == 2
    assert empty_index.get("docs/readme.md").text == "Of sales."
    assert empty_index.get("ops/docs/readme.md").text == "Of ops."


def test_a_record_cannot_take_the_id_of_a_piece(empty_index):
    empty_index.add([{"id": "faq", "text": LONG}], split=True)
    with pytest.raises(IterError, match="another id"):
        empty_index.add([{"id": "faq#2", "text": "Mine."}])
    assert empty_index.get("faq").text == LONG


def test_a_failed_start_leaves_the_users_empty_folder(tmp_path, index):
    with pytest.raises(TypeError, match="contxt_weight"):
        IterRetriever.from_documents([], path=tmp_path, model=index.model, contxt_weight=0)
    assert list(tmp_path.iterdir()) == []


def test_bad_files_are_skipped_named_and_never_pruned(cli, empty_index, tmp_path):
    folder = write(tmp_path / "docs/good.md", "Fine.").parent
    write(folder / "a.json", '[{"id": "old", "text": "Was fine."}]')
    empty_index.add_files(folder)
    write(folder / "a.json", '[{"id": "old", "text": "Was')
    write(folder / "b\x1b[2J.pdf", "%PDF-")
    write(folder / "c.csv", "id,text\n1,\n2,Kept.")
    command = ("index", folder, "--index", empty_index.path, "--on-error", "skip", "--prune")
    skipped = cli(*command, "--metadata", '{"tenant": "a"}', "--json")["skipped"]
    assert [one["path"].rpartition(".")[2] for one in skipped] == ["json", "pdf", "csv"]
    assert "line 2" in skipped[2]["cause"]
    assert empty_index.get("old")
    assert empty_index.get("2").metadata == {"tenant": "a"}
    assert "\x1b" not in cli(*command, "--replace")


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"code": {"$ne": "42"}}, ["b"]),
        ({"secret": {"$ne": True}}, ["b"]),
        ({"version": "1.10"}, ["a"]),
        ({"version": {"$ne": "1.1"}}, ["a"]),
        ({"price": {"$gt": 1000}}, ["a"]),
        ({"fee": {"$gt": 1000}}, ["a"]),
        ({"day": {"$gt": "2024-01-15"}}, "'day'"),
        ({"due": {"$gt": "2024-01-15"}}, "'due'"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*stay text")
def test_filters_on_cells(empty_index, tmp_path, rule, expected):
    rows = 'a,x,42,true,1.10,"1,200.5",31/01/2024,$1 200,5 May 2023\n'
    rows += "b,y,7,false,1.1,9,01/01/2024,$9,"
    path = write(tmp_path / "a.csv", f"id,text,code,secret,version,price,day,fee,due\n{rows}")
    empty_index.add_files(path)
    if isinstance(expected, str):
        with pytest.raises(IterError, match=expected):
            Searcher(empty_index, filter=rule).search("x")
    else:
        assert ids(Searcher(empty_index, filter=rule).search("x").hits) == expected


@pytest.mark.parametrize("kind", ["txt", "md", "rst", "html", "py", "csv", "jsonl", "json"])
@pytest.mark.parametrize(
    ("saved_as", "named"),
    [("utf-16", None), ("utf-32", None), ("cp1252", "cp1252"), ("utf-8-sig", "cp1252")],
)
def test_text_in_other_encodings(empty_index, tmp_path, kind, saved_as, named):
    text = "Café costs €5"
    forms = {
        "csv": f"text\n{text}",
        "jsonl": f'{{"text": "{text}"}}',
        "json": f'[{{"text": "{text}"}}]',
    }
    (folder := tmp_path / "docs").mkdir()
    (folder / f"a.{kind}").write_bytes(forms.get(kind, text).encode(saved_as))
    empty_index.add_files(folder, code=True, encoding=named)
    assert [empty_index.get(one["id"]).text for one in empty_index.ls()] == [text]


def test_an_unknown_encoding_and_a_key_in_utf_16(empty_index, tmp_path):
    folder = write(tmp_path / "docs/a.md", "Fine.").parent
    (folder / "b.txt").write_bytes(f"-----BEGIN PRIVATE KEY-----\n{'MIIE' * 20}".encode("utf-16"))
    with pytest.raises(IterError, match="Unknown encoding"):
        empty_index.add_files(folder, encoding="hex")
    assert "secret" in empty_index.add_files(folder).skipped[0].cause


@pytest.mark.parametrize("fields", [{}, {"id_field": "id"}])
def test_rows_of_units_and_totals_do_not_refuse_a_table(empty_index, tmp_path, fields):
    path = write(tmp_path / "a.csv", "id,text,kg\n,,(kg)\n1,Bolts,2\n2,Nuts,3\nTotal,,5")
    changes = empty_index.add_files(path, **fields)
    assert [one["id"] for one in empty_index.ls()] == ["1", "2"]
    assert ["line 2" in one.cause or "line 5" in one.cause for one in changes.skipped] == [1, 1]


@pytest.mark.parametrize(
    ("block", "is_read"),
    [
        ("title: Plan: layoffs\naudience: internal\n---", True),
        (f"audience: [internal, {', '.join(f'group{n}' for n in range(400))}]\n---\t", True),
        ("title: [Plan\naudience: internal\n---", False),
        ("title: Plan\n\taudience: internal\n---", False),
        ("audience: internal\naudience: public\n---", False),
        ("audience: internal\n--", False),
        ("audience:internal\n---", True),
        ("by: @ann\ntitle: {{ name }}\naudience: internal # see: the wiki\n---", True),
        ("\ntitle: [Plan\naudience: internal\n---", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_front_matter_never_loses_its_fields(empty_index, tmp_path, block, is_read):
    folder = write(tmp_path / "docs/plan.md", f"---\n{block}\nLayoffs in May.").parent
    write(folder / "rules.md", "---\nProse between rules.\n---\nLayoffs are rare.")
    skipped = empty_index.add_files(folder).skipped
    public = Searcher(empty_index, filter={"audience": {"$ne": "internal"}})
    assert {hit.document_id for hit in public.search("layoffs").hits} == {"docs/rules.md"}
    assert bool(empty_index.get("docs/plan.md")) == is_read
    assert is_read or "front matter" in skipped[0].cause


def test_the_pieces_of_the_longest_id_can_be_opened(empty_index):
    empty_index.add([{"id": "x" * 1_000, "text": LONG}], split=True)
    assert Searcher(empty_index).session("").visit("x" * 1_000 + "#2").text in LONG
