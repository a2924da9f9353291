"""What the benchmarks share."""

import argparse
import sys
from pathlib import Path

import numpy as np

from iter_plugins.cli.index import add_with_progress
from iter_plugins.encoders.profiles import SMALL_MODEL
from iter_plugins.evaluation.metrics import evidence_recall
from iter_plugins.index.engines import has_index
from iter_plugins.index.opening import open_or_create

# Some scripts use the tests' servers and scripted models.
sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))


def parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("data", type=Path, help="A folder with corpus.jsonl and its queries.")
    arguments.add_argument("--index", type=Path, help="Keep the index here for the next time.")
    return arguments


def index_for(arguments, split=None):
    """A kept index keeps its model, which is how to measure another one."""
    is_kept = arguments.index and has_index(arguments.index)
    with open_or_create(arguments.index, "auto" if is_kept else SMALL_MODEL) as index:
        add_with_progress(index, [arguments.data / "corpus.jsonl"], split=split, replace=True)
    return index


def mean_recall(runs, results):
    recalls = [
        evidence_recall(run.evidence, [i for ids in found for i in ids])
        for run, found in zip(runs, results, strict=True)
    ]
    return sum(recalls) / len(recalls)


def stored(index):
    """An index's passages and vectors, so that a peer need not encode the corpus again."""
    with index.backend.snapshot() as database:
        passages = [passage for _, passage in database.passages_after(0)]
        rows, vectors = database.vectors(database.all_rows().tolist())
    return passages, vectors[np.unique(rows, return_index=True)[1]]


def langchain_faiss(index, k=3):
    from langchain_community.vectorstores import FAISS
    from langchain_huggingface import HuggingFaceEmbeddings

    passages, vectors = stored(index)
    return FAISS.from_embeddings(
        zip([p.titled_text for p in passages], vectors, strict=True),
        HuggingFaceEmbeddings(model_name=index.model),
        ids=[p.id for p in passages],
    ).as_retriever(search_kwargs={"k": k})


def llama_index_store(index, k=3):
    import faiss
    from llama_index.core import StorageContext, VectorStoreIndex
    from llama_index.core.schema import TextNode
    from llama_index.embeddings.huggingface import HuggingFaceEmbedding
    from llama_index.vector_stores.faiss import FaissVectorStore

    passages, vectors = stored(index)
    nodes = [
        TextNode(id_=p.id, text=p.titled_text, embedding=vector.tolist())
        for p, vector in zip(passages, vectors, strict=True)
    ]
    store = FaissVectorStore(faiss.IndexFlatIP(vectors.shape[1]))
    return VectorStoreIndex(
        nodes,
        storage_context=StorageContext.from_defaults(vector_store=store),
        embed_model=HuggingFaceEmbedding(index.model),
    ).as_retriever(similarity_top_k=k)
