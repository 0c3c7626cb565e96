"""Print a constraints file for pip that holds each dependency at the oldest version that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

# A requirement's name and its lower bound, as in "dask[array]>=2025.1" or "numba>=0.61,<0.69".
LOWER_BOUND = re.compile(r"([\w.-]+).*?>=\s*([\w.]+)")


def oldest_versions(project):
    """Return "name==version" for each requirement that has a lower bound, those of the extras too."""
    requirements = list(project["dependencies"])
    for extra in project["optional-dependencies"].values():
        requirements += extra
    return sorted({f"{bound[1]}=={bound[2]}" for bound in map(LOWER_BOUND.match, requirements) if bound})


if __name__ == "__main__":
    path = Path(__file__).parent.parent / "pyproject.toml"
    print(*oldest_versions(tomllib.loads(path.read_text(encoding="utf-8"))["project"]), sep="\n")
