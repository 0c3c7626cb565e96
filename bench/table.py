"""The table of what is measured: races against a peer, and figures of quality. `rows/` fills it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.testing import assert_allclose

import fastnmm as nm

MB = 10**6
SAMPLING_ERROR = 6  # over ∛n, which is how slowly the best threshold settles


def same(ours, theirs):
    assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)


@dataclass
class Race:
    """Two calls on the same data, and how to check that their results agree.

    Memory is the whole peak of a call. So where the result is large, `into` is our call writing to an `out` array.
    """

    ours: Callable
    peer: Callable
    agree: Callable = same
    memory: float | None = None  # our limit in bytes, beyond input and output
    peer_share: float = 1  # of our elements, where the peer is our own call on less data
    into: Callable | None = None  # takes an array like our result


@dataclass
class Row:
    work: str
    peer: str
    size: int
    floor: float
    goal: float | None
    prepare: Callable[[int], Race]

    @property
    def name(self):
        return f"{self.work} / {self.peer}".replace("`", "")

    key = name  # under which its figures are saved

    @property
    def function(self):
        """Return the function or the command that is timed, which is the first that `work` names."""
        return self.work.split("`")[1].partition("(")[0]

    @property
    def is_against_ourselves(self):
        return self.peer.startswith(("itself", "our ", "the same, cache"))


@dataclass
class Figure:
    """A seeded measure of quality, which every machine should reproduce."""

    table: str
    name: str
    floor: float
    goal: float | None
    lower_is_better: bool
    needs_real_data: bool  # then `measure` is given the folder
    measure: Callable

    @property
    def key(self):
        return f"{self.table}: {self.name}"

    def reaches(self, value, target):
        return value <= target if self.lower_is_better else value >= target


ROWS = []
FIGURES = []


def row(work, peer, size, floor, goal=None, /, **options):
    """Add a race to the table: `prepare(size, **options)` returns it."""

    def add(prepare):
        ROWS.append(Row(work, peer, size, floor, goal, functools.partial(prepare, **options)))
        return prepare

    return add


def figure(table, name, *, floor, goal=None, lower_is_better=False, needs_real_data=False):
    """Add a figure of quality to the table: `measure()` returns it."""

    def add(measure):
        FIGURES.append(Figure(table, name, floor, goal, lower_is_better, needs_real_data, measure))
        return measure

    return add


def power(exponent):
    return "10" + "⁰¹²³⁴⁵⁶⁷⁸⁹"[exponent]


@functools.lru_cache(2)
def sparse(n, dtype=np.float64):
    """Return standard normals, with 3 added to a random tenth."""
    z, rng = nm.normal(n, rng=0, dtype=dtype), np.random.default_rng(0)
    for part in np.array_split(z, n // 10**7 + 1):
        part += 3 * (rng.integers(10, size=part.size, dtype=np.uint8) == 0)
    return z


def search_memory(z):
    return 64 * MB + z.nbytes / 10


def growth(name, call, memory, takes_out=False, call_from=None):
    """Add a row that asks ten times the data to take ten times as long, or little more.

    `call_from(part, start)` gives the result for a part of the data, if that depends on where the part starts.
    """
    call_from = call_from or (lambda part, start: call(part))

    @row(f"`{name}`, 10⁹ float32", "itself on 10⁸, per element", 10**9, 1 / 1.3)
    def prepare(n):
        z = sparse(n, np.float32)
        into = (lambda out: call(z, out=out)) if takes_out else None
        agree = functools.partial(agrees_with_each_tenth, z, call_from)
        return Race(lambda: call(z), lambda: call(z[: n // 10]), agree, memory(z), peer_share=0.1, into=into)


def agrees_with_each_tenth(z, call_from, result, _):
    """Check all of a result against calls on each tenth of the data, within the sampling error of a fit to a tenth."""
    tenth = z.size // 10
    for start in range(0, z.size, tenth):
        part = slice(start, start + tenth)
        errors = (result[part] if np.ndim(result) else result) - call_from(z[part], start)
        assert np.sqrt(np.mean(errors**2)) < SAMPLING_ERROR / tenth ** (1 / 3)
