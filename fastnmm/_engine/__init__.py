"""What lies between a formula and its kernel: argument checks, blocks, threads and chunked arrays."""
