"""A stand-in for the web on loopback, which speaks Tavily's protocol to its real client."""

import re
from contextlib import contextmanager
from dataclasses import dataclass, field

from loopback import serving
from tavily import AsyncTavilyClient, TavilyClient

from iter_plugins.demo.material import passages


def url_of(passage_id):
    return f"https://example.org/{passage_id}"


def pages_for(query, count):
    """The pages with the most words of the query."""
    words = set(re.findall(r"\w+", query.lower()))

    def score(passage):
        return len(words & set(re.findall(r"\w+", f"{passage['title']} {passage['text']}".lower())))

    return [
        {
            "url": url_of(passage["id"]),
            "title": passage["title"],
            "content": passage["text"][:60],
            "raw_content": passage["text"],
            "score": score(passage),
        }
        for passage in sorted(passages(), key=score, reverse=True)[:count]
    ]


@dataclass
class Web:
    address: str = ""
    requests: list = field(default_factory=list)

    def client(self):
        return TavilyClient("tvly-test", api_base_url=self.address)

    def async_client(self):
        return AsyncTavilyClient("tvly-test", api_base_url=self.address)

    @property
    def results_paid_for(self):
        return sum(request.get("max_results", 5) for request in self.requests)

    def answer(self, body, headers):
        self.requests.append(body)
        results = pages_for(body["query"], body.get("max_results", 5))
        return 200, {"query": body["query"], "results": results, "response_time": 0.1}


@contextmanager
def web_on_loopback():
    web = Web()
    with serving(web.answer) as web.address:
        yield web
