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
    assert output_of(python(f"import sys, fastnmm; print(set({heavy}) & set(sys.modules))")) == "set()"
