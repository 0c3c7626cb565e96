"""A request to stop ends a command and leaves nothing behind, wherever in the run it lands."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import numpy as np
import pytest
import zarr

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")

STOPPED = 130, "fastnmm: interrupted\n"
SHRINK = ["shrink", "x.zarr", "y.zarr", "--sigma", "1"]

# A program in which `mishap` takes the place of a function, so that the signal comes at a known point.
PROGRAM = """
import os, shutil, signal, time, weakref
from fastnmm._cli import main, streaming

def stop(*_):
    signal.raise_signal(signal.SIGTERM)

def go_on_working():
    for _ in range(6000):
        time.sleep(0.01)
    os._exit(3)

{mishap}
raise SystemExit(main())
"""

MISHAPS = {
    "in text that is executed, as a dataclass's methods are": """
        streaming.store = lambda *_: exec("stop()")
    """,
    "in a callback, whose errors Python drops": """
        def store(*_):
            doomed = {1}
            reference = weakref.ref(doomed, stop)
            del doomed
            go_on_working()
        streaming.store = store
    """,
    "in a library that catches everything": """
        def store(*_):
            try:
                stop()
            except BaseException:
                pass
            go_on_working()
        streaming.store = store
    """,
    "in a library that makes another error of it": """
        def store(*_):
            try:
                stop()
            except BaseException:
                raise RuntimeError("Query interrupted") from None
        streaming.store = store
    """,
    "again while the draft is being removed": """
        def rmtree(*arguments, really=shutil.rmtree, **options):
            stop()
            really(*arguments, **options)
        streaming.store = stop
        shutil.rmtree = rmtree
    """,
    "as the draft's folder is made": """
        def mkdir(path, *arguments, really=os.mkdir):
            really(path, *arguments)
            if str(path).endswith(".partial"):
                stop()
        os.mkdir = mkdir
    """,
    "while Zarr's own thread makes the array": """
        import asyncio, sys, zarr
        sys.argv[2] = "x.npy"
        async def write_late(*arguments, really=zarr.storage.LocalStore.set):
            os.kill(os.getpid(), signal.SIGTERM)
            await asyncio.sleep(1)
            await really(*arguments)
        zarr.storage.LocalStore.set = write_late
        def main(really=main):
            status = really()
            time.sleep(2)  # for any write that is left to land
            return status
    """,
    "between the two renames that replace a folder": """
        def rename(old, new, really=os.rename):
            really(old, new)
            stop()
        os.rename = rename
    """,
}


def start(folder, module, ignoring=None):
    def choose_signals():  # the tests may be running under nohup, or in the background
        for stop in signal.SIGINT, signal.SIGHUP:
            signal.signal(stop, signal.SIG_IGN if stop == ignoring else signal.SIG_DFL)

    command = [sys.executable, "-m", module, *SHRINK]
    return subprocess.Popen(
        command, cwd=folder, preexec_fn=choose_signals, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def ending(process):
    try:
        _, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    return process.returncode, errors


def run_with(mishap, folder, ignoring=None):
    """Shrink one array over another. Returns how the run ended, what is in the folder, and the output's values."""
    zarr.create_array(folder / "x.zarr", data=np.zeros(3))
    np.save(folder / "x.npy", np.zeros(3))
    zarr.create_array(folder / "y.zarr", data=np.ones(3))
    (folder / "program.py").write_text(PROGRAM.format(mishap=textwrap.dedent(mishap)))
    ended = ending(start(folder, "program", ignoring))
    names = set(os.listdir(folder)) - {"program.py", "__pycache__", "x.npy"}
    return ended, names, zarr.open(folder / "y.zarr")[...].tolist()


@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_long_run_is_stopped_from_outside(tmp_path, stop):
    zarr.create_array(tmp_path / "x.zarr", shape=(10**11,), chunks=(10**7,), dtype="f4")
    process = start(tmp_path, "fastnmm")
    while not list(tmp_path.glob(".*")) and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.Signals[stop])
    assert (ending(process), os.listdir(tmp_path)) == (STOPPED, ["x.zarr"])


@pytest.mark.slow
@pytest.mark.parametrize("where", MISHAPS)
def test_the_earlier_output_stays_wherever_the_stop_lands(tmp_path, where):
    assert run_with(MISHAPS[where], tmp_path) == (STOPPED, {"x.zarr", "y.zarr"}, [1, 1, 1])


def test_a_stop_while_the_earlier_output_is_removed_leaves_the_new_one(tmp_path):
    mishap = """
        def rmtree(path, *arguments, really=shutil.rmtree, **options):
            if str(path).endswith(".partial"):
                stop()
            really(path, *arguments, **options)
        shutil.rmtree = rmtree
    """
    assert run_with(mishap, tmp_path) == (STOPPED, {"x.zarr", "y.zarr"}, [0, 0, 0])


def test_a_signal_that_nohup_ignores_stays_ignored(tmp_path):
    mishap = """
        def store(*arguments, really=streaming.store):
            signal.raise_signal(signal.SIGHUP)
            really(*arguments)
        streaming.store = store
    """
    assert run_with(mishap, tmp_path, ignoring=signal.SIGHUP) == ((0, ""), {"x.zarr", "y.zarr"}, [0, 0, 0])
