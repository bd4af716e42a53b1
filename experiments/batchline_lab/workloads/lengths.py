"""Length distributions. Draws are stratified, one from each of n equally likely bands, so means hold at small n."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import gammaincinv, ndtri

Floats = NDArray[np.float64]
GAMMA_SHAPE = 2.0
# For solving a parameter so that the mean holds after clipping.
GRID = (np.arange(20_000) + 0.5) / 20_000


def stratified(count: int, random: np.random.Generator) -> Floats:
    return np.asarray((random.permutation(count) + random.uniform(1e-9, 1, count)) / count)


def lognormal(quantiles: Floats, mean: float, cv: float) -> Floats:
    """`cv` is the standard deviation over the mean; 0 gives the mean every time."""
    lengths: Floats = np.exp(np.sqrt(np.log1p(cv**2)) * ndtri(quantiles))
    return lengths * (mean / float(lengths.mean()))


def clipped_gamma(quantiles: Floats, mean: float) -> Floats:
    """From mean / 16 to 8 x mean: 32 to 4,096 at a mean of 512."""
    unit = gammaincinv(GAMMA_SHAPE, GRID)
    scale = brentq(lambda scale: (unit * scale).clip(1 / 16, 8).mean() - 1, 0.01, 10)
    return np.asarray(mean * (gammaincinv(GAMMA_SHAPE, quantiles) * scale).clip(1 / 16, 8))


def clipped_pareto(quantiles: Floats, mean: float) -> Floats:
    """From mean / 16 to 4 x mean: 16 to 1,024 at a mean of 256. That fixes the tail index, near 0.47."""

    def relative(points: Floats, index: float) -> Floats:
        return np.asarray((points ** (-1 / index) / 16).clip(max=4))

    return mean * relative(
        quantiles, brentq(lambda index: relative(GRID, index).mean() - 1, 0.1, 2)
    )
