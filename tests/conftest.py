import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")
os.environ.setdefault("MPLBACKEND", "Agg")


@pytest.fixture
def rng():
    return np.random.default_rng(20240)


def figures(name):
    return json.loads((Path(__file__).parent / "data" / f"{name}.json").read_text())


def sparse(rng, *shape):
    """Standard normals, with 3 added to a tenth of them."""
    return rng.standard_normal(shape) + 3 * (rng.random(shape) < 0.1)


def python(code, **environment):
    """Start a fresh interpreter on some code."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.Popen(command, env=os.environ | environment, text=True, stdout=subprocess.PIPE)


def output_of(process):
    try:
        printed, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0
    return printed.strip()
