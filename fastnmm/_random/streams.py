"""The random stream that a seed names."""

import functools

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._engine import gpu
from fastnmm._engine.blocks import CACHE_LINE, aligned
from fastnmm._inputs import checks
from fastnmm._kernels.cpu.random import normals, quantile
from fastnmm._kernels.cpu.simd.tables import COLUMNS
from fastnmm._kernels.cuda import stream
from fastnmm._kernels.formulas.generator import END, KEY_WORDS
from fastnmm._kernels.formulas.quantile import ROWS
from fastnmm._types import Array, Floats

Seed = ArrayLike | np.random.SeedSequence | np.random.BitGenerator | np.random.Generator | None
Size = float | tuple[float, ...] | list[int]

# Their raw output is 64 bits wide, so it is what `Generator.integers` would give, in a tenth of the time.
WIDE_GENERATORS = frozenset({np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64})


@functools.cache
def quantile_table() -> Floats:
    """Return the table of cubics from which kernels compute the normal quantile."""
    size = ROWS * COLUMNS
    table = aligned(np.zeros(size + CACHE_LINE))[:size].reshape(ROWS, COLUMNS)
    quantile.build_table(table)
    return table


def new_key(rng: Seed, draws: int = 0) -> Array:
    """Return the key of the stream that `rng` names, of which the first `draws` are wanted."""
    require_room(draws)
    generator = checks.generator(rng)
    if type(generator.bit_generator) in WIDE_GENERATORS:
        return generator.bit_generator.random_raw(KEY_WORDS)
    return generator.integers(1 << 64, size=KEY_WORDS, dtype=np.uint64)


def require_room(draws: int) -> None:
    if draws > END:
        raise ValueError(f"the stream ends after {END:.3g} draws, and start, size and n reach past that")


def write_normals(key: Array, start: int, sigma: float, offset: int, out: Array) -> None:
    """Fill a flat array, wherever it lies, with sigma times the draws from `start + offset` on."""
    write = stream.normals if gpu.is_on_gpu(out) else normals.normals
    write(key, start + offset, sigma, quantile_table(), out)


def side_generator(key: Array, *branch: int) -> np.random.Generator:
    """Return a NumPy generator that depends on the key and the branch alone, and is independent of the stream."""
    return np.random.default_rng(np.random.SeedSequence(key.view(np.uint32), spawn_key=branch))
