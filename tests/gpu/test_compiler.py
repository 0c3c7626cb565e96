"""Kernels compile to machine code without a GPU, and a later process loads that from the disk cache."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import fastnmm
from fastnmm._kernels import CPU, GPU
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


def test_both_processors_offer_each_operation_that_is_asked_for():
    package = Path(fastnmm.__file__).parent
    asked_for = set()
    for source in (path.read_text() for path in package.rglob("*.py") if "_kernels" not in path.parts):
        module = r"\bkernels(?:_\w+\(\w+\))?\.(searches|stream|losses|bayes)"
        asked_for |= set(re.findall(rf"{module}\.(\w+)", source))
        for alias, subject in re.findall(rf"(\w+) = [\w.]*{module}\n", source):
            asked_for |= {(subject, name) for name in re.findall(rf"(?<![\w.]){alias}\.(\w+)", source)}
        asked_for |= {("wavelet", name) for name in re.findall(r"kernels_of\([\w.]+\)\.(\w+)", source)}
    assert len(asked_for) > 10
    for subject, name in asked_for:
        on_cpu, on_gpu = (getattr(getattr(kernels, subject), name) for kernels in (CPU, GPU))
        if callable(on_cpu) and on_cpu not in (np.empty, np.asarray):  # NumPy's own take more options
            assert len(inspect.signature(on_cpu).parameters) == len(inspect.signature(on_gpu).parameters), name
