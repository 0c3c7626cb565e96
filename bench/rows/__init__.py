"""What is measured, a module for each subject. Importing one enters its rows in the table."""

import importlib
import pkgutil

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
