"""Writes keep to their tenant, and what a filter hides does not act on a search."""

import json

import pytest
from conftest import CORPUS, SMALL_MODEL, ids

from iter_plugins import Index, IterError, Searcher


def texts(index, tenant, field="tenant"):
    return sorted(index.get(one["id"]).text for one in index.ls(filter={field: tenant}))


def upload(index, path, tenant, text, **options):
    path.write_text(text)
    return index.add_files(path.parent, metadata={"tenant": tenant}, **options)


@pytest.fixture
def faq(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in" / "faq.csv"


@pytest.mark.parametrize("name", ["faq.csv", "faq.md"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_no_import_replaces_or_prunes_another_tenants_passages(cli, empty_index, faq, name):
    faq = faq.with_name(name)
    upload(empty_index, faq, "a", "id,text\n1,Of a")
    faq.write_text("id,text\n1,Of b")
    cli(
        "index",
        faq.parent,
        "--index",
        empty_index.path,
        "--tenant-field",
        "tenant",
        "--metadata",
        '{"tenant": "b"}',
        "--prune",
    )
    assert [texts(empty_index, one)[0][-4:] for one in "ab"] == ["Of a", "Of b"]
    assert upload(empty_index, faq, "b", "id,text\n1,Of b", prune=True).unchanged == 1
    empty_index.delete(filter={"tenant": "a"})
    assert upload(empty_index, faq, "b", "id,text\n1,New").replaced == 1
    upload(empty_index, faq, "a", "id,text\n1,Back")
    faq.unlink()
    assert upload(empty_index, faq.with_name("other.md"), "b", "Other", prune=True).removed == 1
    assert (len(empty_index) - 1, texts(empty_index, "a")[0][-4:]) == (1, "Back")


def test_add_keeps_tenants_apart_within_one_call(new_place):
    index = Index.create(new_place(), SMALL_MODEL, tenant_field="org.id")
    index.add(
        [{"id": "1", "text": f"Of {one}", "org": {"id": one}} for one in (7, 8)]
        + [{"id": "1", "text": "Of none"}]
    )
    index.add([{"id": "1", "text": "New", "org.id": "8"}])
    assert [texts(index, one, "org.id") for one in (7, 8)] == [["Of 7"], ["New"]]
    assert len(index) == 3
    with pytest.raises(IterError, match=r"apart by 'org\.id'"):
        Index.open(index.path, tenant_field="team")


@pytest.mark.parametrize("name", ["faq.csv", "other.csv"])
def test_without_the_field_another_value_is_refused_before_any_write(empty_index, faq, name):
    upload(empty_index, faq, "a", "id,text\n1,Of a")
    (path := faq.with_name(name)).write_text("id,text\n1,Of b")
    with pytest.raises(IterError, match="tenant_field="):
        empty_index.add_files(path, metadata={"tenant": "b"})
    assert empty_index.get("1").text == "Of a"
    empty_index.add_files(path, metadata={"tenant": "b"}, replace=True)
    assert (len(empty_index), empty_index.get("1").text) == (1, "Of b")


def test_a_tenant_deletes_its_record_by_the_id_that_it_gave(new_place):
    index = Index.create(new_place(), SMALL_MODEL, tenant_field="tenant")
    index.add([{"id": "1", "text": f"Of {one}", "tenant": one} for one in "ab"])
    assert index.delete(["1"], filter={"tenant": "b"}) == 1
    assert [one["id"] for one in index.ls()] == ["1"]


@pytest.mark.parametrize("given", [{"org.tenant": "a"}, {"org": {"tenant": "a"}}])
@pytest.mark.parametrize(
    "claim",
    [
        {"org.tenant": "b"},
        {"org": {"tenant": ["b"]}},
        {"org": [{"tenant": "b"}]},
        {"": {"org.tenant": "b"}},
        {"metadata": {"org.tenant": "b"}},
    ],
)
def test_a_file_cannot_claim_a_tenant(empty_index, tmp_path, given, claim):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"text": "Mine", **claim}))
    empty_index.add_files(path, metadata=given)
    assert [texts(empty_index, one, "org.tenant") for one in "ab"] == [["Mine"], []]
    with pytest.raises(IterError, match="cannot choose its tenant"):
        Index.open(empty_index.path, tenant_field="org.tenant").add_files(path)


def test_a_whole_document_is_given_as_far_as_the_filter_allows(empty_index):
    prose = [one["text"] for one in CORPUS]
    text = f"## Leave\n\n{prose[0]} {prose[1]}\n\n## Salaries\n\n{prose[2]} {prose[3]}"
    empty_index.add([{"id": "hr", "text": text}], split=True)
    session = Searcher(empty_index, filter={"section": {"$ne": "Salaries"}}).session("Pay?")
    for given in (session.visit("hr").text, session.tools()[1]("hr")):
        assert CORPUS[0]["text"] in given
        assert "Salaries" not in given
    with pytest.raises(IterError, match="no document"):
        Searcher(empty_index, filter={"section": {"$nin": ["Leave", "Salaries"]}}).session(
            ""
        ).visit("hr")


def test_another_tenants_titles_leave_the_link_signal_on(empty_index):
    own = [*CORPUS, {"id": "from", "title": "Minutes", "text": "The quay is leased to Zorvath."}]
    own.append({"id": "to", "title": "Zorvath", "text": "A firm that repairs cranes."})
    empty_index.add([{**one, "tenant": "a"} for one in own])

    def link():
        with Searcher(empty_index, 30, filter={"tenant": "a"}, repeats="show").session(
            "Who?"
        ) as run:
            assert ids(run.search("who leases the quay").hits)[0] == "from"
            return next(hit for hit in run.search("cranes").hits if hit.id == "to").signals[
                "link_from_given"
            ]

    alone = link()
    empty_index.add(
        [{"id": n, "title": "Zorvath", "text": f"Note {n}", "tenant": "b"} for n in range(200)]
    )
    assert link() > 0.7 * alone > 0


@pytest.mark.parametrize(
    "secret", ["Layoffs in May.", "**Layoffs in May**", "Layoffs in:", "", "### Plan\n\nLayoffs."]
)
@pytest.mark.parametrize("rule", ["Leave", {"$ne": "Secret"}])
def test_a_filter_on_section_shows_no_other_sections_text(empty_index, secret, rule):
    text = f"## Leave\n\nThirty days.\n\n## Secret\n\n{secret}\n\n## Lunch\n\nAt noon.\n\n## Secret"
    empty_index.add([{"id": "hr", "text": text}], split=True)
    search, read, find = (
        Searcher(empty_index, filter={"section": rule}).session("").tools(find=True)
    )
    for reply in (search("leave lunch"), read("hr"), find(".")):
        assert "Thirty days" in reply
        assert "Layoffs" not in reply
        assert "Secret" not in reply


def test_a_piece_of_several_sections_refuses_a_filter_on_section(empty_index):
    text = "## Leave\n\nThirty days.\n\n## Secret\n\nLayoffs."
    empty_index.add([{"id": "hr", "text": text}], split=True, splitter=lambda text: [text])
    session = Searcher(empty_index, filter={"section": "Leave"}).session("")
    for call in (session.search, session.visit):
        with pytest.raises(IterError, match="several sections"):
            call("hr")
