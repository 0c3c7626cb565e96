"""The random stream that a seed names."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._engine import generate
from fastnmm._engine.blocks import CACHE_LINE, FLOAT64, Array, aligned
from fastnmm._inputs import checks
from fastnmm._kernels.cpu.random import normals, quantile, words
from fastnmm._kernels.cpu.simd.tables import COLUMNS

Seed = ArrayLike | np.random.SeedSequence | np.random.BitGenerator | np.random.Generator | None
Size = float | tuple[float, ...] | list[int]

# Their raw output is 64 bits wide, so it is what `Generator.integers` would give, in a tenth of the time.
WIDE_GENERATORS = frozenset({np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64})


@functools.cache
def quantile_table() -> Array:
    size = quantile.ROWS * COLUMNS
    table = aligned(np.zeros(size + CACHE_LINE))[:size].reshape(quantile.ROWS, COLUMNS)
    quantile.build_table(table)
    return table


def new_key(rng: Any, draws: int = 0) -> Array:
    """The key of the stream that `rng` names, of which the first `draws` are wanted."""
    require_room(draws)
    generator = checks.generator(rng)
    if type(generator.bit_generator) in WIDE_GENERATORS:
        return generator.bit_generator.random_raw(words.KEY_WORDS)
    return generator.integers(1 << 64, size=words.KEY_WORDS, dtype=np.uint64)


def require_room(draws: int) -> None:
    if draws > words.END:
        raise ValueError(f"the stream ends after {words.END:.3g} draws, and start, size and n reach past that")


def _write_normals(key: Array, start: int, sigma: float, offset: int, out: Array) -> None:
    normals.normals(key, start + offset, sigma, quantile_table(), out)


def writer(key: Array, start: int, sigma: float) -> generate.Writer:
    """What the engine needs to fill an array with sigma times the draws from `start` on."""
    return functools.partial(_write_normals, key, start, sigma)


def rows_of_normals(key: Array, rows: range, n: int, sigma: float = 1.0) -> Array:
    """These rows of the stream, when it is laid out n draws to a row."""
    return generate.new(writer(key, rows.start * n, sigma), (len(rows), n), FLOAT64, None)


def side_generator(key: Array, *branch: int) -> np.random.Generator:
    """A NumPy generator that depends on the key and the branch alone, and is independent of the stream."""
    return np.random.default_rng(np.random.SeedSequence(key.view(np.uint32), spawn_key=branch))
