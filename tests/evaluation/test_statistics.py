"""Our few statistics and our minimiser give what SciPy's do."""

import numpy as np
import pytest
from scipy import optimize, stats

from iter_plugins.evaluation.metrics import mcnemar, mean_by_group
from iter_plugins.training.minimising import minimum_of


def test_the_interval():
    values = np.random.default_rng(1).random(60)
    expected = stats.bootstrap([values], np.mean, n_resamples=2_000, method="percentile", rng=0)
    estimate = mean_by_group(values, [f"{n:02}" for n in range(60)])
    assert (estimate.low, estimate.high) == pytest.approx(expected.confidence_interval, abs=0.005)


@pytest.mark.parametrize(("won", "lost"), [(0, 1), (4, 4), (9, 2), (700, 800)])
def test_mcnemars_p(won, lost):
    ours = [True] * won + [False] * lost
    theirs = [not outcome for outcome in ours]
    assert mcnemar(theirs, ours) == pytest.approx(stats.binomtest(won, won + lost).pvalue)


@pytest.mark.parametrize("seed", range(3))
def test_the_minimum_within_bounds(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(0.1, 1, (200, 8)) * rng.uniform(0.05, 3, 8)

    def loss(weights):
        margins = rows @ weights
        return np.logaddexp(0, -margins).mean(), -(1 / (1 + np.exp(margins))) @ rows / len(rows)

    expected = optimize.minimize(loss, np.ones(8), jac=True, bounds=[(0, 2)] * 8, tol=1e-12).x
    assert minimum_of(loss, np.ones(8), np.zeros(8), np.full(8, 2.0)) == pytest.approx(
        expected, abs=0.01
    )
