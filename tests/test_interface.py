"""The public names: `help()` is enough to use each, and nothing else is public."""

import ast
import inspect
import pkgutil
import typing
from pathlib import Path

import pytest
from numpydoc.docscrape import NumpyDocString
from numpydoc.validate import validate

import fastnmm as nm
from fastnmm import jit, plot

PACKAGE = Path(nm.__file__).parent
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (nm, jit, plot)
    for name in module.__all__
    if callable(getattr(module, name))
}
METHODS = {
    f"{path}.{name}": method
    for path, kind in PUBLIC.items()
    if inspect.isclass(kind)
    for name, method in vars(kind).items()
    if inspect.isfunction(method) and (name == "__call__" or not name.startswith("_"))
}
# A summary starts beside the quotes, a result may be a formula or a pair, and longer sections are optional.
MATTERS_OF_TASTE = {"GL01", "SS05", "RT02", "RT04", "ES01", "SA01"}


def faults(path, *excused):
    return [fault for fault in validate(path)["errors"] if fault[0] not in {*MATTERS_OF_TASTE, *excused}]


@pytest.mark.parametrize("path", PUBLIC)
def test_every_public_name_has_a_full_docstring(path):
    described_by_fields = (
        inspect.isclass(PUBLIC[path]) and not NumpyDocString(inspect.getdoc(PUBLIC[path]))["Parameters"]
    )
    assert not faults(path, *(["PR01"] if described_by_fields else []))


# A MaxDistribution's methods are those of SciPy's distributions, and its own docstring lists them.
@pytest.mark.parametrize("path", [path for path in METHODS if ".MaxDistribution." not in path])
def test_every_public_method_has_its_parameters_and_its_result(path):
    assert not faults(path, "EX01")


@pytest.mark.parametrize("path", [path for path, value in (PUBLIC | METHODS).items() if not inspect.isclass(value)])
def test_results_have_real_types_which_are_exported(path):
    result = inspect.signature((PUBLIC | METHODS)[path]).return_annotation
    assert result not in (typing.Any, "Any", inspect.Signature.empty)
    if getattr(result, "__module__", "").startswith("fastnmm"):
        assert result in PUBLIC.values()


def test_only_three_modules_are_public():
    assert [module.name for module in pkgutil.iter_modules(nm.__path__) if module.name[0] != "_"] == ["jit", "plot"]


def test_no_import_of_our_own_is_hidden_in_a_function():
    """Only `plot` and `tables` may be, by the program: each needs an extra."""
    hidden = set()
    for path in PACKAGE.rglob("*.py"):
        functions = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.FunctionDef)]
        imports = [node for f in functions for node in ast.walk(f) if isinstance(node, ast.Import | ast.ImportFrom)]
        hidden |= {line for line in map(ast.unparse, imports) if "fastnmm" in line or "from ." in line}
    assert hidden <= {"from fastnmm import plot", "from fastnmm._cli import tables"}


@pytest.mark.parametrize("path", PUBLIC | METHODS)
def test_signatures_name_their_types_and_do_not_spell_them_out(path):
    """`help()` writes ArrayLike as 700 characters, unless the module has `from __future__ import annotations`."""
    assert "numpy._typing" not in str(inspect.signature((PUBLIC | METHODS)[path]))
