"""The formulas, and the compiled loops that run them on each processor. A kernel trusts its arguments."""

import importlib
from typing import Any


class Kernels:
    """The operations of one processor, by subject.

    `kernels.searches` is the module `cpu.searches` or `cuda.searches`. The two have the same public functions, so the
    code that calls one need not know which it has.
    """

    def __init__(self, processor: str) -> None:
        self.processor = processor

    def __getattr__(self, subject: str) -> Any:
        if subject.startswith("_"):
            raise AttributeError(subject)
        module = importlib.import_module(f"{__name__}.{self.processor}.{subject}")
        setattr(self, subject, module)
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernels, (self.processor,)


CPU = Kernels("cpu")
GPU = Kernels("cuda")
