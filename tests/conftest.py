import json

import pytest

from iter_plugins import Index
from iter_plugins.cli.main import main
from iter_plugins.demo import material
from iter_plugins.encoders.loading import load_encoder
from iter_plugins.encoders.profiles import SMALL_MODEL

DEMO, CORPUS = material.CORPUS.parent, material.passages()
QUESTION = "Who now owns the firm whose faulty cables closed the Kestrel Bridge?"


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=6, help="How often to kill a writer.")


@pytest.fixture(scope="session", autouse=True)
def encoder():
    """Held for the whole session, so that every index shares one loaded model."""
    return load_encoder(SMALL_MODEL)


@pytest.fixture(scope="session")
def index(tmp_path_factory):
    """Shared: tests must not change it."""
    index = Index.create(tmp_path_factory.mktemp("shared") / "kb", SMALL_MODEL)
    index.add([{**p, "metadata": {"tenant": "ab"[n % 2], "n": n}} for n, p in enumerate(CORPUS)])
    return index


@pytest.fixture
def empty_index(tmp_path):
    return Index.create(tmp_path / "kb", SMALL_MODEL)


@pytest.fixture
def log(tmp_path):
    return tmp_path / "runs.jsonl"


@pytest.fixture
def cli(capsys):
    """Runs a command and returns its output, or its error where `fails` is set."""

    def run(*arguments, fails=False):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert bool(stop.value.code) == fails, err
        if fails:
            return err
        return json.loads(out) if "--json" in arguments else out

    return run


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    """A random Qwen3 saved as ITER ships: bfloat16, a chat template, no pooling settings."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3Model

    folder = tmp_path_factory.mktemp("models") / "ITER-Qwen3-Embedding-0.6B"
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<|endoftext|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([p["text"] for p in CORPUS], trainer)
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
    config = Qwen3Config(
        vocab_size=600,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        initializer_range=0.2,
    )
    Qwen3Model(config).to(torch.bfloat16).save_pretrained(folder)
    return folder


def ids(hits):
    return [hit.id for hit in hits]
