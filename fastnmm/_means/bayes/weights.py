"""The maximum likelihood weights of a mixture whose components are given.

Each Newton step is a non-negative least squares problem on the components in use and a few that promise most, after
Wang (2007), "On fast computation of the non-parametric maximum likelihood estimate of a mixing distribution".
"""

from fastnmm._kernels.compiler import Array
from fastnmm._kernels.cpu.bayes import mixtures, newton
from fastnmm._kernels.cpu.bayes.mixtures import Likelihoods
from fastnmm._kernels.cpu.bayes.points import Points

_TOLERANCE = 1e-6  # of the log-likelihood
_LEAST_GAIN = 1e-7  # of a step. The gap is a loose bound where components are nearly alike, and this then ends the fit.
_LEAST_GAP = 1e-11  # for each element: the gradient's rounding, with a margin
_MOST_STEPS = 200  # about ten times what a fit takes
_LEAST_MEMBERS = 1e-6  # elements; a weight below this is what a shortened step left behind
_PIVOTS = 50  # that NNLS may take for each column


def best_weights(table: Likelihoods, points: Points) -> tuple[Array, float]:
    """The weights, and their log-likelihood."""
    from scipy.optimize import nnls

    n = float(points.weight.sum())
    shares = points.weight / n
    weights = mixtures.starting_weights(table, shares)

    for _ in range(_MOST_STEPS):
        model = newton.quadratic_model(table, shares, weights)
        if model.gap < max(_TOLERANCE / n, _LEAST_GAP):
            break
        multipliers, _ = nnls(model.inverse_root, -model.whitened, maxiter=_PIVOTS * len(model.chosen))
        gain = newton.advance(table, shares, weights, model, multipliers)
        if n * gain < _LEAST_GAIN:
            break

    weights[weights * n < _LEAST_MEMBERS] = 0
    weights /= weights.sum()
    return weights, table.log_scale + n * mixtures.mean_log_likelihood(table, shares, weights)
