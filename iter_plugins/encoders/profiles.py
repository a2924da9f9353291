"""Built-in profiles, and the profile of a model that has none."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from iter_plugins.core.profile import Profile

PROFILE_FILE = "iter_profile.json"
SMALL_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ITER_MODEL = "ielabgroup/ITER-Qwen3-Embedding-0.6B"

_INSTRUCT = "Instruct: {instruction}\nQuery:"
_QWEN = Profile(query_prefix=_INSTRUCT, pooling="lasttoken", query_tokens=8192)
_AS_EVALUATED = {"repeats": "show", "context_weight": 0.0, "lexical_weight": 0.0}

_PACKAGING = re.compile(r"(?:[-.](?:gguf|latest|b?fp?(?:16|32)|i?q\d\w*))+$", re.IGNORECASE)

# Matched against the last part of the name, so that a local copy or a mirror is recognised.
_BUILT_IN = {
    r"ITER-Qwen3-Embedding-[\d.]+B": _QWEN.changed(
        query_format="history+reasoning", query_prefix=_INSTRUCT + " ", **_AS_EVALUATED
    ),
    r"AgentIR-[\d.]+B": _QWEN.changed(
        query_format="reasoning", passage_tokens=4096, **_AS_EVALUATED
    ),
    r"LRAT-Qwen3-Embedding-[\d.]+B": _QWEN.changed(query_tokens=512),
    r"Qwen3-Embedding(-[\d.]+B)?": _QWEN,
    r"(LRAT-)?multilingual-e5-large-instruct": Profile(
        query_prefix=_INSTRUCT + " ", pooling="mean"
    ),
    r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?": Profile(
        query_prefix="query: ", passage_prefix="passage: ", pooling="mean"
    ),
}


def built_in_profile(name: str) -> Profile | None:
    cached = re.search(r"models--.+?--([^/\\]+)[/\\]snapshots", name)
    # Ollama writes qwen3-embedding:0.6b-q8_0, and llama.cpp Qwen3-Embedding-0.6B-Q8_0.gguf.
    bare = _PACKAGING.sub("", (cached[1] if cached else Path(name).name).replace(":", "-"))
    for pattern, profile in _BUILT_IN.items():
        if re.fullmatch(pattern, bare, re.IGNORECASE):
            return profile
    return None


def profile_of(name: str, folder: Path) -> Profile:
    """The model's own profile, else a built-in one, else its sentence-transformers settings."""
    if stored := read_config(folder, PROFILE_FILE):
        return Profile.from_stored(stored)
    if profile := built_in_profile(name):
        return profile
    prompts = read_config(folder, "config_sentence_transformers.json").get("prompts") or {}
    length = read_config(folder, "sentence_bert_config.json").get("max_seq_length") or min(
        read_config(folder, "tokenizer_config.json").get("model_max_length") or 8192,
        read_config(folder, "config.json").get("max_position_embeddings") or 8192,
        8192,
    )
    return Profile(
        query_prefix=prompts.get("query") or "",
        passage_prefix=prompts.get("document") or prompts.get("passage") or "",
        query_tokens=length,
        passage_tokens=length,
    )


def read_config(folder: Path, name: str) -> dict[str, Any]:
    path = folder / name
    return json.loads(path.read_bytes()) if path.is_file() else {}
