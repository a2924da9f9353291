"""Minimising a smooth function of a few weights within bounds. SciPy would weigh 140 MB."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_MOST_STEPS = 1_000
_FLAT_ENOUGH = 1e-6
"""It stops once no weight's slope, as far as the bounds allow a move, is steeper."""
_STEPS_REMEMBERED = 10
"""A step may raise the loss, but not above the highest of so many before it."""
_MOST_HALVINGS = 40


def minimum_of(
    loss: Callable[[Floats], tuple[float, Floats]], start: Floats, low: Floats, high: Floats
) -> Floats:
    """Return the weights of a local minimum within the bounds, or the last if the steps run out.

    `loss` gives its value and its gradient. This is projected gradient descent with Barzilai and
    Borwein's step lengths.
    """
    weights = np.clip(start, low, high)
    value, gradient = loss(weights)
    values = [value]
    length = 1.0
    for _ in range(_MOST_STEPS):
        if np.abs(np.clip(weights - gradient, low, high) - weights).max() < _FLAT_ENOUGH:
            break
        step = np.clip(weights - length * gradient, low, high) - weights
        for _ in range(_MOST_HALVINGS):
            value, new_gradient = loss(weights + step)
            if value <= max(values[-_STEPS_REMEMBERED:]) + 1e-4 * gradient @ step:
                break
            step /= 2
        curvature = step @ (new_gradient - gradient)
        length = float(step @ step / curvature) if curvature > 0 else 2 * length
        weights = weights + step
        gradient = new_gradient
        values.append(value)
    return weights
