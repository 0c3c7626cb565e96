"""The loops that run the formulas on a CPU, with its vectors and its threads."""
