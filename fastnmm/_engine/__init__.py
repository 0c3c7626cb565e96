"""What lies between a formula and its kernel: blocks, threads, and the back ends for memory, chunks and GPUs."""
