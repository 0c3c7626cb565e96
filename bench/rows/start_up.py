"""The first call of a process."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from numpy.testing import assert_allclose

from bench.table import Race, row

FIRST_CALL = "import numpy as np, fastnmm\nprint(fastnmm.sure_shrink(np.arange(1000.0), 1.0).sum())"
ONE_LINE = "import numpy as np, numba\n@numba.njit(cache=True)\ndef f(z): return z.sum()\nprint(f(np.arange(1000.0)))"


def new_process(script, cache):
    """Return what a script prints, with Python's own cache on, as it is for any installed package."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache), "PYTHONDONTWRITEBYTECODE": ""}
    return float(subprocess.run([sys.executable, script], env=environment, check=True, capture_output=True).stdout)


@row("first `sure_shrink` of a process, cache empty", "the same, cache warm", 1000, 0.1, 0.25, warm=False)
@row("first `sure_shrink` of a process, cache warm", "a one-line cached numba function", 1000, 0.7, 1, warm=True)
def start_up(_, warm):
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "ours.py").write_text(FIRST_CALL)
    Path(folder.name, "peer.py").write_text(ONE_LINE if warm else FIRST_CALL)

    def start(script, warm):
        return new_process(Path(folder.name, script), folder.name if warm else tempfile.mkdtemp(dir=folder.name))

    return Race(
        lambda: start("ours.py", warm), lambda: start("peer.py", True), lambda *sums: assert_allclose(*sums, rtol=0.01)
    )
