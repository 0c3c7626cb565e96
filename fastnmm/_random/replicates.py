"""The data of a simulation. Replicate r depends on the key and on r alone."""

import bisect
import copy
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from fastnmm._engine import blas, gpu
from fastnmm._engine.operands import Operand
from fastnmm._inputs import checks
from fastnmm._inputs.covariance import Covariance
from fastnmm._inputs.estimators import parameters_of
from fastnmm._inputs.foreign import is_labelled
from fastnmm._inputs.labels import Labels, elementwise, labels_of, pairwise, positions, reordered
from fastnmm._kernels.formulas.stream import Replicates
from fastnmm._random import streams
from fastnmm._types import Array, Floats

# These three define the seeded results: to change one is to change them.
# Each function gets generators of its own, so that a study can change one and keep the draws of the others.
BRANCHES = {"mu": 0, "noise": 1, "sigma": 2, "estimator": 3}
BLOCK_VALUES = 1 << 18  # in a block of replicates, at most, unless it has just one
# The first blocks end at these numbers, so that a short study has short blocks. The rest are as long as the greatest of
# them that fits. They are round, so that most studies end where a block does.
BLOCK_ENDS = 8, 20, 40, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000, 100_000, 200_000, 500_000

KEPT = 1 << 20  # values that are drawn ahead, for several estimators to share, or for one that shares out its rows
PYTHON_ROWS = 128  # in a task that calls Python for each replicate, so that the progress bar keeps up


def block_of(number: int, most_rows: int) -> range:
    """Return the block that holds a replicate. Blocks do not depend on where a study starts or stops."""
    ends = [0, *BLOCK_ENDS[: bisect.bisect(BLOCK_ENDS, most_rows)]]
    if number < ends[-1]:
        place = bisect.bisect(ends, number)
        return range(ends[place - 1], ends[place])
    length = ends[-1] or 1 << int(math.log2(most_rows))
    start = number - number % length
    return range(start, start + length)


def by_blocks(numbers: range, most_rows: int) -> Iterator[tuple[range, range]]:
    """Yield each block that holds some of these replicates, and those that it holds."""
    while numbers:
        block = block_of(numbers.start, most_rows)
        piece = numbers[: block.stop - numbers.start]
        yield block, piece
        numbers = numbers[len(piece) :]


def rows_of(numbers: range, among: range) -> slice:
    """Return where some replicates lie in an array that has a row for each of `among`."""
    return slice(numbers.start - among.start, numbers.stop - among.start)


class DrawnBatch(NamedTuple):
    """Consecutive replicates, one in each row. An array of means or sigmas that all of them share has just one row."""

    numbers: range
    z: Floats
    mu: Floats
    sigma: Operand  # a float if it is one number for all, and one column if it is a number for each

    def part(self, numbers: range) -> Self:
        """Return some of the replicates, as views. If some lie beyond this batch, they are copies of the nearest.

        That pads a block. A matrix product rounds the rows at its edges differently, and in a whole block a replicate
        always has one place.
        """
        rows: Any = rows_of(numbers, self.numbers)
        if rows.start < 0 or rows.stop > len(self.numbers):
            rows = gpu.beside(self.z, np.arange(rows.start, rows.stop).clip(0, len(self.numbers) - 1))
        given: Any = self.mu, self.sigma
        mu, sigma = (each if isinstance(each, float) or len(each) == 1 else each[rows] for each in given)
        return type(self)(numbers, self.z[rows], mu, sigma)

    def sigmas(self) -> list[Operand]:
        """Return each replicate's sigma, as a float or a vector."""
        if isinstance(self.sigma, float):
            return [self.sigma] * len(self.z)
        rows = self.sigma[:, 0].tolist() if self.sigma.shape[1] == 1 else list(self.sigma)
        return rows * (len(self.z) if len(rows) == 1 else 1)


def generator(key: Array, name: str, number: int) -> np.random.Generator:
    """Return a function's generator for a replicate, or for the block that starts there. It is not the stream."""
    seed = np.random.SeedSequence(key.view(np.uint32), spawn_key=(BRANCHES[name], number))
    return np.random.Generator(np.random.PCG64(seed))


class DrawingFunction:
    """A user's `mu`, `sigma` or `noise` function, and what its signature says about how to call it."""

    def __init__(self, function: Callable[..., Any], name: str, key: Array) -> None:
        self.function = function
        self.name = name
        self.key = key
        self.shape: tuple[int, ...] = ()  # of what it returns for one replicate

        # A parameter that has a default keeps it, as in `lambda rng, sigma=sigma: ...`.
        after_rng = list(parameters_of(function).values())[1:]
        wanted = [each.name for each in after_rng if each.default is inspect.Parameter.empty]
        self.takes_replicates = "replicates" in wanted
        other = {"mu": "sigma", "sigma": "mu"}.get(name)
        self.depends_on = other if other in wanted else None
        self.takes_shape_second = name == "noise" and wanted[:1] != ["replicates"]
        offered = {"replicates", other, "shape" if name == "noise" and not self.takes_shape_second else None}
        self.keywords = [each for each in wanted if each in offered]

    def call(self, number: int, count: int, other: Operand | None) -> Any:
        """Return the result for a replicate, or for a block of `count`, given the `other` of mu and sigma for it."""
        own = other.copy() if isinstance(other, np.ndarray) else other
        keywords = {name: {"replicates": count, "shape": self.shape}.get(name, own) for name in self.keywords}
        rng = generator(self.key, self.name, number)
        return self.function(rng, self.shape, **keywords) if self.takes_shape_second else self.function(rng, **keywords)

    def example(self, other: Operand | None) -> Any:
        """Return one replicate's result, which shows the shape and the labels of them all."""
        if not self.takes_replicates:
            return self.call(0, 1, other[()] if isinstance(other, np.ndarray) else other)
        count = 2  # since many libraries drop an axis of length 1
        block = self.call(0, count, _as_rows(other, count))
        if np.shape(block)[:1] != (count,) or not 1 + (self.name == "mu") <= np.ndim(block) <= 2:
            raise ValueError(f"{self.name} returned shape {np.shape(block)} for {count} replicates, not a row for each")
        return getattr(block, "iloc", block)[0]

    def rows(self, numbers: range, block: range, others: Operand | None, labels: Labels | None) -> Floats:
        """Return a row for each of some replicates of a block. `others` has one for each too, or is one number."""
        name = f"the result of {self.name}"
        if self.takes_replicates:
            returned = self.call(block.start, len(block), others)
            rows = checks.in_memory(returned, name)
            if labels is not None and is_labelled(returned) and rows.ndim == 2 and self.shape != (1,):
                rows = reordered(rows, positions(labels_of(returned).axes[1], labels, 0, self.name), axis=1)
            self._require_shape(rows, (len(block), *self.shape), f"the {len(block)} replicates from {block.start}")
            return rows[rows_of(numbers, block)].astype(np.float64, copy=False)

        rows = np.empty((len(numbers), *self.shape))
        for row, number in enumerate(numbers):
            values = self.call(number, 1, others[row] if isinstance(others, np.ndarray) else others)
            if type(values) is not np.ndarray or values.dtype != rows.dtype or values.shape != self.shape:
                values = checks.in_memory(elementwise(values, self.name, labels), name)
                if self.name == "sigma" and values.size == 1 and values.ndim < 2:
                    values = values.reshape(())
                self._require_shape(values, self.shape, f"replicate {number}")
            rows[row] = values
        return rows

    def _require_shape(self, values: Array, wanted: tuple[int, ...], where: str) -> None:
        if values.shape != wanted:
            raise ValueError(f"{self.name} returned shape {values.shape} for {where}, and not {wanted}")


def _as_rows(value: Operand | None, count: int) -> Operand | None:
    """Return an array as so many rows, and a float as it is."""
    return np.broadcast_to(value, (count, *value.shape)) if isinstance(value, np.ndarray) else value


def aligned_covariance(cov: Any, found: list[Covariance], labels: Labels | None, n: int | None) -> Covariance:
    """Return `cov` in the order of the labels. Its root is as large as it is, so scenarios share those `found`."""
    matrix = pairwise(cov, "cov", labels)
    for each in found:
        if n in (None, each.sigma.size) and np.array_equal(each.matrix, checks.in_memory(matrix, "cov")):  # type: ignore[arg-type]
            return each
    found.append(Covariance.checked(matrix, n))
    return found[-1]


class Model:
    """How replicates are drawn: mu + sigma·noise, or mu + root·noise. A random `mu` or `sigma` is one example."""

    def __init__(self, key: Array, mu: Any, sigma: Any, cov: Callable[..., Covariance] | None, noise: Any) -> None:
        if (sigma is None) == (cov is None):
            raise ValueError("give exactly one of sigma and cov")
        if noise is not None and not callable(noise):
            raise TypeError(f"noise must be a function of (rng, shape), not {noise!r}")
        self.key = key
        given = {"sigma": sigma, "mu": mu, "noise": noise}
        functions = [DrawingFunction(function, name, key) for name, function in given.items() if callable(function)]
        if sum(each.depends_on is not None for each in functions) > 1:
            raise TypeError("mu takes sigma and sigma takes mu, so neither can be drawn first; drop one parameter")
        self.functions = {each.name: each for each in sorted(functions, key=lambda each: each.depends_on is not None)}

        self.covariance_root: Floats | None = None
        if draw_mu := self.functions.get("mu"):
            mu = draw_mu.example(self._sigma_before_mu(sigma, cov) if draw_mu.depends_on else None)
        self.labels = labels_of(mu) if is_labelled(mu) else None
        means = checks.finite_floats(elementwise(mu, "mu", None), "mu", ndim=1)
        self.mu = np.require(means, requirements=["C", "A", "W"])
        if not self.mu.size:
            raise ValueError("mu is empty")

        if cov is not None:
            correlated = cov(self.labels, self.mu.size)
            self.sigma = correlated.sigma_argument(self.mu.shape)
            self.covariance_root = correlated.root
        else:
            if "sigma" in self.functions:
                sigma = self.functions["sigma"].example(self.mu)
            self.sigma = checks.parameter(gpu.to_host(elementwise(sigma, "sigma", self.labels)), "sigma", self.mu)

        for name, function in self.functions.items():
            function.shape = self.mu.shape
            if name == "sigma" and isinstance(self.sigma, float):
                function.shape = np.shape(sigma) if function.takes_replicates else ()

        self.python_functions = [each.function for each in functions]
        # The means are fixed, and the noise is independent and normal with one fixed sigma.
        self.is_plain = isinstance(self.sigma, float) and cov is None and not functions
        # A part of a block takes as long to draw as all of it.
        self.draws_blocks = cov is not None or any(each.takes_replicates for each in functions)
        self._place(None)

    def _place(self, device: gpu.Device) -> Self:
        self.device = device
        self.kernels = gpu.kernels_on(device)
        self.batch_rows: int = max(self.kernels.stream.DRAWN_AT_ONCE // self.mu.size, 1)  # for a call of an estimator
        return self

    def _sigma_before_mu(self, sigma: Any, cov: Callable[..., Covariance] | None) -> Operand:
        """Return a sigma for the example of a `mu` that takes one. It cannot yet be checked against the means."""
        if cov is not None:
            sigma = cov(None, None).sigma_argument((-1,))
        draw = self.functions.get("sigma")
        values = checks.values(draw.example(None) if draw else sigma, "sigma").astype(np.float64)
        if values.size != 1 or (draw and draw.takes_replicates):
            return values
        return values.reshape(()) if draw else values.item()

    def kept_rows(self, threads: int) -> int:
        return int(max(KEPT // self.mu.size, self.batch_rows, threads))

    def batches(self, numbers: range) -> list[range]:
        """Return the replicates, cut wherever a block of up to `batch_rows` ends."""
        return [piece for _, piece in by_blocks(numbers, self.batch_rows)]

    def pieces(self, numbers: range, threads: int) -> list[range]:
        """Cut replicates into tasks that draw them."""
        is_shared_by_rows = threads > 1 and not self.draws_blocks
        return streams.in_pieces(numbers, PYTHON_ROWS, threads) if is_shared_by_rows else self.batches(numbers)

    def on(self, device: gpu.Device) -> Self:
        """Return the model whose replicates lie on a device. The user's functions still get and return NumPy arrays."""
        return self if device == self.device else copy.copy(self)._place(device)

    def for_kernels(self, first: int) -> Replicates:
        """Return what a kernel needs to draw the replicates of a plain model, from the one numbered `first` on."""
        return Replicates(self.key, streams.quantile_table(), self.mu, float(self.sigma), first)

    def empty(self, numbers: range) -> DrawnBatch:
        """Return room for these replicates, with whatever is not random already in place."""
        z = gpu.empty((len(numbers), self.mu.size), np.float64, self.device)

        def room(name: str, example: Operand) -> Any:
            if name in self.functions:
                return gpu.empty((len(z), np.size(example)), np.float64, self.device)
            return example if isinstance(example, float) else gpu.beside(z, example[np.newaxis])

        return DrawnBatch(numbers, z, room("mu", self.mu), room("sigma", self.sigma))

    def draw(self, numbers: range, room: DrawnBatch | None = None) -> DrawnBatch:
        """Return these replicates, in their part of `room` if that is given."""
        batch = self.empty(numbers) if room is None else room.part(numbers)
        _, z, mu, sigma = batch
        is_scaled = isinstance(sigma, float) and self.covariance_root is None and "noise" not in self.functions
        if "noise" not in self.functions:
            scale = float(sigma) if is_scaled else 1.0
            streams.write_normals(self.key, numbers.start * z.shape[1], scale, 0, z.reshape(-1))
        if self.functions:
            for block, piece in by_blocks(numbers, max(BLOCK_VALUES // self.mu.size, 1)):
                self._call_functions(block, batch.part(piece))

        if self.covariance_root is not None:
            for block, piece in by_blocks(numbers, self.batch_rows):
                part = batch.part(piece)
                part.z[:] = blas.product(part.part(block).z, self.covariance_root.T)[rows_of(piece, block)]
        elif not is_scaled:
            z *= sigma
        self.kernels.losses.add_means(z, mu)
        return batch

    def _call_functions(self, block: range, batch: DrawnBatch) -> None:
        """Fill in what the user's functions draw, for replicates of one block."""
        needs_all = any(each.takes_replicates and each.depends_on in self.functions for each in self.functions.values())
        numbers = block if needs_all else batch.numbers
        places: dict[str, Any] = {"mu": batch.mu, "sigma": batch.sigma, "noise": batch.z}
        drawn: dict[str, Floats] = {}
        for name, function in self.functions.items():
            others: Operand | None = drawn.get(function.depends_on or "")
            if others is None and function.depends_on:
                fixed = self.mu if name == "sigma" else self.sigma
                others = _as_rows(fixed, len(block if function.takes_replicates else numbers))
            drawn[name] = function.rows(numbers, block, others, self.labels)

            rows = drawn[name][rows_of(batch.numbers, numbers)].reshape(len(batch.z), -1)
            if name != "sigma":
                require_finite_rows(rows, name, batch.numbers)
            elif not 0 <= rows.min() <= rows.max() < math.inf:
                for row, number in zip(rows, batch.numbers, strict=True):
                    checks.values(row, f"the sigma of replicate {number}")
            places[name][:] = gpu.beside(batch.z, rows)


def require_finite_rows(rows: Array, source: str, numbers: range) -> None:
    if found := checks.first_not_finite(rows):
        row, index = found
        raise ValueError(f"{source} returned a NaN or an infinity at index {index} of replicate {numbers[row]}")
