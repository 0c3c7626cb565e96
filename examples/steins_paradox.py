"""Shrinking ten unrelated means together beats the raw data, wherever they lie."""

import numpy as np

import fastnmm as nm

print("‖μ‖    raw   James–Stein (exact, simulated)   oracle")
for length in 0, 1, 2, 4, 8, 16:
    mu = np.full(10, length / np.sqrt(10))
    simulated = nm.simulate_risk(nm.james_stein, mu, 1, replicates=100_000, rng=length)
    print(
        f"{length:3} {nm.linear_risk(mu, 1, 1):6.2f} {nm.james_stein_risk(mu, 1):13.2f} "
        f"{simulated.risk:10.2f} ± {simulated.stderr:.2f} {nm.oracle_factor(mu, 1).risk:9.2f}"
    )
