"""The commands. Each module here is one, and has its name.

A module's docstring is its help. It has `add_arguments(parser)`, and `run(options)`, which returns what to print.
Every command also gets `options.workers`, `options.json` and `options.progress`.
"""
