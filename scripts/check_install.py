"""Build the sdist, and the wheel from it. Install that (or a given URL) in a clean environment; run the main job."""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

JOB = """
import importlib.resources, sys
import numpy as np
import fastnmm as nm

assert nm.__file__.startswith(sys.prefix) and importlib.resources.files(nm).joinpath("py.typed").is_file()
mu = np.repeat([0.0, 3.0], [900_000, 100_000])
np.save("z.npy", z := mu + nm.normal(mu.size, rng=0))
assert np.sum((nm.sure_shrink(z, 1) - mu) ** 2) < 0.4 * mu.size
assert np.sum((nm.posterior_mean(z, 1) - mu) ** 2) < 0.25 * mu.size
assert np.std(nm.denoise(z) - mu) < 0.1
"""


def run(*command, folder=None):
    subprocess.run(command, check=True, cwd=folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        if len(sys.argv) == 1:
            run(sys.executable, "-m", "build", "--quiet", "--outdir", folder, Path(__file__).parent.parent)
        venv.create(folder / "env", with_pip=True)
        programs = folder / "env" / ("Scripts" if sys.platform == "win32" else "bin")
        run(programs / "python", "-m", "pip", "install", "-q", *(sys.argv[1:] or folder.glob("*.whl")))
        run(programs / "python", "-c", JOB, folder=folder)
        run(programs / "fastnmm", "shrink", "z.npy", "shrunk.npy", "--sigma", "1", folder=folder)
        run(programs / "fastnmm", "maxima", "1e9", folder=folder)
