"""The values of the `method` argument. The first is the default."""

from fastnmm._denoise.methods.classic import BayesShrink, SureShrink, VisuShrink
from fastnmm._denoise.methods.method import AnyMethod
from fastnmm._denoise.methods.surelet import SureLet

METHODS: dict[str, type[AnyMethod]] = {
    "surelet": SureLet,
    "sure": SureShrink,
    "universal": VisuShrink,
    "bayes": BayesShrink,
}
