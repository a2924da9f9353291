"""What a cluster may answer on a bad day, from a stand-in on loopback."""

import pytest
from loopback import serving

from iter_plugins import Index, IterError
from iter_plugins.index.opensearch import client as requests
from iter_plugins.index.opensearch.address import Address

WHOLE = {"hits": {"hits": []}, "_shards": {"total": 2, "successful": 2}}


@pytest.fixture(autouse=True)
def _short_patience(monkeypatch):
    monkeypatch.setattr(requests, "PATIENCE_SECONDS", 0.5)


def client_of(url):
    return requests.Client(Address.of(f"opensearch+{url}"), None)


@pytest.mark.parametrize(
    "fault",
    [
        (200, WHOLE | {"timed_out": True}),
        (200, WHOLE | {"_shards": {"total": 2, "successful": 1}}),
        (429, {"error": "rejected"}),
        (503, {"error": "no shard"}),
    ],
)
def test_a_partial_reply_is_asked_for_again_or_raised(fault):
    replies = [fault, fault, (200, WHOLE)]
    with serving(lambda *_: replies.pop(0) if replies else fault) as url:
        assert client_of(url).search("kb", {}) == WHOLE
        with pytest.raises(IterError, match="no whole answer"):
            client_of(url).search("kb", {})


def test_only_the_rejected_actions_of_a_bulk_are_sent_again():
    statuses = [[201, 429], [201], [400, 201]]
    sent = []

    def answer(lines, headers):
        lines = lines if isinstance(lines, list) else [lines]
        sent.append([line["delete"]["_id"] for line in lines])
        outcomes = [{"status": s} | ({"error": "no"} if s > 299 else {}) for s in statuses.pop(0)]
        return 200, {"items": [{"delete": outcome} for outcome in outcomes]}

    actions = [[{"delete": {"_id": name}}] for name in "ab"]
    with serving(answer) as url:
        client_of(url).bulk("kb", actions)
        with pytest.raises(IterError, match="refused"):
            client_of(url).bulk("kb", actions)
    assert sent == [["a", "b"], ["b"], ["a", "b"]]


def test_credentials_come_from_the_environment_and_are_never_shown(monkeypatch):
    monkeypatch.setenv("OPENSEARCH_USERNAME", "reader")
    monkeypatch.setenv("OPENSEARCH_PASSWORD", "s3cret")
    given = []

    def answer(body, headers):
        given.append(headers["Authorization"])
        return 401, {"error": "Unauthorized"}

    with serving(answer) as url, pytest.raises(IterError, match="OPENSEARCH_USERNAME") as refusal:
        client_of(url).search("kb", {})
    assert given == ["Basic cmVhZGVyOnMzY3JldA=="]
    with pytest.raises(IterError, match="cannot hold a password") as in_address:
        Index.open("opensearch+https://reader:s3cret@127.0.0.1:1/kb")
    assert "s3cret" not in f"{refusal.value} {in_address.value}"
    with pytest.raises(IterError, match="unencrypted"):
        Address.of("opensearch+http://cluster.invalid/kb").client_options({})
    assert Address.of("opensearch+https://cluster.invalid/kb").client_options({})["verify_certs"]
