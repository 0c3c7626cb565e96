"""How the engine is told to reduce a vector to a summary, or to search it in several passes."""

from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, Protocol

from fastnmm._kernels.compiler import Kernel
from fastnmm._types import Array


class Block(NamedTuple):
    """A piece of one vector, as a single row, and the operands for it."""

    values: Array
    operands: tuple[Any, ...]


class Reduction(Protocol):
    """One pass over a vector. It is pickled to run on a cluster.

    It may also have `summarise_on_gpu`, which takes blocks that lie on a GPU and returns the same summary on the host.
    Otherwise such blocks are copied to the host.
    """

    def summarise(self, blocks: Iterable[Block]) -> Any:
        """Return the summary of some consecutive blocks."""

    def merge(self, first: Any, second: Any) -> Any:
        """Return the summary of two stretches that follow each other. It may reuse the first."""


# Yields each pass that it wants, is sent its summary, and returns the vector's results. So it does not know whether its
# vector lies in memory, on disk or across a cluster.
Passes = Generator[Reduction, Any, tuple[Any, ...]]


class Search(NamedTuple):
    """A search for some results in each vector, in two forms. The first result is NaN unless all values are finite.

    `whole(block, operands, results)` searches short vectors, one in each row. `in_passes(n, capacity, *operands)`
    searches one vector of n values, of which it may hold `capacity` at a time.
    """

    whole: Kernel | None
    in_passes: Callable[..., Passes]
    results: int = 1
    dtype: type = float  # results that are objects are not tested for NaN
    whole_on_gpu: Kernel | None = None  # does what `whole` does, for a block on a GPU
    cost: int = 1  # of `whole`, in searches for a threshold; a costly one is shared out in shorter tasks


def capacity(nbytes: int) -> int:
    """Return how many float64 values a search of so many bytes may hold, twice over while they are joined.

    That is 32 MB and 8% of the data, which keeps within the promised 64 MB and 10%, and 256 MB at most.
    """
    return min((1 << 21) + nbytes // 200, 1 << 24)
