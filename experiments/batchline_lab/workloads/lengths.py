"""Length distributions.

Draws are stratified, one from each of n equally likely bands, so that means hold at small n.
"""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import gammaincinv, ndtri

from batchline_lab.workloads.settings import WorkloadSettings

Floats = NDArray[np.float64]
GAMMA_SHAPE = 2.0
# For solving a parameter so that the mean holds after clipping.
EVEN_QUANTILES = (np.arange(20_000) + 0.5) / 20_000


def draw_input_lengths(settings: WorkloadSettings, random: Generator) -> list[int]:
    quantiles = _stratified(settings.num_requests or 0, random)
    if settings.name == "heavy_tail":
        return _whole_tokens(_clipped_gamma(quantiles, settings.input_len))
    if settings.range_ratio < 1:
        return _uniform(quantiles, settings.input_len, settings.range_ratio)
    return _whole_tokens(_lognormal(quantiles, settings.input_len, settings.input_cv))


def draw_output_lengths(settings: WorkloadSettings, random: Generator) -> list[int]:
    quantiles = _stratified(settings.num_requests or 0, random)
    if settings.name == "heavy_tail":
        return _whole_tokens(_clipped_pareto(quantiles, settings.output_len))
    if settings.range_ratio < 1:
        return _uniform(quantiles, settings.output_len, settings.range_ratio)
    return _whole_tokens(_lognormal(quantiles, settings.output_len, settings.output_cv))


def _whole_tokens(lengths: Floats) -> list[int]:
    return [int(length) for length in lengths.round().clip(min=1)]


def _stratified(count: int, random: Generator) -> Floats:
    bands = random.permutation(count)
    within_band = random.uniform(1e-9, 1, count)
    return np.asarray((bands + within_band) / count)


def _uniform(quantiles: Floats, longest: int, share: float) -> list[int]:
    shortest = max(1, round(longest * share))
    lengths = shortest + np.floor(quantiles * (longest - shortest + 1))
    return _whole_tokens(lengths.clip(max=longest))


def _lognormal(quantiles: Floats, mean: float, cv: float) -> Floats:
    """`cv` is the standard deviation over the mean; 0 gives the mean every time."""
    sigma = np.sqrt(np.log1p(cv**2))
    lengths: Floats = np.exp(sigma * ndtri(quantiles))
    return lengths * (mean / float(lengths.mean()))


def _clipped_gamma(quantiles: Floats, mean: float) -> Floats:
    """From mean / 16 to 8 x mean: 32 to 4,096 at a mean of 512."""

    def relative(unscaled: Floats, scale: float) -> Floats:
        return (unscaled * scale).clip(1 / 16, 8)

    even = gammaincinv(GAMMA_SHAPE, EVEN_QUANTILES)
    scale = brentq(lambda scale: relative(even, scale).mean() - 1, 0.01, 10)
    return mean * relative(gammaincinv(GAMMA_SHAPE, quantiles), scale)


def _clipped_pareto(quantiles: Floats, mean: float) -> Floats:
    """From mean / 16 to 4 x mean: 16 to 1,024 at a mean of 256. The tail index is near 0.47."""

    def relative(points: Floats, tail_index: float) -> Floats:
        return np.asarray((points ** (-1 / tail_index) / 16).clip(max=4))

    tail_index = brentq(lambda index: relative(EVEN_QUANTILES, index).mean() - 1, 0.1, 2)
    return mean * relative(quantiles, tail_index)
