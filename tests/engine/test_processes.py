"""The library under forks, interrupts and exits."""

import os
import signal
import time

import pytest

from tests.conftest import output_of, python

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


@posix_only
def test_a_forked_child_has_threads_of_its_own():
    code = """
        import multiprocessing, threading, fastnmm as nm
        def call(_):
            return nm.gaussian_max(1e8, rng=1, workers=2), threading.active_count()
        first = call(0)
        with multiprocessing.get_context("fork").Pool(2) as children:
            print(children.map(call, range(4)) == [first] * 4, first[1])
    """
    assert output_of(python(code)) == "True 2"


@posix_only
def test_a_fork_while_another_thread_compiles(tmp_path):
    code = """
        import multiprocessing, threading, fastnmm as nm
        from numba.core import event

        class Compiling(event.Listener):
            begun = threading.Event()
            def on_start(self, _): self.begun.set()
            def on_end(self, _): pass

        def call():
            print(nm.soft_threshold([3.0], 1)[0])

        event.register("numba:compile", Compiling())
        threading.Thread(target=nm.soft_sure, args=([3.0], 1, 1)).start()
        Compiling.begun.wait()
        child = multiprocessing.get_context("fork").Process(target=call)
        child.start()
        child.join(120)
        child.kill()
    """
    assert output_of(python(code, NUMBA_CACHE_DIR=str(tmp_path))) == "2.0"


def test_a_thread_that_outlives_the_main_one():
    code = """
        import threading, dask.array as da, fastnmm as nm
        z = nm.normal(2_000_000, rng=0, workers=1)
        expected = nm.sure_threshold(z, 1, workers=1).threshold
        def call():
            threading.main_thread().join()
            print([nm.sure_threshold(x, 1, workers=2).threshold == expected for x in (z, da.from_array(z, 10**6))])
        threading.Thread(target=call).start()
    """
    assert output_of(python(code)) == "[np.True_, np.True_]"


@posix_only
def test_ctrl_c_stops_a_long_call():
    code = """
        import signal, fastnmm as nm
        signal.signal(signal.SIGINT, signal.default_int_handler)
        expected = nm.gaussian_max(1e8, rng=0)
        try:
            print("started", flush=True)
            nm.gaussian_max(1e13)
        except KeyboardInterrupt:
            print(nm.gaussian_max(1e8, rng=0) == expected)
    """
    process = python(code)
    assert process.stdout.readline() == "started\n"
    time.sleep(0.3)
    process.send_signal(signal.SIGINT)
    assert output_of(process) == "True"


INTERRUPTED = """
    import signal, sys, time, numpy as np, fastnmm as nm
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    sys.unraisablehook = lambda lost: print("lost", lost.exc_type.__name__, lost.object)

    def interrupt(call, after):
        try:
            signal.setitimer(signal.ITIMER_REAL, after)
            deadline = time.monotonic() + after + 100
            while time.monotonic() < deadline:
                call()
            print("never interrupted")
        except KeyboardInterrupt:
            pass
"""


@posix_only
@pytest.mark.parametrize(
    "call",
    [
        "nm.posterior_mean(z, 1)",
        "nm.empirical_bayes(z, sigma).interval()",
        "nm.sure_shrink(z, sigma)",
        "nm.sure_shrink(long, 1, workers=2)",
        "nm.simulate_risk(nm.james_stein, z, 1, replicates=10, rng=0).risk",
        "nm.denoise(z.reshape(50, 40))",
    ],
)
def test_ctrl_c_at_any_moment_is_only_that(call):
    code = f"""{INTERRUPTED}
    rng = np.random.default_rng(0)
    z, long, sigma = 2 * rng.standard_normal(2000), rng.standard_normal(600_000), 1 + rng.random(2000)
    call = lambda: {call}
    expected = call()
    for after in rng.uniform(1e-5, 0.005, 300):
        interrupt(call, after)
    print(np.array_equal(call(), expected))
    """
    assert output_of(python(code)) == "True"


@posix_only
def test_ctrl_c_while_compiling(tmp_path):
    code = f"""{INTERRUPTED}
    call = lambda: nm.soft_sure([3.0, 0.5], 1, 1)
    for after in np.random.default_rng(0).uniform(0.001, 0.03, 100):
        interrupt(call, after)
    print(call())
    """
    assert output_of(python(code, NUMBA_CACHE_DIR=str(tmp_path))) == "1.25"


def test_without_the_compiler_a_call_says_why():
    code = """
        import fastnmm as nm
        print(round(nm.universal_threshold(1000, 1)))
        for call in lambda: nm.soft_threshold([3.0], 1), lambda: nm.normal(1e6), lambda: nm.denoise(range(999), 1):
            try:
                call()
            except RuntimeError as error:
                print("NUMBA_DISABLE_JIT" in str(error))
    """
    assert output_of(python(code, NUMBA_DISABLE_JIT="1")).split() == ["4", "True", "True", "True"]


def test_import_is_light():
    heavy = "dask", "zarr", "xarray", "pandas", "matplotlib", "pywt", "tqdm", "scipy.special", "scipy.optimize"
    heavy += "cupy", "numba.cuda"
    assert output_of(python(f"import sys, fastnmm; print(set({heavy}) & set(sys.modules))")) == "set()"
