"""What every back end offers, and how it is told to reduce a vector to a summary, or to search it in passes."""

import abc
import functools
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastnmm._engine import chunked, gpu
from fastnmm._engine.blocks import working_dtype
from fastnmm._engine.chunked import Data
from fastnmm._engine.operands import Block, Operand, Operands
from fastnmm._engine.outputs import output
from fastnmm._kernels import CPU, Kernels
from fastnmm._kernels.compiler import Constants, Formula
from fastnmm._kernels.cpu.team import ALONE
from fastnmm._types import Array, Team


@dataclass
class Blocks:
    """Some consecutive blocks of one vector, which can be gone through once, and the means to work on them."""

    blocks: Iterable[Block]
    size: int
    kernels: Kernels = CPU
    team: Team = ALONE

    def __iter__(self) -> Iterator[Block]:
        return iter(self.blocks)


class Reduction(Protocol):
    """One pass over a vector. It is pickled to run on a cluster.

    If it has a true attribute `shares_out`, its kernels take a team, and it gets as much of the vector as it can at
    once. Otherwise threads each summarise a stretch. If it has a true `needs_host`, blocks on a GPU are copied to the
    host for it, which docs/gpu.md must say.
    """

    def summarise(self, blocks: Blocks) -> Any:
        """Return the summary of some consecutive blocks, in the host's memory."""

    def merge(self, first: Any, second: Any) -> Any:
        """Return the summary of two stretches that follow each other. It may reuse the first."""


# Yields each pass that it wants, is sent its summary, and returns the vector's results. So it does not know whether its
# vector lies in memory, on disk or across a cluster.
Passes = Generator[Reduction, Any, tuple[Any, ...]]


class Search(NamedTuple):
    """A search for some results in each vector, in two forms. The first result is NaN unless all values are finite.

    `whole(block, results, workers)` searches short vectors, one in each row, and writes a row of results for each.
    `in_passes(n, capacity, *operands)` searches one vector of n values, of which it may hold `capacity` at a time.
    `plain(team, values, *operands)` is a short cut for one plain vector, unless its first result is NaN.
    """

    whole: Callable[[Block, Array, int | None], None] | None
    in_passes: Callable[..., Passes]
    results: int = 1
    dtype: type = float  # results that are objects are not tested for NaN
    plain: Callable[..., tuple[float, ...]] | None = None
    # Whether short vectors cost far more to search than to copy. Then they are searched on the host, a few at a time.
    is_heavy: bool = False


def _single_pass(reduction: Reduction, n: int, capacity: int) -> Passes:
    return ((yield reduction),)


class Vectors(abc.ABC):
    """An array seen as its slices along `axis`, or as one vector if that is None. Errors call it `name`.

    An operand is a float, or an array that has the data's dimensions and broadcasts against it. Constants reach a
    kernel as they are. Results for each vector are operands too: a float if `axis` is None, and otherwise an array in
    which that axis has length 1.
    """

    def __init__(self, array: Data, axis: int | None, workers: int | None, name: str) -> None:
        self.array = array
        self.axis = axis
        self.workers = workers
        self.name = name

    @property
    def length(self) -> int:
        """Return the length of each vector."""
        return int(self.array.size if self.axis is None else self.array.shape[self.axis])

    @property
    def kept_shape(self) -> tuple[int, ...]:
        """Return the shape of an array with one entry for each vector."""
        return tuple([1 if self.axis in (None, axis) else length for axis, length in enumerate(self.array.shape)])

    @property
    def count(self) -> int:
        return 1 if self.axis is None else math.prod(self.kept_shape)

    def numbers(self) -> Operand:
        """Return each vector's place in the lists that `reduce` returns."""
        return 0.0 if self.axis is None else np.arange(float(self.count)).reshape(self.kept_shape)

    def computed(self, figures: Any) -> Any:
        """Return a small result, which may be lazy or on a GPU, in the host's memory."""
        return chunked.in_memory(figures, workers=self.workers)[0]

    def beside(self, operand: Operand) -> Operand:
        """Return an operand where the data lies, so that it can be combined with the others."""
        placed: Operand = gpu.beside(self.array, operand)
        return placed

    def shaped(self, figures: Operand, keepdims: bool) -> np.float64 | Array:
        """Return figures in the shape that a user asked for."""
        if self.axis is None and not keepdims:
            return np.float64(figures)
        spread = np.empty(self.kept_shape)
        spread[...] = figures
        return spread if keepdims else spread.squeeze(self.axis)[()]

    def require_values(self) -> None:
        if not self.length:
            where = "" if self.axis is None else f" along axis {self.axis}"
            raise ValueError(f"{self.name} is empty{where}")

    def require_finite(self) -> None:
        """Raise if a value is not finite. It costs a pass, so it is called only after a kernel has met such a value."""
        index = chunked.first_not_finite(self.array, self.workers)
        if index is not None:
            raise ValueError(f"{self.name} has a NaN or an infinity at index {index[0] if len(index) == 1 else index}")

    def check_out(self, out: Any) -> None:
        """Refuse a wrong `out` before the long part of a call."""
        if out is not None:
            output(out, self.array.shape, working_dtype(self.array.dtype), self.array)

    def whole(self, purpose: str, alternative: str) -> Array:
        """Return the array on the host, for work that needs all of it. A chunked one is refused."""
        if chunked.is_chunked(self.array):
            raise ValueError(
                f"{purpose} needs all of {self.name}, which is chunked; {alternative}, or load it if it fits"
            )
        return gpu.to_host(self.array)  # type: ignore[no-any-return]

    def map(
        self,
        formula: Formula,
        *operands: Operand,
        constants: Constants = (),
        out: Any = None,
        dtype: np.dtype[Any] | None = None,
        cost: int = 1,
    ) -> Array:
        """Return the formula of each element, by default in the working dtype. It is lazy if the data is.

        A formula that `cost`s so many times as much as a threshold is run in shorter calls, so that Ctrl-C is not kept
        waiting.
        """
        result: Array = self._map(formula, operands, constants, out, dtype or working_dtype(self.array.dtype), cost)
        return result

    def total(self, formula: Formula, *operands: Operand, constants: Constants = ()) -> Operand:
        """Return the sum of the formula over each vector, whose values must be finite."""
        totals = self._totals(formula, operands, constants)
        if self.axis is None:
            figures: Operand = totals[0]
            finite = math.isfinite(figures)
        else:
            figures = totals.reshape(self.kept_shape)
            finite = bool(np.isfinite(figures).all())
        if not finite:
            self.require_finite()
        return figures

    def reduce(self, reduction: Reduction, *operands: Operand) -> list[Any]:
        """Return the summary of each vector, in C order."""
        if not self.array.size:
            return [reduction.summarise(Blocks([], 0)) for _ in range(self.count)]
        search = Search(None, functools.partial(_single_pass, reduction), dtype=object)
        return list(self._results(search, (), operands)[:, 0])

    def search(self, search: Search, *operands: Operand, alongside: Operands = ()) -> list[Operand]:
        """Return each result of a search of each vector, whose values must be finite.

        The operands have one value for each vector. Those `alongside` may have one for each element: they follow the
        others into a search of whole vectors, and come with the blocks in a pass.
        """
        if self.array.size:
            results = self._results(search, operands, alongside)
        else:
            self.require_values()
            results = np.empty((0, search.results))

        if self.axis is None:
            figures: list[Operand] = results[0].tolist()
            failed = search.dtype is float and math.isnan(figures[0])
        else:
            figures = [column.reshape(self.kept_shape) for column in results.T]
            failed = search.dtype is float and bool(np.isnan(figures[0]).any())
        if failed:
            self.require_finite()
        return figures

    def _capacity(self) -> int:
        """Return how many float64 values the search of a vector may hold, twice over while they are joined.

        That is 32 MB and 8% of the data, which keeps within the promised 64 MB and 10%, and 256 MB at most.
        """
        return min((1 << 21) + self.length * int(self.array.itemsize) // 200, 1 << 24)

    def _starter(self, search: Search, operands: Operands, capacity: int) -> Callable[[int], Passes]:
        """Return a function that starts the search in passes of the vector with a given number."""
        columns = [np.full(self.kept_shape, value) for value in chunked.in_memory(*operands, workers=self.workers)]
        return lambda row: search.in_passes(self.length, capacity, *[float(column.item(row)) for column in columns])

    @abc.abstractmethod
    def _map(self, formula: Formula, operands: Operands, constants: Constants, out: Any, dtype: Any, cost: int) -> Any:
        """Do what `map` says."""

    @abc.abstractmethod
    def _totals(self, formula: Formula, operands: Operands, constants: Constants) -> Array:
        """Return the sum of each vector, in a flat array."""

    @abc.abstractmethod
    def _results(self, search: Search, operands: Operands, alongside: Operands) -> Array:
        """Return a row of results for each vector."""
