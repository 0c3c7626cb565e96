"""A user's `numba.njit` functions inside the compiled loop, against the same functions called from Python."""

import collections
import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import fastnmm as nm
from fastnmm._random.scorers import CompiledScorer, Scorer
from tests.conftest import output_of, python

pytestmark = pytest.mark.filterwarnings("error::numba.NumbaWarning")

MU = np.linspace(-1, 2, 11)


@numba.njit
def garrote(z, sigma, strength=1.0):
    for i in range(z.size):
        z[i] *= max(1 - strength / z[i] ** 2, 0)
    return z / (1 + sigma)


@numba.njit
def reverse(z):
    return z[::-1]


@numba.njit
def weighted(weights, z):
    return weights * z


@numba.njit
def by_rows(z, sigma, axis):
    return z * (axis + 2) / (1 + sigma) * (z.ndim == 2)


@numba.njit
def ends(z, sigma):
    return z[0] - sigma, z[0] + sigma


@numba.njit
def covered(interval, mu):
    return interval[0] < mu[0] < interval[1]


@numba.njit
def vandal(estimate, mu, index=0):
    estimate[0] += 1
    mu[0] -= 1
    return estimate[index] - mu[index]


Ends = collections.namedtuple("Ends", ["lower", "upper"])


@numba.njit
def nested_ends(z):
    return 1, Ends(z - 1, z + 1)


@numba.njit
def nested_vandal(result, mu):
    result[1].upper[0] += result[0]
    return result[1].upper[0] - mu[0]


@numba.njit
def faulty(z, fault):
    if z[0] > 2:
        if fault == 0:
            raise KeyError("mine", z[0])
        if fault == 1:
            return z[1:]
        z[3] = np.nan if fault == 2 else 1 / (fault - 3)
    return z


def in_python(function):
    if isinstance(function, dict):
        return {name: in_python(each) for name, each in function.items()}
    if isinstance(function, partial):
        return partial(in_python(function.func), *function.args, **function.keywords)
    if not numba.extending.is_jitted(function):
        return function
    return functools.wraps(function.py_func)(lambda *arguments, **keywords: function(*arguments, **keywords))


CASES = {
    "plain": {"estimator": {k: partial(garrote, strength=k) for k in (0.5, 2.0)}},
    "a view of its input": {"estimator": reverse},
    "a bound array": {"estimator": partial(weighted, np.linspace(0, 1, 11))},
    "axis": {"estimator": by_rows},
    "random means and sigma": {"mu": lambda rng: rng.normal(size=11), "sigma": lambda rng: rng.uniform(1, 2)},
    "a sigma each": {"sigma": np.linspace(1, 2, 11)},
    "cov": {"sigma": None, "cov": 0.5 + 0.5 * np.eye(11)},
    "a tuple for the loss": {"estimator": ends, "loss": covered},
    "two losses": {"loss": {"first": vandal, "second": partial(vandal, index=0)}},
    "arrays in a tuple": {"estimator": nested_ends, "loss": {"first": nested_vandal, "second": nested_vandal}},
    "ours with a loss": {
        "estimator": {"a": nm.james_stein, "b": partial(nm.soft_threshold, threshold=1)},
        "loss": vandal,
    },
}


@pytest.mark.parametrize("case", CASES)
def test_the_compiled_loop_has_the_bits_of_the_plain_path(case, monkeypatch):
    options = {"estimator": garrote, "mu": MU, "sigma": 0.7, "replicates": 3001, "start": 5, "rng": 1} | CASES[case]
    monkeypatch.setattr("fastnmm._random.replicates.KEPT", 10_000)
    expected = nm.simulate_risk(**in_python(options)).losses
    monkeypatch.delattr(Scorer, "score")
    for workers in 1, 3:
        assert_equal(nm.simulate_risk(**options, workers=workers).losses, expected)


@pytest.mark.parametrize("fault", range(4))
def test_errors_are_those_of_the_plain_path(fault):
    errors = []
    for estimator, workers in (faulty, 1), (faulty, 3), (in_python(faulty), None):
        with pytest.raises((KeyError, ValueError, ZeroDivisionError)) as caught:
            nm.simulate_risk(partial(estimator, fault=fault), MU, 1, replicates=20_000, rng=0, workers=workers)
        errors.append(repr(caught.value))
    assert errors == [errors[0]] * 3


def test_an_overflow_is_no_error_and_a_fault_that_does_not_recur_is_one():
    assert nm.simulate_risk(reverse, MU, 1e200, rng=0).risk == np.inf

    @numba.njit
    def erratic(z):
        z[0] = np.nan if np.random.random() < 0.001 else 0  # noqa: NPY002
        return z

    with pytest.raises(ValueError, match=r"'erratic' .*a NaN"):
        nm.simulate_risk(erratic, MU, 1, replicates=1e6, rng=0)


def test_every_core_is_used_by_default_while_python_stays_on_the_calling_thread(monkeypatch):
    monkeypatch.setattr("fastnmm._engine.tasks.thread_count", lambda workers: workers or 2)
    both, score, drew = threading.Barrier(2, timeout=60), CompiledScorer.score, set()

    def score_together(*arguments):
        both.wait()
        return score(*arguments)

    monkeypatch.setattr(CompiledScorer, "score", score_together)
    nm.simulate_risk(garrote, lambda rng: drew.add(threading.get_ident()) or MU, 1.0, replicates=2)
    assert drew == {threading.get_ident()}


@numba.njit
def with_workspace(z, workspace):
    workspace[0] = z[0]
    return z * workspace[0]


@numba.njit(parallel=True)
def with_threads(z):
    for i in numba.prange(z.size):
        z[i] /= 2
    return z


@numba.njit
def calls_threads(z):
    return with_threads(z)


@pytest.mark.parametrize(
    "estimator", [partial(with_workspace, workspace=np.empty(1)), numba.njit(lambda z: [z[0]] * z.size)]
)
def test_what_threads_cannot_share_or_the_loop_cannot_take_is_called_from_python(estimator, monkeypatch):
    monkeypatch.delattr(CompiledScorer, "simulate")
    expected = nm.simulate_risk(in_python(estimator), MU, 1, rng=0).losses
    assert_array_equal(nm.simulate_risk(estimator, MU, 1, rng=0).losses, expected)


SEEN = []


def test_an_array_that_reaches_python_stays_valid():
    @numba.njit
    def keeps(z):
        with numba.objmode():
            SEEN.append(z)
        return z

    @numba.njit
    def raises(z):
        if z[0] > -9:
            raise KeyError(z)
        return z

    nm.simulate_risk(keeps, MU, 1, replicates=5, rng=0)
    with pytest.raises(KeyError) as caught:
        nm.simulate_risk(raises, MU, 1, rng=0)
    assert all(z.base is not None for z in [*SEEN, *caught.value.args])
    assert_array_equal(SEEN, MU + nm.normal((5, 11), rng=0))


def test_a_result_of_none_is_named():
    sometimes = numba.njit(lambda z: None if z[0] > 1 else z)
    with pytest.raises(TypeError, match="estimator 'mine' returned None"):
        nm.simulate_risk({"mine": sometimes}, MU, 1, rng=0)
    with pytest.raises(TypeError, match="None, which was returned by estimator 'mine' on replicate"):
        nm.simulate_risk({"mine": sometimes}, MU, 1, loss=vandal, rng=0)
    with pytest.raises(TypeError, match="loss 'mine' must return one real number, but returned None"):
        nm.simulate_risk(reverse, MU, 1, loss={"mine": numba.njit(lambda z, mu: None if z[0] > 3 else 1.0)}, rng=0)


FACTOR = 1.0


def test_an_estimator_that_was_recompiled_runs_its_new_code(monkeypatch):
    scaled = numba.njit(lambda z: FACTOR * z)
    before = nm.simulate_risk(scaled, 0 * MU, 1, rng=0).losses
    monkeypatch.setattr(sys.modules[__name__], "FACTOR", 2.0)
    scaled.recompile()
    monkeypatch.delattr(Scorer, "score")
    assert_array_equal(nm.simulate_risk(scaled, 0 * MU, 1, rng=0).losses, 4 * before)


def test_closures_that_were_cached_in_separate_runs_keep_their_own_code(tmp_path):
    (tmp_path / "factory.py").write_text(
        "import numba\n"
        "def make(factor):\n"
        "    @numba.njit(cache=True)\n"
        "    def scaled(z):\n"
        "        return factor * z\n"
        "    return scaled\n"
    )
    start = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import numpy as np; from factory import make; "
    for factor in 1.0, 2.0:
        output_of(python(start + f"make({factor})(np.ones(3))"))
    study = (
        "import fastnmm as nm; from fastnmm._random.scorers import Scorer; del Scorer.score; "
        "both = {1: make(1.0), 2: make(2.0)}; [each(np.ones(3)) for each in both.values()]; "  # now their names clash
        "risk = nm.simulate_risk(both, np.zeros(3), 1, rng=0).risk; print(risk[2] / risk[1])"
    )
    assert output_of(python(start + study)) == "4.0"


def test_studies_on_many_threads_are_cut_as_one_alone_is(monkeypatch):
    pieces, simulate = [], CompiledScorer.simulate
    monkeypatch.setattr(CompiledScorer, "simulate", lambda *given: pieces.append(given[1]) or simulate(*given))
    study = partial(nm.simulate_risk, reverse, MU, 1, replicates=20_000, rng=0, workers=2)
    expected, alone = study().losses, collections.Counter(pieces)
    with ThreadPoolExecutor(32) as threads:
        for future in [threads.submit(study) for _ in range(32)]:
            assert_array_equal(future.result().losses, expected)
    assert len(alone) == 4
    assert collections.Counter(pieces) == dict.fromkeys(alone, 33)


usleep = numba.types.ExternalFunction("usleep", numba.intc(numba.intc))


@pytest.mark.parametrize("sigma", [1, np.linspace(1, 2, 11)])
def test_the_loop_goes_on_where_the_clock_stopped_it(sigma, monkeypatch):
    slow = numba.njit(lambda z: z + usleep(30_000))
    expected = nm.simulate_risk(np.positive, MU, sigma, replicates=40, rng=0).losses
    monkeypatch.delattr(Scorer, "score")
    assert_array_equal(nm.simulate_risk(slow, MU, sigma, replicates=40, rng=0, workers=1).losses, expected)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["with_threads", "calls_threads", "lambda z: tests.with_threads(z)"])
def test_an_estimator_with_threads_of_its_own_is_not_called_from_several(estimator):
    code = f"""
        import fastnmm as nm
        import tests.random.test_compiled as tests
        from tests.random.test_compiled import MU, calls_threads, with_threads
        for _ in range(2):  # before the layer is chosen, and after
            print(nm.simulate_risk({estimator}, MU, 1, replicates=3000, workers=2).losses.size)
    """
    assert output_of(python(code, NUMBA_THREADING_LAYER="workqueue", NUMBA_NUM_THREADS="2")).split() == ["3000"] * 2


@pytest.mark.slow
def test_ctrl_c_stops_a_slow_estimator():
    code = """
        import signal, threading
        import numba, numpy as np
        import fastnmm as nm

        @numba.njit
        def slow(z):
            for _ in range(10**6):
                z[0] = np.cos(z[0])
            return z

        signal.signal(signal.SIGINT, signal.default_int_handler)
        for sigma in 1, [1, 2]:
            nm.simulate_risk(slow, [0, 0], sigma, replicates=2)
            threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
            try:
                nm.simulate_risk(slow, [0, 0], sigma, replicates=1e7)  # a day's work
            except KeyboardInterrupt:
                print("stopped")
    """
    assert output_of(python(code)).split() == ["stopped"] * 2
