"""The data, sorted and in groups of tied x, without the rows that are only copies of others."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Counts = NDArray[np.intp]

# That this many counts of real repeats share a divisor has a chance of about 2⁻²⁰.
ROWS_TO_TRUST_A_DIVISOR = 20
# Fewer repeated values than this may be a floor or a ceiling of the instrument, and so few copies do no harm.
LEAST_COPIED_VALUES = 5
# Repeats are copies when they are this many times as common as chance would make them.
TIMES_CHANCE = 10


@dataclass(frozen=True, eq=False)
class Rows:
    """Order within a group of tied x means nothing, so only its mean and its scatter count."""

    x: Floats
    y: Floats
    starts: Counts  # of the groups
    sizes: Counts

    @classmethod
    def of(cls, x: Floats, y: Floats) -> Self:
        order = np.argsort(x)
        if (np.diff(x[order]) == 0).any():
            order = np.lexsort((y, x))  # by y too, so that not even rounding depends on the order of the rows
        return cls._of_sorted(x[order], y[order])

    @classmethod
    def _of_sorted(cls, x: Floats, y: Floats) -> Self:
        starts = np.flatnonzero(np.append(True, x[1:] != x[:-1]))
        return cls(x, y, starts, np.diff(starts, append=x.size))

    @property
    def count(self) -> int:
        return self.x.size

    @property
    def distinct_x(self) -> Floats:
        return self.x[self.starts]

    @property
    def tie_freedom(self) -> int:
        """The degrees of freedom within the groups."""
        return self.count - self.starts.size

    def group_means(self, values: Floats) -> Floats:
        return np.asarray(np.add.reduceat(values, self.starts) / self.sizes)

    def scatter(self, values: Floats) -> float:
        """The sum of squares within the groups."""
        return float(np.sum((values - self.group_means(values).repeat(self.sizes)) ** 2))

    def without_copies(self) -> Self:
        """A row that a join or a resampling has copied is one measurement, and its copy is no sign of low noise.

        But rounded or counted y repeat by chance, and those repeats are real measurements.
        """
        firsts = np.flatnonzero(np.append(True, (self.x[1:] != self.x[:-1]) | (self.y[1:] != self.y[:-1])))
        if firsts.size in (1, self.count):  # one row alone could not show its noise
            return self
        distinct = self._of_sorted(self.x[firsts], self.y[firsts])
        repeats = np.diff(firsts, append=self.count)

        if not distinct.tie_freedom:  # noise would have shown somewhere
            return distinct
        if distinct.count >= ROWS_TO_TRUST_A_DIVISOR:
            repeats //= np.gcd.reduce(repeats)
        if _are_beyond_chance(distinct, repeats):
            return distinct
        return self._of_sorted(distinct.x.repeat(repeats), distinct.y.repeat(repeats))


def _are_beyond_chance(distinct: Rows, repeats: Counts) -> bool:
    """Whether two rows at one x have the same y far more often than two real measurements would."""
    if np.unique(distinct.y[repeats > 1]).size < LEAST_COPIED_VALUES:
        return False
    counts = repeats.astype(np.float64)
    group_sizes = np.add.reduceat(counts, distinct.starts)
    observed = np.sum(counts * (counts - 1)) / np.sum(group_sizes * (group_sizes - 1))

    # Where the curve is flat, rows at neighbouring x show the chance, whatever the law of the noise.
    groups = np.arange(group_sizes.size).repeat(distinct.sizes)
    by_value = np.lexsort((groups, distinct.y))
    matches = (np.diff(distinct.y[by_value]) == 0) & (np.diff(groups[by_value]) == 1)
    matching_pairs = np.sum(counts[by_value][1:] * counts[by_value][:-1], where=matches)
    among_neighbours = matching_pairs / max(np.sum(group_sizes[1:] * group_sizes[:-1]), 1)

    # Where it is steep, the chance is that of two normals being rounded to one value.
    resolution = np.diff(np.unique(distinct.y)).min()
    spread = math.sqrt(distinct.scatter(distinct.y) / distinct.tie_freedom)
    by_rounding = resolution / max(2 * math.sqrt(math.pi) * spread, resolution)

    return bool(observed > TIMES_CHANCE * max(among_neighbours, by_rounding))
