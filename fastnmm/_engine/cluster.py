"""A name that is moving to `tasks`."""

from fastnmm._engine.tasks import _run_on_cluster

run_on_cluster = _run_on_cluster
