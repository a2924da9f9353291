"""The tier-weighted, instance-weighted contrastive loss of ITER and LRAT."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.losses.gradcache import CachedLossMixin
from sentence_transformers.util.distributed import all_gather
from torch import Tensor, distributed, nn

TEMPERATURE = 0.02
"""Cosine similarities are divided by this before the softmax."""


def weighted_loss(
    scores: Tensor, tiers: Tensor, positives: Tensor, weights: Tensor, temperature: float
) -> Tensor:
    """Return this process's share of the batch's loss.

    `tiers` weighs each score in its query's softmax, `positives` gives each query's column, and
    `weights` weighs the queries.
    """
    logits = scores / temperature
    losses = (logits + tiers.log()).logsumexp(1) - logits.gather(1, positives[:, None])[:, 0]
    # The processes' gradients are averaged, so each divides by the mean of their weights.
    total = _from_all(weights.sum()[None]).mean()
    return (weights * losses).sum() / total


class TrajectoryLoss(CachedLossMixin, nn.Module):
    """For a dataset with the columns query, positive, negative 1 to n, and `label`.

    A label is the instance weight, then the tier weight of each passage (1 for the positive,
    0 for padding), then a number for each passage that is the same for copies of it.

    Only `mini_batch_size` texts are in memory with gradients at a time, whatever the batch.
    """

    def __init__(
        self, model: SentenceTransformer, temperature: float = TEMPERATURE, mini_batch_size: int = 8
    ) -> None:
        super().__init__()
        self.model = model
        self.temperature = temperature
        self.mini_batch_size = mini_batch_size

    def forward(self, sentence_features: Iterable[dict[str, Tensor]], labels: Tensor) -> Tensor:
        return self.forward_cached(sentence_features, labels)

    def calculate_loss(
        self, reps: list[list[Tensor]], labels: Tensor | None = None, *, with_backward: bool = False
    ) -> Tensor:
        """Return the loss, given each column's embeddings by mini-batch.

        The passages of all processes are negatives too, except padding and copies of the positive.
        `with_backward` also back-propagates it.
        """
        assert labels is not None
        queries, *columns = (_unit(torch.cat(parts)) for parts in reps)
        weights, own_tiers, numbers = _parts(labels)
        passages = _from_all(torch.stack(columns, 1).flatten(0, 1), with_grad=True)
        count, size = own_tiers.shape
        process = distributed.get_rank() if distributed.is_initialized() else 0
        first = count * size * process
        own = first + torch.arange(count * size, device=labels.device).view(count, size)
        is_real = _from_all(own_tiers.flatten()) > 0
        is_copy = _from_all(numbers.flatten()) == numbers[:, :1]
        tiers = (is_real & ~is_copy).float().scatter(1, own, own_tiers)
        with torch.autocast(labels.device.type, enabled=False):
            loss = weighted_loss(queries @ passages.T, tiers, own[:, 0], weights, self.temperature)
        if with_backward:
            loss.backward()
        return loss


class FrozenPassageLoss(TrajectoryLoss):
    """For a dataset with the columns query and `label`, whose numbers are rows of `passages`.

    Passage vectors cost nothing here, so the softmax runs over all of them.
    """

    def __init__(self, model: SentenceTransformer, passages: Tensor, **options: Any) -> None:
        super().__init__(model, **options)
        self.passages = passages

    def calculate_loss(
        self, reps: list[list[Tensor]], labels: Tensor | None = None, *, with_backward: bool = False
    ) -> Tensor:
        """Return the loss of the queries' embeddings against all the frozen passages."""
        assert labels is not None
        self.passages = self.passages.to(labels.device)
        weights, own_tiers, numbers = _parts(labels)
        with torch.autocast(labels.device.type, enabled=False):
            scores = _unit(torch.cat(reps[0])) @ self.passages.T
            # A negative that was drawn several times counts as often.
            tiers = (
                torch.ones_like(scores).scatter(1, numbers, 0).scatter_add(1, numbers, own_tiers)
            )
            loss = weighted_loss(scores, tiers, numbers[:, 0], weights, self.temperature)
        if with_backward:
            loss.backward()
        return loss

    def forward(self, sentence_features: Iterable[dict[str, Tensor]], labels: Tensor) -> Tensor:
        if len(labels) > self.mini_batch_size:
            return self.forward_cached(sentence_features, labels)
        # The batch fits at once, and caching would only encode it twice.
        [features] = sentence_features
        return self.calculate_loss([[self.model(features)["sentence_embedding"]]], labels)


def _parts(labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split the labels into instance weights, tier weights and passage numbers."""
    tiers, numbers = labels[:, 1:].chunk(2, dim=1)
    return labels[:, 0].float(), tiers.float(), numbers.long()


def _unit(vectors: Tensor) -> Tensor:
    """Return the vectors in float32, scaled to length 1."""
    return nn.functional.normalize(vectors.float(), dim=-1)


def _from_all(tensor: Tensor, with_grad: bool = False) -> Tensor:
    """Return the tensors of all processes, concatenated."""
    return all_gather(tensor, with_grad) if distributed.is_initialized() else tensor
