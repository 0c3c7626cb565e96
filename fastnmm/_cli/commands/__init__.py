"""The commands. Each module here is one, and has its name.

A module's docstring is its help. It has `add_arguments(parser)`, and `run(options)`, which returns what to print.
Every command also gets `options.workers`, `options.json` and `options.progress`.
"""

import importlib
import pkgutil

COMMANDS = {found.name: importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)}
