"""Kernels compile to machine code without a GPU, and a later process loads that from the disk cache."""

import importlib
import inspect

import pytest

from tests.conftest import output_of, python

COMPILE = """
    import sys, hashlib, numpy as np
    from fastnmm._kernels.cuda import compiler, loops
    from fastnmm._kernels.formulas.thresholds import hard_threshold, soft_threshold

    had_row_stack = hasattr(np, "row_stack")
    array = compiler.ArrayKind(np.dtype("f8"), 1, True)
    kinds = tuple, array, (tuple, float), (tuple,), array
    for formula in soft_threshold, hard_threshold:
        kernel = loops._map_kernel(formula, loops._reader((False,)), np.float64)
        entry, cubin = compiler.machine_code(kernel, kinds, 256, "90")
        assert cubin.startswith(b"\\x7fELF") and entry.encode() in cubin
        print(hashlib.sha256(cubin).hexdigest())
    assert hasattr(np, "row_stack") == had_row_stack
    print("numba.cuda.compiler" in sys.modules)
"""


def test_a_second_process_compiles_nothing(tmp_path):
    pytest.importorskip("numba_cuda")
    first, second = (output_of(python(COMPILE, NUMBA_CACHE_DIR=str(tmp_path))).split() for _ in range(2))
    soft, hard, has_compiled = first
    assert soft != hard, "kernels that one function makes must not share a file"
    assert has_compiled == "True"
    assert second == [soft, hard, "False"]


@pytest.mark.parametrize("subject", ["searches", "stream"])
def test_both_processors_offer_the_same_operations(subject):
    cpu, cuda = (importlib.import_module(f"fastnmm._kernels.{processor}.{subject}") for processor in ("cpu", "cuda"))
    defined = [name for name, value in vars(cpu).items() if getattr(value, "__module__", "") == cpu.__name__]
    for name in {*cpu.__all__, *defined} - {name for name in defined if name.startswith("_")}:
        ours, theirs = getattr(cpu, name), getattr(cuda, name)
        if callable(ours):
            assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters), name
