"""Elements with their degrees of freedom and covariates: a sample of them, and the prior of their variances."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fastnmm._engine.vectors import Block
from fastnmm._kernels.formulas.bayes import moderated
from fastnmm._kernels.formulas.bayes_cells import is_invalid
from fastnmm._types import Array, Floats

SAMPLE_SIZE = 1 << 15  # enough to fix a few parameters to half a percent of the data's spread

_PIECE = 1 << 14  # elements that are worked on at a time, so that their arrays stay in the cache
_UNHASHED_BITS = 20  # the last of a float's, which another unit of measure may change
_MIXER = 0xBF58476D1CE4E5B9  # an odd multiplier of SplitMix64's
_TIE = 1e-6  # of the median sigma: a smaller one comes from ties and rounding, and would ruin the moments of the logs
_MOST_DF = 1e9

Z, SIGMA, DF, COVARIATES = range(4)  # the columns of an array of elements


class VariancePrior(NamedTuple):
    """An inverse gamma distribution, as the degrees of freedom and the sigma that it adds to each element's."""

    df: float = 0.0
    sigma: float = 0.0

    @classmethod
    def fitted_to(cls, elements: Floats, counts: Floats) -> Self:
        """Match the moments of the log variances, after Smyth (2004)."""
        from scipy import optimize, special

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

        logs = 2 * np.log(sigma) - special.digamma(shapes) + np.log(shapes)
        mean = np.average(logs, weights=weights)
        variance = np.sum(weights * (logs - mean) ** 2) / max(weights.sum() - 1, 1)
        excess = variance - np.average(special.polygamma(1, shapes), weights=weights)

        # An element can borrow no more than the others hold, and equal sigmas are one estimate.
        shape = np.average(shapes, weights=weights) * max(len(np.unique(sigma)) - 1, not is_known.all())
        if not shape:
            return cls()
        if excess > special.polygamma(1, shape):
            shape = optimize.brentq(lambda shape: special.polygamma(1, shape) - excess, excess**-0.5 / 2, shape)
        return cls(2 * float(shape), math.exp((mean + special.digamma(shape) - math.log(shape)) / 2))

    def moderate(self, sigma: Array, df: Array | float) -> tuple[Floats, Floats]:
        """Return the moderated sigmas, and the inverses of their degrees of freedom."""
        return moderated(sigma, df, self.df, self.sigma), 1 / (df + self.df)  # type: ignore[arg-type, return-value]


def pieces_of(block: Block, columns: int) -> Iterator[tuple[Floats, bool]]:
    """Yield the block's elements that can enter a fit, a row each, and whether all the others are valid too."""
    given = [np.broadcast_to(values, block.values.shape)[0] for values in (block.values, *block.operands)[:columns]]
    for start in range(0, block.values.size, _PIECE):
        elements = np.array([values[start : start + _PIECE] for values in given], float)
        z, sigma, df = elements[:COVARIATES]
        is_present = ~np.isnan(elements[:COVARIATES]).any(axis=0)
        is_faulty = is_invalid(z, sigma) | (df < 0) | (is_present & ~np.isfinite(elements[COVARIATES:]).all(axis=0))
        yield elements[:, is_present & (sigma < np.inf) & ~is_faulty].T, not is_faulty.any()


class ElementSample(NamedTuple):
    """The distinct elements that have the least hashes. They depend on neither the data's order nor its chunks."""

    hashes: Array
    elements: Floats
    counts: Floats  # all 1 once any element has been left out, lest a common one outweigh the rest
    valid: bool


def _hashes(elements: Floats, least_sigma: float) -> Array:
    hashes = np.zeros(len(elements), np.uint64)
    for column, values in enumerate(elements.T):
        with np.errstate(over="ignore"):
            pattern = (values / (least_sigma if column < DF else 1.0)).view(np.uint64)
        hashes += (pattern + (1 << _UNHASHED_BITS - 1)) >> _UNHASHED_BITS
        for _ in range(2):
            hashes *= np.uint64(_MIXER)
            hashes ^= hashes >> 31
    return hashes


@dataclass(frozen=True)
class Sampling:
    """The reduction of a vector to a sample. Its operands are sigma, df, the covariates and the least sigma."""

    columns: int

    def summarise(self, blocks: Iterable[Block]) -> ElementSample:
        sample = ElementSample(np.empty(0, np.uint64), np.empty((0, self.columns)), np.empty(0), True)
        for block in blocks:
            least_sigma = block.operands[-1].item()
            for elements, valid in pieces_of(block, self.columns):
                hashes = _hashes(elements, least_sigma if 0 < least_sigma < np.inf else 1.0)
                if len(sample.hashes) > SAMPLE_SIZE:
                    is_low = hashes < sample.hashes[-1]
                    hashes, elements = hashes[is_low], elements[is_low]
                sample = self.merge(sample, ElementSample(hashes, elements, np.ones(len(hashes)), valid))
        return sample

    def merge(self, first: ElementSample, second: ElementSample) -> ElementSample:
        hashes, elements, counts = map(np.concatenate, zip(first[:3], second[:3], strict=True))
        hashes, kept, index = np.unique(hashes, return_index=True, return_inverse=True)
        kept = kept[: SAMPLE_SIZE + 1]
        counts = np.ones(len(kept)) if len(kept) > SAMPLE_SIZE else np.bincount(index, counts).astype(float)
        return ElementSample(hashes[: len(kept)], elements[kept], counts, first.valid and second.valid)
