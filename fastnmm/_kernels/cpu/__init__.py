"""The loops that run the formulas on a CPU, with its vectors and its threads."""

from fastnmm._kernels.cpu.simd import vectors  # noqa: F401 (importing it lets numba compile the formulas)
