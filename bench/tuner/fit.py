"""A smooth fit through a side's trials: which setting is best, what more tuning might give, and where to try next."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.records.tuning import Trial
from bench.tuner.space import Columns, Point, Space

# All scores are in points of accuracy.
_SEED_NOISE = 0.35  # The standard deviation between seeds of one good setting.
_DISAGREEMENT = 0.04  # The variance of one image's outcome between runs of similar settings.
_USUAL_SPREAD = 2.0  # How much scores are expected to vary over the space, before any has been seen.
_DEEPEST_FALL = 4.5  # No score counts as further below the best than this, unless the noise is large.
_PRIOR_WIDTHS = {"spread": 1.0, "length": 0.5, "noise": 0.7}  # These are standard deviations of logarithms.
_TIE_BREAK = 1e-6  # This much of the clean accuracy decides between equal scores, and between no others.
_CANDIDATES, _DRAWS = 256, 512
# A fit through few trials can miss a whole ridge, and one through many overstates how far two sides differ by luck.
# So the quantile of the headroom falls as the trials grow. tests/tuner/test_placebos.py measures both kinds of error.
_HEADROOM_TRIALS, _HEADROOM_QUANTILES = (12, 36), (0.99, 0.85)


class Fit:
    """A Gaussian process, which shares evidence between trials. The same trials always give the same fit."""

    def __init__(self, space: Space, trials: Sequence[Trial], images: int) -> None:
        self._tried = [trial.settings for trial in trials]
        self._scores = np.array([(trial.score or 0.0) + _TIE_BREAK * (trial.clean or 0.0) for trial in trials])
        self._places = space.coordinates(space.columns(self._tried))
        noise = _SEED_NOISE**2 + 100**2 * _DISAGREEMENT / images
        self._process = _fitted_process(self._places, _squeezed(self._scores, noise), noise)
        fitted = self._process.predict(self._places).round(9)
        self._best = int(np.where([trial.score is None for trial in trials], -np.inf, fitted).argmax())
        self.best = trials[self._best]
        self.space = space.around(self.best.settings)

    @property
    def headroom(self) -> float:
        """The most that any setting of the space is likely to have over the chosen one, in points."""
        most = np.maximum(self._gains.max(axis=1), 0)
        quantile = np.interp(len(self._tried), _HEADROOM_TRIALS, _HEADROOM_QUANTILES)
        return round(float(min(np.quantile(most, quantile), 100 - self._scores[self._best])), 2)

    def proposals(self, count: int, pending: Sequence[Point] = ()) -> list[Point]:
        """Pick untried settings, one after another, that add most to the gain expected from the best of them."""
        picked: list[Point] = []
        gained, left = np.zeros((_DRAWS, 1)), np.ones(_CANDIDATES, bool)
        while len(picked) < count and left.any():
            index = int(np.where(left, np.maximum(self._gains, gained).mean(axis=0), -1).argmax())
            left[index] = False
            if (point := self.space.point(self._candidates, index)) not in [*self._tried, *pending, *picked]:
                picked.append(point)
                gained = np.maximum(gained, self._gains[:, [index]])
        return picked

    @cached_property
    def _candidates(self) -> Columns:
        """Half lie anywhere in the space, and half near the best setting."""
        random, shape = np.random.default_rng(len(self._tried)), (_CANDIDATES // 2, len(self.space.values))
        near = self.space.shares_of(self.best.settings) + random.normal(0, 0.15, shape)
        return self.space.at(np.concatenate([random.random(shape), near.clip(0, 1)]))

    @cached_property
    def _gains(self) -> NDArray[Any]:
        """Each row is one plausible truth: what every candidate would gain over the chosen setting."""
        places = np.concatenate([self._places[[self._best]], self.space.coordinates(self._candidates)])
        mean, covariance = self._process.predict(places, return_cov=True)
        noise = self._process.kernel_.k2.noise_level  # The truth has none, but for a trace that keeps Cholesky stable.
        root = np.linalg.cholesky(covariance - (noise - 1e-6) * np.eye(len(places)))
        truths = mean + np.random.default_rng(0).standard_normal((_DRAWS, len(places))) @ root.T
        return np.asarray(truths[:, 1:] - truths[:, :1])


def _squeezed(scores: NDArray[Any], noise: float) -> NDArray[Any]:
    """Keep the scores near the best as they are, and squeeze the others. Else one collapse would bend the whole fit."""
    depth = _DEEPEST_FALL * max(1, math.sqrt(noise))
    return np.asarray(depth * np.tanh((scores - scores.max()) / depth))


def _fitted_process(places: NDArray[Any], scores: NDArray[Any], noise: float) -> Any:
    """A dozen trials cannot fix the kernel's parameters alone, so these are drawn towards what is usual."""
    from scipy.optimize import minimize
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

    axes = places.shape[1]
    surface = ConstantKernel(max(_USUAL_SPREAD**2, 4 * noise)) * Matern(np.ones(axes), nu=2.5)
    level = ConstantKernel(100, "fixed")  # This lets the fit find the mean score by itself.
    kernel = surface + level + WhiteKernel(noise, (noise / 10, noise * 100))
    widths = np.array([_PRIOR_WIDTHS["spread"], *[_PRIOR_WIDTHS["length"]] * axes, _PRIOR_WIDTHS["noise"]])

    def most_probable(objective: Callable[..., Any], usual: NDArray[Any], bounds: NDArray[Any]) -> tuple[Any, float]:
        def with_prior(logarithms: NDArray[Any]) -> tuple[float, NDArray[Any]]:
            value, gradient = objective(logarithms)
            distance = (logarithms - usual) / widths
            return value + distance @ distance / 2, gradient + distance / widths

        found = minimize(with_prior, usual, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-3)
        return found.x, found.fun

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return GaussianProcessRegressor(kernel, optimizer=most_probable).fit(places, scores)
