"""How the engine is told to reduce a vector to a summary, or to search it in several passes."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from fastnmm._engine.operands import Block
from fastnmm._kernels import CPU, Kernels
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


def capacity(nbytes: int) -> int:
    """Return how many float64 values a search of so many bytes may hold, twice over while they are joined.

    That is 32 MB and 8% of the data, which keeps within the promised 64 MB and 10%, and 256 MB at most.
    """
    return min((1 << 21) + nbytes // 200, 1 << 24)
