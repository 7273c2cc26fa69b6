"""The `msrnet` command line: argument parsing and console output.

Each command is a module with `add_arguments(parser)` and `run(arguments)`, and its docstring is the command's help
text. `run` returns the exit code, or None for 0. Slow imports such as JAX are inside `run`, to keep `--help` fast.
"""
