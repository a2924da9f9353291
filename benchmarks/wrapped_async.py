"""200 searches at once of an async store that takes 0.2 s, wrapped and unwrapped."""

import asyncio
import statistics
import time

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.vectorstores import InMemoryVectorStore

from iter_plugins.demo.material import passages
from iter_plugins.langchain import IterRetriever

DOCUMENTS = [Document(p["text"], id=p["id"]) for p in passages()]


class SlowRetriever(BaseRetriever):
    k: int = 4

    def _get_relevant_documents(self, query, *, run_manager):
        raise NotImplementedError

    async def _aget_relevant_documents(self, query, *, run_manager):
        await asyncio.sleep(0.2)
        return DOCUMENTS[: self.k]


class SlowStore(InMemoryVectorStore):
    async def asimilarity_search(self, query, k=4, **_):
        await asyncio.sleep(0.2)
        return DOCUMENTS[:k]


async def seconds(retriever):
    start = time.perf_counter()
    await asyncio.gather(*(retriever.ainvoke(f"bridge {n}") for n in range(200)))
    return time.perf_counter() - start


async def main():
    stores = {"A retriever": SlowRetriever(), "A vector store": SlowStore(None).as_retriever()}
    alone = {
        name: statistics.median([await seconds(s) for _ in range(5)]) for name, s in stores.items()
    }
    for name, store in stores.items():
        wrapped = IterRetriever.wrap(store)
        ours = statistics.median([await seconds(wrapped) for _ in range(5)])
        print(f"{name}: {ours:.2f} s against {alone[name]:.2f} s, {ours / alone[name]:.2f} x")


asyncio.run(main())
