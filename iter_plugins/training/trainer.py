"""Training on sentence-transformers' own trainer: both towers, or the query side alone."""

from __future__ import annotations

import math
import os
import random
import shutil
import warnings
import zlib
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from transformers.trainer_utils import get_last_checkpoint

from iter_plugins.core.errors import InputError, StorageError
from iter_plugins.encoders.checkpoints import Checkpoint, find_checkpoint
from iter_plugins.encoders.local import best_device, load_sentence_transformer
from iter_plugins.encoders.profiles import PROFILE_FILE, Profile, profile_of
from iter_plugins.index.index import Index
from iter_plugins.ranking.formats import reads_question
from iter_plugins.text.tokens import ModelTokens
from iter_plugins.training.examples import Examples
from iter_plugins.training.groups import Group
from iter_plugins.training.loss import FrozenPassageLoss, TrajectoryLoss
from iter_plugins.training.settings import Settings

_LARGE = 250_000_000
"""A model with more parameters than this counts as large. So does any decoder."""
_MOST_FROZEN_PASSAGES = 50_000
"""How many of an index's passages are sampled as further negatives."""
_TOKENS_WITH_GRADIENTS = 8_192
"""The most tokens in a mini-batch, unless its size is chosen."""


def train(
    groups: Iterable[Group],
    out: Path,
    base: Index | str,
    settings: Settings | None = None,
    *,
    resume: bool = False,
) -> dict[str, Any]:
    """Train a model into `out`, and return the groups used, the steps, the loss and the seconds.

    With an index as `base`, its passage vectors stay frozen and only the query side learns. With a
    model's name, both towers do. Groups are left out if they lack a question that the format needs,
    exceed `most_uses`, or have a positive that the index lacks.
    """
    settings = settings or Settings()
    _check_unused(out, resume)
    frozen = base if isinstance(base, Index) else None
    checkpoint = _checkpoint_of(base)
    groups = list(groups)
    profile = settings.profile_from(profile_of(checkpoint.name, checkpoint.folder), groups)
    profile = profile.model_copy(
        update={"passage_revision": None if frozen is None else frozen.revision}
    )
    # Weights stay in float32: in bfloat16, steps as small as the paper's would be rounded away.
    model = load_sentence_transformer(checkpoint, profile, "cpu", torch.float32)
    model.max_seq_length = max(profile.query_tokens, profile.passage_tokens)
    tokens = ModelTokens(model.tokenizer.backend_tokenizer.to_str())
    is_large = profile.pooling == "lasttoken" or sum(map(torch.numel, model.parameters())) > _LARGE
    settings = settings.filled_in(is_large=is_large)

    rng = random.Random(settings.seed)
    groups = list(_limited(_with_questions(groups, profile), settings.most_uses, rng))
    ids = _passage_ids(groups)
    numbers = {name: number for number, name in enumerate(sorted(ids))}
    if frozen is not None:
        vectors, numbers = _frozen_vectors(frozen, ids, rng)
        groups = [_within(group, numbers) for group in groups if group.positive.id in numbers]
    if not groups:
        raise InputError("There is no group to train on whose positive is in the index.")
    examples = Examples(groups, numbers, profile, tokens, settings, has_texts=frozen is None)
    size = _mini_batch_size(examples)
    if frozen is None:
        loss = TrajectoryLoss(model, mini_batch_size=size)
    else:
        loss = FrozenPassageLoss(model, torch.from_numpy(vectors), mini_batch_size=size)
        # Words keep the meaning that the passage vectors gave them; it also halves the work.
        transformer: Any = model[0]
        transformer.model.get_input_embeddings().requires_grad_(False)
    if is_large:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    figures = _run(loss, examples, out, settings, resume=resume)
    return {"groups": len(groups), **figures}


def _checkpoint_of(base: Index | str) -> Checkpoint:
    """Return the checkpoint that training starts from: the index's encoder, or the named model."""
    if not isinstance(base, Index):
        return find_checkpoint(str(base))
    if base.model is None:
        raise InputError(
            f"{base.path} has no model to train. Give it one with `iter-plugins encode --model`, "
            "or fit its ranker with `learn --ranker`."
        )
    return find_checkpoint(str(base.model), base.revision)


def _passage_ids(groups: Iterable[Group]) -> set[str]:
    """Return the ids of all positives and negatives."""
    ids: set[str] = set()
    for group in groups:
        ids.add(group.positive.id)
        for negatives in group.negatives.values():
            ids.update(passage.id for passage in negatives)
    return ids


def _mini_batch_size(examples: Examples) -> int:
    """Return how many texts to encode with gradients at a time."""
    longest = max(map(examples.tokens.count, examples.queries))
    if examples.has_texts:
        longest = max(longest, examples.profile.passage_tokens)
    return examples.settings.mini_batch_size or max(1, _TOKENS_WITH_GRADIENTS // longest)


def _training_arguments(
    settings: Settings, group_count: int, checkpoints: Path
) -> SentenceTransformerTrainingArguments:
    """Return the trainer's arguments for these settings, on the best device there is.

    Raise if the processes cannot share a batch. Without torchrun, warn and use only one GPU.
    """
    assert settings.epochs and settings.learning_rate  # noqa: PT018
    processes = int(os.environ.get("WORLD_SIZE", 1))
    if settings.batch_size % processes or (processes > 1 and group_count < settings.batch_size):
        raise InputError(
            f"{processes} processes need a batch size that they can share, and at least one full "
            f"batch. There are {group_count} groups and the batch size is {settings.batch_size}."
        )
    device = best_device()
    steps = settings.epochs * math.ceil(group_count / settings.batch_size)
    arguments = SentenceTransformerTrainingArguments(
        output_dir=str(checkpoints),
        num_train_epochs=settings.epochs,
        learning_rate=settings.learning_rate,
        # Rounded down, since the first step of a warm-up has the rate 0.
        warmup_steps=steps // 10,
        per_device_train_batch_size=settings.batch_size // processes,
        bf16=_has_bf16(device) if settings.bf16 is None else settings.bf16,
        use_cpu=device == "cpu",
        ddp_backend="gloo" if device == "cpu" and processes > 1 else None,
        ddp_find_unused_parameters=True,
        dataloader_pin_memory=device == "cuda",
        save_steps=settings.save_steps,
        save_total_limit=2,
        logging_strategy="no",
        seed=settings.seed,
        report_to="none",
    )
    if arguments.n_gpu > 1:  # without torchrun, each would take a whole batch
        warnings.warn("Training on one GPU. To use them all, start it with torchrun.", stacklevel=1)
        arguments._n_gpu = 1  # noqa: SLF001
    return arguments


def _run(
    loss: TrajectoryLoss,
    examples: Examples,
    out: Path,
    settings: Settings,
    *,
    resume: bool,
) -> dict[str, Any]:
    """Train the loss's model, save it in `out`, and return the steps, the loss and the seconds.

    If no weight has changed, delete the checkpoints and raise instead.
    """
    model = loss.model
    profile = examples.profile
    rows = examples.dataset()
    checkpoints = out / "checkpoints"
    arguments = _training_arguments(settings, len(rows), checkpoints)
    trainer = SentenceTransformerTrainer(model, arguments, rows, loss=loss, callbacks=[examples])
    last = get_last_checkpoint(str(checkpoints)) if resume and checkpoints.is_dir() else None
    before = _fingerprint(model)
    result = trainer.train(resume_from_checkpoint=last)
    if _fingerprint(model) == before:
        shutil.rmtree(checkpoints, ignore_errors=True)
        raise InputError(
            "Training has changed no weight, so nothing was saved. Give groups with negatives, or "
            "a higher --learning-rate."
        )
    if trainer.is_world_process_zero():
        model.prompts = {"query": "", "document": profile.passage_prefix}
        model.save(str(out), create_model_card=False)
        # Written last: a folder with a profile is a finished model.
        (out / PROFILE_FILE).write_text(profile.model_dump_json(indent=2), "utf-8")
    seconds = result.metrics["train_runtime"]
    return {"steps": result.global_step, "loss": result.training_loss, "seconds": seconds}


def _fingerprint(model: SentenceTransformer) -> list[int]:
    """Return a checksum of the start of each weight matrix."""
    starts = (weights.detach().flatten()[:100_000].cpu() for weights in model.parameters())
    return [zlib.crc32(start.numpy().tobytes()) for start in starts]


def _with_questions(groups: list[Group], profile: Profile) -> list[Group]:
    """Return the groups, without those that lack a main question if the format needs one.

    It warns of those, and raises if none is left. The sub-query must not stand in for a missing
    question: the model would learn that.
    """
    if not reads_question(profile.query_format):
        return groups
    kept = [group for group in groups if group.question or group.written_query]
    if len(kept) < len(groups):
        problem = (
            f"{len(groups) - len(kept):,} of {len(groups):,} groups have no main question, which "
            f"the format {profile.query_format} needs. Mine again with --questions, or pass "
            "--query-format subquery."
        )
        if not kept:
            raise InputError(problem)
        warnings.warn(f"{problem} They are left out.", stacklevel=1)
    return kept


def _within(group: Group, ids: Container[str]) -> Group:
    """Return the group with only those negatives that are among `ids`."""
    negatives = {
        tier: [passage for passage in found if passage.id in ids]
        for tier, found in group.negatives.items()
    }
    return replace(group, negatives=negatives)


def _limited(groups: list[Group], most_uses: int | None, rng: random.Random) -> Iterator[Group]:
    """Yield the groups shuffled, with at most `most_uses` for each positive. 0 is no limit."""
    uses: Counter[str] = Counter()
    for group in rng.sample(groups, len(groups)):
        uses[group.positive.id] += 1
        if not most_uses or uses[group.positive.id] <= most_uses:
            yield group


def _frozen_vectors(
    index: Index, ids: set[str], rng: random.Random
) -> tuple[np.ndarray, dict[str, int]]:
    """Return the vectors of `ids` and of a sample of the index, and each id's row among them.

    Passages without a vector are first encoded into the index. Ids that it lacks are left out.
    """
    index.encode()
    others = [passage.row for passage in index.backend.listing(None)]
    sample = rng.sample(others, min(len(others), _MOST_FROZEN_PASSAGES))
    with index.backend.snapshot() as records:
        own = {row: entry.id for row, entry in records.entries_of(sorted(ids)).items()}
        rows, vectors = records.vectors([*own, *sample])
    rows, first_windows = np.unique(rows, return_index=True)
    places = {own[row]: place for place, row in enumerate(rows.tolist()) if row in own}
    return vectors[first_windows], places


def _has_bf16(device: str) -> bool:
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())  # noqa: SLF001


def _check_unused(out: Path, resume: bool) -> None:
    """Raise if `out` holds a trained model or, unless training resumes, anything else."""
    if (out / PROFILE_FILE).exists():
        raise StorageError(f"{out} already holds a trained model. Choose a new folder.")
    held = {path.name for path in out.glob("*")} - {"checkpoints"}
    if out.is_file() or (not resume and (held or any(out.glob("checkpoints/*")))):
        raise StorageError(f"{out} is not empty. Choose a new folder, or go on with --resume.")
