"""Training on sentence-transformers' own trainer: both towers, or the query side alone."""

from __future__ import annotations

import os
import random
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from transformers.trainer_utils import get_last_checkpoint

from iter_plugins.core.errors import InputError, StorageError
from iter_plugins.core.passages import Passage
from iter_plugins.encoders.checkpoints import find_checkpoint
from iter_plugins.encoders.local import best_device, load_sentence_transformer
from iter_plugins.encoders.profiles import PROFILE_FILE, Profile, profile_of
from iter_plugins.index.index import Index
from iter_plugins.ranking.formats import format_query
from iter_plugins.text.tokens import ModelTokens
from iter_plugins.training.groups import TIER_WEIGHTS, Group
from iter_plugins.training.loss import FrozenPassageLoss, TrajectoryLoss
from iter_plugins.training.settings import Settings

_MOST_OF_A_STRONG_TIER = 3
_MOST_FROZEN_PASSAGES = 50_000
_TOKENS_WITH_GRADIENTS = 8_192


def train(
    groups: Iterable[Group],
    out: Path,
    base: Index | str,
    settings: Settings | None = None,
    *,
    resume: bool = False,
) -> dict[str, Any]:
    """Train a model into `out`, and return the run's figures.

    With an index as `base`, its passage vectors stay frozen and only the query side learns.
    With a model's name, both towers do.
    """
    settings = settings or Settings()
    _check_unused(out, resume)
    frozen = base if isinstance(base, Index) else None
    if frozen is not None and frozen.model is None:
        raise InputError(
            f"{frozen.path} has no model to train. Give it one with `iter-plugins encode --model`, "
            "or fit its ranker with `learn --ranker`."
        )
    checkpoint = (
        find_checkpoint(str(frozen.model), frozen.revision)
        if frozen is not None
        else find_checkpoint(str(base))
    )
    profile = profile_of(checkpoint.name, checkpoint.folder).changed(
        query_format=settings.query_format
    )
    profile = profile.model_copy(
        update={"passage_revision": None if frozen is None else frozen.revision}
    )
    # Weights stay in float32: in bfloat16, steps as small as the paper's would be rounded away.
    model = load_sentence_transformer(checkpoint, profile, "cpu", torch.float32)
    model.max_seq_length = max(profile.query_tokens, profile.passage_tokens)
    tokens = ModelTokens(model.tokenizer.backend_tokenizer.to_str())
    chance = random.Random(settings.seed)
    examples = [
        (group, _members(group, settings.group_size, chance))
        for group in _limited(list(groups), settings.most_uses, chance)
    ]
    numbers: dict[str, int] = {}
    if frozen is not None:
        vectors, numbers = _frozen_vectors(
            frozen, {p.id for _, m in examples for p, _ in m}, chance
        )
        examples = [
            (g, [(p, w) for p, w in m if p.id in numbers])
            for g, m in examples
            if g.positive.id in numbers
        ]
    if not examples:
        raise InputError("There is no group to train on whose positive is in the index.")
    rows = [
        _row(*example, numbers, profile, tokens, settings, frozen is None) for example in examples
    ]
    longest = max(tokens.count(row["query"]) for row in rows)
    longest = longest if frozen is not None else max(longest, profile.passage_tokens)
    size = settings.mini_batch_size or max(1, _TOKENS_WITH_GRADIENTS // longest)
    if frozen is None:
        loss = TrajectoryLoss(model, mini_batch_size=size)
    else:
        loss = FrozenPassageLoss(model, torch.from_numpy(vectors), mini_batch_size=size)
        # Words keep the meaning that the passage vectors gave them; it also halves the work.
        transformer: Any = model[0]
        transformer.model.get_input_embeddings().requires_grad_(False)
    figures = _run(model, loss, rows, out, profile, settings, resume)
    return {"groups": len(rows), **figures}


def _run(
    model: SentenceTransformer,
    loss: TrajectoryLoss,
    rows: list[dict[str, Any]],
    out: Path,
    profile: Profile,
    settings: Settings,
    resume: bool,
) -> dict[str, Any]:
    processes = int(os.environ.get("WORLD_SIZE", 1))
    if settings.batch_size % processes or (processes > 1 and len(rows) < settings.batch_size):
        raise InputError(
            f"{processes} processes need a batch size that they can share, and at least one full "
            f"batch. There are {len(rows)} groups and the batch size is {settings.batch_size}."
        )
    device, checkpoints = best_device(), out / "checkpoints"
    arguments = SentenceTransformerTrainingArguments(
        output_dir=str(checkpoints),
        num_train_epochs=settings.epochs,
        learning_rate=settings.learning_rate,
        warmup_steps=0.1,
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
    trainer = SentenceTransformerTrainer(model, arguments, Dataset.from_list(rows), loss=loss)
    last = get_last_checkpoint(str(checkpoints)) if resume and checkpoints.is_dir() else None
    result = trainer.train(resume_from_checkpoint=last)
    if trainer.is_world_process_zero():
        model.prompts = {"query": "", "document": profile.passage_prefix}
        model.save(str(out), create_model_card=False)
        # Written last: a folder with a profile is a finished model.
        (out / PROFILE_FILE).write_text(profile.model_dump_json(indent=2), "utf-8")
    seconds = result.metrics["train_runtime"]
    return {"steps": result.global_step, "loss": result.training_loss, "seconds": seconds}


def _row(
    group: Group,
    members: list[tuple[Passage, float]],
    numbers: dict[str, int],
    profile: Profile,
    tokens: ModelTokens,
    settings: Settings,
    with_passages: bool,
) -> dict[str, Any]:
    members = members + [(group.positive, 0.0)] * (settings.group_size - len(members))
    row: dict[str, Any] = {
        "query": format_query(
            profile, tokens, group.subquery, group.question, group.reasoning, group.earlier
        )
    }
    for number, (passage, weight) in enumerate(members if with_passages else []):
        text = profile.passage_prefix + passage.titled_text if weight else "-"
        row[f"passage_{number}"] = tokens.head(text, profile.passage_tokens - tokens.count(""))
    own = [float(numbers.setdefault(passage.id, len(numbers))) for passage, _ in members]
    return row | {"label": [group.weight, *(weight for _, weight in members), *own]}


def _members(group: Group, size: int, chance: random.Random) -> list[tuple[Passage, float]]:
    """The positive, up to three of each strong tier, and weak negatives for the rest."""
    members = [(group.positive, 1.0)]
    for tier, weight in TIER_WEIGHTS.items():
        found, room = group.negatives.get(tier, []), size - len(members)
        room = min(room, _MOST_OF_A_STRONG_TIER) if tier in ("redundancy", "hard") else room
        members += [(passage, weight) for passage in chance.sample(found, min(room, len(found)))]
    return members


def _limited(groups: list[Group], most_uses: int | None, chance: random.Random) -> Iterator[Group]:
    uses = Counter[str]()
    for group in chance.sample(groups, len(groups)):
        uses[group.positive.id] += 1
        if not most_uses or uses[group.positive.id] <= most_uses:
            yield group


def _frozen_vectors(
    index: Index, ids: set[str], chance: random.Random
) -> tuple[np.ndarray, dict[str, int]]:
    """The groups' passages and a sample of the rest, with each passage's place among them."""
    index.encode()
    others = [passage.row for passage in index.backend.listing(None)]
    sample = chance.sample(others, min(len(others), _MOST_FROZEN_PASSAGES))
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
    if (out / PROFILE_FILE).exists():
        raise StorageError(f"{out} already holds a trained model. Choose a new folder.")
    held = {path.name for path in out.glob("*")} - {"checkpoints"}
    if out.is_file() or (not resume and (held or any(out.glob("checkpoints/*")))):
        raise StorageError(f"{out} is not empty. Choose a new folder, or go on with --resume.")
