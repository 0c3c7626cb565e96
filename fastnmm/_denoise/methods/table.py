"""The values of the `method` argument. The first is the default."""

from fastnmm._denoise.methods.bayes import BayesShrink
from fastnmm._denoise.methods.method import AnyMethod
from fastnmm._denoise.methods.sure import SureShrink
from fastnmm._denoise.methods.surelet import SureLet
from fastnmm._denoise.methods.universal import VisuShrink

METHODS: dict[str, type[AnyMethod]] = {
    "surelet": SureLet,
    "sure": SureShrink,
    "universal": VisuShrink,
    "bayes": BayesShrink,
}
