"""The loops that run the formulas on a GPU, and the functions that launch them on CuPy arrays."""
