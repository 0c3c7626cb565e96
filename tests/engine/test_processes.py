"""The library under threads, forks, interrupts and odd installs."""

import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fastnmm as nm
from fastnmm._engine import pool
from tests.conftest import output_of, python, sparse

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")
FIRST_CALL = "import fastnmm as nm; print(nm.soft_threshold([3.0], 1)[0], nm.__file__)"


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


def test_eight_threads_at_once_share_one_pool(rng):
    z = sparse(rng, 2_000_000)
    expected, before = nm.sure_threshold(z, 1, workers=2), threading.active_count()
    with ThreadPoolExecutor(8) as callers:
        results = list(callers.map(lambda _: (nm.sure_threshold(z, 1, workers=2), threading.active_count()), range(32)))
    assert {result for result, _ in results} == {expected}
    assert max(threads for _, threads in results) <= before + 8 + pool._shared.size


def test_a_nested_call_stays_on_its_thread():
    def outer(_):
        return set(pool.collect(lambda _: threading.get_ident(), range(20), 4)) == {threading.get_ident()}

    assert all(pool.collect(outer, range(6), 3))


def test_workers_really_run_at_once_and_results_keep_their_order():
    everyone = threading.Barrier(3, timeout=60)
    assert pool.collect(lambda item: (everyone.wait(), item)[1], range(9), 3) == list(range(9))


def test_the_earliest_error_is_raised():
    def task(item):
        if item >= 5:
            raise KeyError(item)

    with pytest.raises(KeyError, match="5"):
        pool.run(task, range(100), 4)


@pytest.mark.parametrize("name", ["NUMBA_NUM_THREADS", "OMP_NUM_THREADS"])
def test_the_environment_caps_only_the_default(monkeypatch, name):
    cores = pool.thread_count(-1)
    monkeypatch.setenv(name, "1")
    assert [pool.thread_count(workers) for workers in (None, 3, -1)] == [1, 3, cores]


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


def test_an_install_with_nowhere_to_cache(tmp_path):
    # Files stand where the folders would go, since permissions do not stop root.
    shutil.copytree(Path(nm.__file__).parent, tmp_path / "fastnmm", ignore=shutil.ignore_patterns("__pycache__"))
    for package in tmp_path.rglob("__init__.py"):
        blocked = package.parent / "__pycache__"
        blocked.touch()
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    printed = output_of(python(f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {FIRST_CALL}", **nowhere))
    assert printed == f"2.0 {tmp_path / 'fastnmm' / '__init__.py'}"
    assert not list(tmp_path.rglob("*.nbi"))


def test_several_processes_start_on_an_empty_cache(tmp_path):
    processes = [python(FIRST_CALL, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(3)]
    assert [output_of(process).split()[0] for process in processes] == ["2.0"] * 3
    assert list(tmp_path.rglob("*.nbi"))


def test_import_is_light():
    heavy = "dask", "zarr", "xarray", "matplotlib", "pywt", "tqdm", "scipy.special", "scipy.optimize"
    assert output_of(python(f"import sys, fastnmm; print(set({heavy}) & set(sys.modules))")) == "set()"
