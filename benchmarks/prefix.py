"""Prefix caching on a random model of ITER 0.6B's shape, against encoding each query in full."""

import argparse
import time

import common  # noqa: F401
import torch
from random_qwen import ITER_SHAPE, TINY
from tokenizers import Tokenizer
from transformers import Qwen3Model

from iter_plugins.encoders.prefix_cache import PrefixCache
from iter_plugins.encoders.profiles import ITER_MODEL, built_in_profile
from iter_plugins.history.records import Search, Turn
from iter_plugins.ranking.formats import format_query
from iter_plugins.text.tokens import ModelTokens

options = argparse.ArgumentParser(description=__doc__)
options.add_argument("--tiny", action="store_true", help="A model of two small layers.")
torch.manual_seed(0)
shape = TINY if options.parse_args().tiny else ITER_SHAPE
model = Qwen3Model(shape).eval()
# Another byte-level tokenizer stands in for Qwen's; each of these words is one token.
tokens = ModelTokens(Tokenizer.from_pretrained("openai-community/gpt2").to_str())
WORDS = ["river", "bridge", "city", "year", "film", "king", "music", "war", "school", "book"]


def words(count):
    return " ".join(WORDS[n] for n in torch.randint(len(WORDS), [count]))


def timed(work, *arguments):
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


@torch.inference_mode()
def in_full(ids):
    return model(torch.tensor([ids]), use_cache=False).last_hidden_state[0, -1]


in_full([1] * 50)
for name, searches, measured in [("history+reasoning", 10, 10), ("history-first", 20, 1)]:
    profile = built_in_profile(ITER_MODEL).changed(query_format=name)
    cache, run_cache, question, turns, rows = PrefixCache(model), {}, words(130), [], []
    for number in range(searches):
        query = words(18)
        text = format_query(profile, tokens, query, question, words(100), turns)
        ids = [number % shape.vocab_size for number in tokens.tokenizer.encode(text).ids]
        cached, fast = timed(cache.last_state, ids, run_cache)
        if number >= searches - measured:
            whole, slow = timed(in_full, ids)
            rows.append((slow, fast, torch.cosine_similarity(cached, whole, 0).item()))
        turns.append(Turn(str(number), searches=[Search(query, [])]))
    slow, fast, cosines = zip(*rows, strict=True)
    print(
        f"{name}, last {measured} of {searches} searches: {sum(slow) / sum(fast):.2f} x faster "
        f"({sum(fast):.2f} s against {sum(slow):.2f} s), least cosine {min(cosines):.6f}"
    )
