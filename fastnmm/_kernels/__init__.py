"""Serial numba kernels. Each works on one contiguous block, releases the GIL, and trusts its arguments."""
