"""Which FAISS structure serves how many vectors."""

from __future__ import annotations

import math
from typing import Any

import faiss

from iter_plugins.core.processes import in_forked_child
from iter_plugins.core.vectors import Vectors

# Past this, a scan of float32 vectors also pushes the encoder out of the CPU's cache.
_COMPRESSED_FROM = 10_000
_IVF_FROM = 300_000
_GPU_FLOATS = 2_000_000_000
_FEWEST_TO_TRAIN_ON = 256
# The scan adds up its 4-bit codes in 16 bits, so more of them could overflow.
_MOST_CODES = 512
_SCANNED = 120_000

# A forked child would wait for ever for the OpenMP threads of its parent.
in_forked_child(faiss, lambda _: faiss.omp_set_num_threads(1))


def has_gpu() -> bool:
    # On Apple silicon, a build without the GPU classes can report one.
    return hasattr(faiss, "GpuMultipleClonerOptions") and bool(faiss.get_num_gpus())


def structure_for(count: int, dimension: int, wanted: str) -> str:
    if count < _FEWEST_TO_TRAIN_ON:
        return "exact"
    if wanted != "auto":
        return wanted
    if count < _COMPRESSED_FROM or (has_gpu() and count * dimension <= _GPU_FLOATS):
        return "exact"
    return "compressed" if count < _IVF_FROM else "ivf"


def padded_dimension(dimension: int) -> int:
    width = _code_width(dimension)
    return math.ceil(dimension / width) * width


def sample_size(structure: str, count: int) -> int:
    return {"exact": 0, "compressed": 4_096, "ivf": max(4_096, 40 * _lists(count))}[structure]


def trained(structure: str, count: int, dimension: int, sample: Vectors) -> Any:
    """An empty FAISS index that takes rows as ids. `sample` is padded already."""
    codes = f"PQ{math.ceil(dimension / _code_width(dimension))}x4fs"
    recipe = {"exact": "Flat", "compressed": codes, "ivf": f"IVF{_lists(count)},{codes}"}[structure]
    index = faiss.index_factory(padded_dimension(dimension), recipe, faiss.METRIC_INNER_PRODUCT)
    if structure != "exact":
        index.train(sample)
    elif has_gpu():
        options = faiss.GpuMultipleClonerOptions()
        options.useFloat16 = True
        index = faiss.index_cpu_to_all_gpus(index, options, ngpu=1)
    return faiss.IndexIDMap(index)


def nearest(index: Any, query: Vectors, count: int, widening: float) -> Any:
    """On one thread: OpenMP's others would go on spinning, and slow the next query's encoding."""
    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        return index.search(query, count, params=_search_options(index, widening))[1][0]
    finally:
        faiss.omp_set_num_threads(threads)


def _search_options(index: Any, widening: float) -> Any:
    """For IVF, enough lists to scan about as many codes as a small index would."""
    ivf = faiss.try_extract_index_ivf(index)
    if ivf is None:
        return None
    share = max(_SCANNED / max(index.ntotal, 1), 1 / 32) * widening
    return faiss.SearchParametersIVF(nprobe=min(ivf.nlist, math.ceil(ivf.nlist * share)))


def _code_width(dimension: int) -> int:
    """Dimensions to a code. Long vectors keep their recall with coarser codes, and scan faster."""
    return max(2 if dimension < 1024 else 4, math.ceil(dimension / _MOST_CODES))


def _lists(count: int) -> int:
    return max(1, min(math.isqrt(count), count // 40))
