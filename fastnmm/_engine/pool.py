"""The names that are moving to `tasks`."""

from fastnmm._engine.tasks import borrowed, check_workers, collect, progress_bar, run, serial, thread_count

__all__ = ["borrowed", "check_workers", "collect", "progress_bar", "run", "serial", "thread_count"]
