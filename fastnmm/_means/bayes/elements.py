"""Elements with their degrees of freedom and covariates: a sample of them, and the prior of their variances."""

import functools
import math
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

from fastnmm._engine.vectors import Block
from fastnmm._kernels.formulas.bayes import FOLLOWED_DF, expected_sigma, moderated
from fastnmm._kernels.formulas.bayes_cells import InvalidElementError, is_invalid
from fastnmm._means.bayes.summary import Fold
from fastnmm._types import Array, Floats

SAMPLE_SIZE = 1 << 15  # enough to fix a few parameters to half a percent of the data's spread

_PIECE = 1 << 14  # elements that are worked on at a time, so that their arrays stay in the cache
_UNHASHED_BITS = 20  # the last of a float's, which another unit of measure may change
_MIXER = 0xBF58476D1CE4E5B9  # an odd multiplier of SplitMix64's
_TIE = 1e-6  # of the median sigma: a smaller one comes from ties and rounding, and would ruin the moments of the logs
_MOST_DF = 1e9
_REWEIGHTINGS = 20
_WILD = 1e30  # a covariate beyond this is a code for a missing value

Z, SIGMA, DF, COVARIATES = range(4)  # the columns of an array of elements


class VariancePrior(NamedTuple):
    """An inverse gamma distribution, as the degrees of freedom and the sigma that it adds to each element's."""

    df: float = 0.0
    sigma: float = 0.0  # for an element with the typical df
    typical_df: float = 0.0
    power: float = 0.0  # of 1 + df, to which the sigma is in proportion

    @classmethod
    def fitted_to(cls, elements: Floats, counts: Floats) -> Self:
        """Match the moments of the log variances, after Smyth (2004), counting each by its precision."""
        is_estimated = elements[:, DF] < np.inf
        is_known = (elements[:, SIGMA] > 0) & (elements[:, DF] > 0)
        if not is_known.any():
            if is_estimated.any():
                raise ValueError("with df, some element must have both sigma and df above 0, or no variance is known")
            return cls()
        is_known &= elements[:, SIGMA] > _TIE * np.median(elements[is_known, SIGMA])
        sigma = elements[is_known, SIGMA]
        shapes = np.minimum(elements[is_known, DF], _MOST_DF) / 2
        weights = counts[is_known]

        # Below one degree of freedom the bias of a log grows without limit, and no sample of data has so few.
        logs = 2 * np.log(sigma) - scipy.special.digamma(shapes.clip(0.5)) + np.log(shapes.clip(0.5))
        noise = scipy.special.polygamma(1, shapes.clip(1 / _MOST_DF))
        sizes = np.log1p(elements[is_known, DF].clip(1, FOLLOWED_DF))
        correction = weights.sum() / max(weights.sum() - 1, 1)
        excess = float(logs.var())
        for _ in range(_REWEIGHTINGS):
            precisions = 1 / (noise + max(excess, 0.0))
            counted = weights * precisions
            mean, typical_size = np.average([logs, sizes], axis=1, weights=counted)
            deviations = (sizes - typical_size) * (np.ptp(sizes) > 0)
            # The slope has N(0, 1) as its prior. It is −1 where all groups have the same spread.
            slope = np.sum(counted * deviations * (logs - mean)) / (np.sum(counted * deviations**2) + 1)
            squares = correction * (logs - mean - slope * deviations) ** 2
            excess = np.average(squares - noise, weights=counted * precisions)

        # An element can borrow no more than the others hold, and equal sigmas are one estimate.
        shape = np.average(shapes.clip(0.5), weights=weights) * max(len(np.unique(sigma)) - 1, not is_known.all())
        if not shape:
            return cls()
        if excess > scipy.special.polygamma(1, shape):
            shape = scipy.optimize.brentq(
                lambda shape: scipy.special.polygamma(1, shape) - excess, excess**-0.5 / 2, shape
            )
        typical_sigma = math.exp((mean + scipy.special.digamma(shape) - math.log(shape)) / 2)
        return cls(2 * float(shape), typical_sigma, math.expm1(typical_size), float(slope) / 2)

    def moderate(self, sigma: Array, df: Array | float) -> tuple[Floats, Floats]:
        """Return the moderated sigmas, and the inverses of their degrees of freedom."""
        expected = expected_sigma(df, self.sigma, self.typical_df, self.power)  # type: ignore[arg-type]
        return moderated(sigma, df, self.df, expected), 1 / (df + self.df)  # type: ignore[arg-type, return-value]


def pieces_of(block: Block) -> Iterator[Floats]:
    """Yield the block's elements that can enter a fit, a row each."""
    given = [np.broadcast_to(values, block.values.shape)[0] for values in (block.values, *block.operands)]
    for start in range(0, block.values.size, _PIECE):
        elements = np.array([values[start : start + _PIECE] for values in given], float)
        z, sigma, df = elements[:COVARIATES]
        is_present = ~np.isnan(elements[:COVARIATES]).any(axis=0)
        is_faulty = is_invalid(z, sigma) | (df < 0) | (is_present & ~np.isfinite(elements[COVARIATES:]).all(axis=0))
        if is_faulty.any():
            raise InvalidElementError
        yield elements[:, is_present & (sigma < np.inf)].T


class ElementSample(NamedTuple):
    """The distinct elements that have the least hashes. They depend on neither the data's order nor its chunks."""

    hashes: Array
    elements: Floats
    counts: Floats  # all 1 once any element has been left out, lest a common one outweigh the rest

    def merged(self, other: "ElementSample") -> "ElementSample":
        if len(self.hashes) > SAMPLE_SIZE:
            other = ElementSample(*(field[other.hashes < self.hashes[-1]] for field in other))
        hashes, elements, counts = map(np.concatenate, zip(self, other, strict=True))
        hashes, kept, index = np.unique(hashes, return_index=True, return_inverse=True)
        kept = kept[: SAMPLE_SIZE + 1]
        counts = np.ones(len(kept)) if len(kept) > SAMPLE_SIZE else np.bincount(index, counts).astype(float)
        return ElementSample(hashes[: len(kept)], elements[kept], counts)


def _extremes(block: Block) -> Iterator[list[Floats]]:
    """Yield minus the least of each covariate, and the greatest."""
    for elements in pieces_of(block):
        covariates = elements[:, COVARIATES:]
        is_tame = np.abs(covariates) < _WILD
        yield [(side * covariates).max(axis=0, where=is_tame, initial=-_WILD) for side in (-1, 1)]


def _hashed(origins: Floats, units: Floats, block: Block) -> Iterator[ElementSample]:
    for elements in pieces_of(block):
        with np.errstate(over="ignore"):
            patterns = ((elements - origins) / units).view(np.uint64)
        hashes = np.zeros(len(elements), np.uint64)
        for pattern in patterns.T:
            hashes += (pattern + (1 << _UNHASHED_BITS - 1)) >> _UNHASHED_BITS
            for _ in range(2):
                hashes *= np.uint64(_MIXER)
                hashes ^= hashes >> 31
        yield ElementSample(hashes, elements, np.ones(len(hashes)))


def sampled(n: int, covariates: int, least_sigma: float) -> Generator[Fold, Any, ElementSample]:
    """Run the passes that sample a vector. Values are hashed in their own units, lest the sample depend on those."""
    origins = np.zeros(COVARIATES + covariates)
    units = np.ones(len(origins))
    units[:DF] = least_sigma if 0 < least_sigma < math.inf else 1.0
    if covariates and n > SAMPLE_SIZE:
        below, above = yield Fold(_extremes, np.maximum, -_WILD, needs_host=True)
        is_spread = above + below > 0
        origins[COVARIATES:] = np.where(is_spread, -below, 0.0)
        units[COVARIATES:] = np.where(is_spread, above + below, 1.0)
    empty = ElementSample(np.empty(0, np.uint64), np.empty((0, len(units))), np.empty(0))
    return (yield Fold(functools.partial(_hashed, origins, units), ElementSample.merged, empty, needs_host=True))  # type: ignore[no-any-return]
