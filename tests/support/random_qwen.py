"""A random Qwen3 saved as ITER ships: bfloat16, a chat template, no pooling settings."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModel, AutoTokenizer, PreTrainedTokenizerFast, Qwen3Config, Qwen3Model

from iter_plugins import Passage
from iter_plugins.demo.material import passages
from iter_plugins.training.groups import Group

TINY = Qwen3Config(
    vocab_size=600,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    initializer_range=0.2,
)
ITER_SHAPE = Qwen3Config(
    vocab_size=151_669,
    hidden_size=1024,
    intermediate_size=3072,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
)


def save_random_qwen(parent, shape=TINY):
    folder = parent / "ITER-Qwen3-Embedding-0.6B"
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<|endoftext|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([p["text"] for p in passages()], trainer)
    backend.post_processor = processors.TemplateProcessing(
        single="$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)]
    )
    PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}",
    ).save_pretrained(folder)
    torch.manual_seed(0)
    Qwen3Model(shape).to(torch.bfloat16).save_pretrained(folder)
    return folder


def plain_transformers(folder, texts):
    """The last token's state, in float32 on the CPU and one text at a time."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModel.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        last = [model(**tokenizer(t, return_tensors="pt")).last_hidden_state[0, -1] for t in texts]
    return torch.nn.functional.normalize(torch.stack(last)).numpy()


def long_groups(count):
    """Training groups whose passages all fill the 512 tokens."""
    text = " ".join(passage["text"] for passage in passages())
    groups = []
    for number in range(count):
        positive, *negatives = (
            Passage(id=f"{number}-{place}", text=f"{number} {place} {text}") for place in range(10)
        )
        groups.append(Group(text[:500], [], text[:400], "cables", positive, {"weak": negatives}, 0))
    return groups
