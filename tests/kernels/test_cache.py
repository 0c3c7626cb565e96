"""Whatever state the cache of compiled kernels is in, a call works."""

import os
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

import fastnmm as nm
from tests.conftest import output_of, python

# Prints the result, and how many kernels had to be compiled for it.
CALL = """
import numpy as np, fastnmm as nm
from fastnmm._kernels.compiler import KERNELS
result = nm.soft_threshold(np.array([3], "{dtype}"), 1)
print(result[0], sum(kernel.stats.cache_misses.total() for kernel in KERNELS))
"""
COMPILED = "2.0 1"
LOADED = "2.0 0"


def start(cache, dtype="f8", before="", **environment):
    return python(before + CALL.format(dtype=dtype), NUMBA_CACHE_DIR=str(cache), **environment)


@pytest.fixture
def install(tmp_path):
    """A copy of the package, and a function that makes the call with it."""
    package = tmp_path / "fastnmm"
    shutil.copytree(Path(nm.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "home").touch()  # a file, since permissions do not stop root
    homeless = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(tmp_path / "home"))
    first = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); sys.dont_write_bytecode = True"
    return package, lambda: output_of(start("", before=first, **homeless))


def test_a_damaged_file_is_compiled_again_and_replaced(tmp_path):
    assert output_of(start(tmp_path)) == COMPILED
    (file,) = tmp_path.rglob("*.nbc")
    whole = file.read_bytes()
    middle = len(whole) // 2
    for damaged in b"", whole[:middle], whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]:
        file.write_bytes(damaged)
        assert output_of(start(tmp_path)) == COMPILED
    assert output_of(start(tmp_path)) == LOADED


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
def test_a_full_disk_leaves_nothing_behind(tmp_path):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    assert output_of(start(tmp_path, before=full, PYTHONDONTWRITEBYTECODE="1")) == COMPILED
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_processes_that_compile_at_once_each_leave_their_variant(tmp_path):
    dtypes = "f4", "f8", "f4", "f8"
    for process in [start(tmp_path, dtype) for dtype in dtypes]:
        assert output_of(process) in (COMPILED, LOADED)
    assert [output_of(start(tmp_path, dtype)) for dtype in dtypes[:2]] == [LOADED, LOADED]


def test_the_cache_is_not_importable_as_the_package(tmp_path):
    assert output_of(start(tmp_path)) == COMPILED
    assert PathFinder.find_spec("fastnmm", [str(tmp_path)]) is None


def test_an_install_with_nowhere_to_cache(install):
    package, call = install
    (package / "_kernels" / "__pycache__").touch()
    assert [call(), call()] == [COMPILED, COMPILED]


def test_an_edit_in_a_subfolder_of_the_kernels_is_noticed(install):
    package, call = install
    assert [call(), call()] == [COMPILED, LOADED]
    with (package / "_kernels" / "cpu" / "simd" / "operations.py").open("a") as source:
        source.write("# edited\n")
    assert call() == COMPILED


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_is_told_once_that_kernels_are_compiling(tmp_path):
    def notices():
        reader, terminal = os.openpty()
        code = "import sys, fastnmm as nm; nm.james_stein([1.0, 2, 3], 1); print('done', file=sys.stderr)"
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        subprocess.run([sys.executable, "-c", code], stderr=terminal, env=environment, check=True)
        printed = os.read(reader, 10_000).decode()
        os.close(reader)
        os.close(terminal)
        return printed.count("compiling")

    assert [notices(), notices()] == [1, 0]


def test_the_package_in_a_zip_archive(install, tmp_path):
    package, _ = install
    archive = shutil.make_archive(str(tmp_path / "packed"), "zip", tmp_path, package.name)
    first = f"import sys; sys.path.insert(0, {archive!r}); import fastnmm; assert '.zip' in fastnmm.__file__"
    assert [output_of(start(tmp_path / "cache", before=first)) for _ in range(2)] == [COMPILED, LOADED]
