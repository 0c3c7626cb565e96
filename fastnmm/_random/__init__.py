"""The random stream, and the maxima and simulations that draw on it."""
