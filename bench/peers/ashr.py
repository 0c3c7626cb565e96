"""R's ashr, in a process that stays open, so that neither its start nor the transfer of the data is timed."""

import shutil
import subprocess
import tempfile
import weakref
from pathlib import Path

import numpy as np

# It is asked for the posterior means alone, which is quicker than its default output.
SCRIPT = """
library(ashr)
read <- function(name) readBin(name, "double", file.size(name) / 8)
z <- read("z")
sigma <- read("sigma")
requests <- file("stdin", "r")
while (length(readLines(requests, 1))) {
    fit <- ash(z, sigma, mixcompdist = "normal", outputlevel = c("fitted_g", "PosteriorMean"))
    writeBin(get_pm(fit), "means")
    cat("done\\n")
    flush(stdout())
}
"""


def is_installed():
    command = ["Rscript", "-e", "library(ashr)"]
    return shutil.which("Rscript") is not None and subprocess.run(command, capture_output=True).returncode == 0


class PosteriorMeans:
    """Each call fits the scale mixture of normals afresh."""

    def __init__(self, z, sigma):
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name)
        z.tofile(self.path / "z")
        np.broadcast_to(sigma, z.shape).tofile(self.path / "sigma")
        (self.path / "ash.R").write_text(SCRIPT)
        self.process = subprocess.Popen(
            ["Rscript", "ash.R"], cwd=self.path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        weakref.finalize(self, self.process.communicate)

    def __call__(self):
        print(file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n"
        return np.fromfile(self.path / "means")
