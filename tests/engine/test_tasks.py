"""The pool: how many threads it starts, and how tasks and compiled loops share them."""

import functools
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastnmm as nm
from fastnmm._engine import pool, tasks
from tests.conftest import output_of, python, sparse


def test_eight_callers_share_the_helpers_of_one():
    code = """
        import threading, fastnmm as nm
        from concurrent.futures import ThreadPoolExecutor
        z = nm.normal(2_000_000, rng=0, workers=1)
        def call(_):
            return nm.sure_threshold(z[::-1], 1, workers=3), nm.soft_sure(z, 1, 1, workers=3)
        with ThreadPoolExecutor(8) as callers:
            results = set(callers.map(call, range(32)))
        print(results == {call(0)}, threading.active_count())
    """
    assert output_of(python(code)) == "True 5"  # the main thread, two for tasks, and two for compiled loops


def test_callers_at_once_do_not_mix_up_their_loops(rng):
    z = sparse(rng, 200_000)
    expected = [nm.soft_threshold(z, threshold, workers=1) for threshold in range(4)]

    def call(number):
        assert_array_equal(nm.soft_threshold(z, number % 4, workers=3), expected[number % 4])

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(call, range(400)))


@pytest.mark.parametrize("function", [nm.soft_threshold, nm.sure_shrink])
def test_no_thread_keeps_the_data_alive_after_a_call(rng, function):
    for _ in range(20):
        z = sparse(rng, 600_000).astype(np.float32)
        references = [weakref.ref(z), weakref.ref(function(z, 1, workers=4))]
        del z
        assert [reference() for reference in references] == [None, None]


def test_a_nested_call_stays_on_its_thread():
    def outer(_):
        return set(tasks.collect(lambda _: threading.get_ident(), range(20), 4)) == {threading.get_ident()}

    assert all(tasks.collect(outer, range(6), 3))


def test_few_tasks_divide_the_threads_among_their_kernels():
    everyone = threading.Barrier(3, timeout=60)

    def team_of(_):
        team = tasks.team(None)
        everyone.wait()
        return team

    states, others = zip(*tasks.collect(team_of, range(3), 10), strict=True)
    assert others == (2, 2, 2)
    assert len(set(states)) == 3


def test_the_last_task_gets_a_thread_only_once_that_has_finished():
    both = threading.Barrier(2, timeout=60)

    def others(is_last):
        at_first = tasks.team(None)[1]
        both.wait()
        deadline = time.monotonic() + 60
        while is_last and not tasks.team(None)[1] and time.monotonic() < deadline:
            time.sleep(0.001)
        return at_first, tasks.team(None)[1], tasks.team(1)[1]

    assert tasks.collect(others, [False, True], 2) == [(0, 0, 0), (0, 1, 0)]


def test_workers_really_run_at_once_and_results_keep_their_order():
    everyone = threading.Barrier(3, timeout=60)
    assert tasks.collect(lambda item: (everyone.wait(), item)[1], range(9), 3) == list(range(9))


def test_the_earliest_error_is_raised():
    def task(item):
        if item >= 5:
            raise KeyError(item)

    with pytest.raises(KeyError, match="5"):
        tasks.run(task, range(100), 4)


@pytest.mark.parametrize("name", ["NUMBA_NUM_THREADS", "OMP_NUM_THREADS"])
def test_the_environment_caps_only_the_default(monkeypatch, name):
    cores = tasks.thread_count(-1)
    monkeypatch.setenv(name, "1")
    assert [tasks.thread_count(workers) for workers in (None, 3, -1)] == [1, 3, cores]


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "50000 100000"}, 0.5),
        ("0::/", {"cpu.max": "max 100000"}, np.inf),
        ("0::/jobs/7", {"jobs/cpu.max": "100000 100000", "jobs/7/cpu.max": "max 100000"}, 1),
        ("3:cpu,cpuacct:/hidden", {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "200"}, 1.5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, np.inf),
    ],
)
def test_a_cgroups_quota_limits_the_cores(monkeypatch, tmp_path, membership, files, quota):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(pool, "CGROUPS", tmp_path)
    monkeypatch.setattr(pool, "OWN_CGROUPS", tmp_path / "membership")
    monkeypatch.setattr(pool, "cpu_quota", pool.cpu_quota.__wrapped__)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert pool.cpu_quota() == quota
    assert tasks.thread_count(-1) == min(np.ceil(quota), 64)


@pytest.mark.parametrize(
    ("settings", "workers"), [({"num_workers": 1}, None), ({}, 1), ({"scheduler": "threads", "num_workers": 4}, 1)]
)
@pytest.mark.parametrize("function", [nm.sure_shrink, nm.james_stein, functools.partial(nm.linear_sure, factor=0.5)])
def test_one_worker_means_one_on_chunked_data(rng, settings, workers, function):
    seen = set()

    def read(chunk):
        seen.add(threading.get_ident())
        threading.Event().wait(0.002)  # so that a second thread would get a chunk
        return chunk

    z = da.from_array(sparse(rng, 1600), 100).map_blocks(read, meta=np.empty(0))
    with dask.config.set(settings):
        function(z, sigma=1 + 0 * z, workers=workers)
    assert len(seen) == 1
