"""The entry point of the `msrnet` command."""

import argparse
import sys
import threading
from collections.abc import Sequence

from msrnet_jax._version import __version__
from msrnet_jax.cli import compare, convert, data, demo, doctor, evaluate, export, predict, presets, score, train
from msrnet_jax.cli.arguments import StrictParser, resolve_config_argument, split_overrides
from msrnet_jax.cli.errors import exit_process, format_error, silence_library_logs
from msrnet_jax.cli.huge_pages import restart_with_huge_pages
from msrnet_jax.errors import Interrupted
from msrnet_jax.progress import STDERR, show_log_messages

PREEMPTED_EXIT_CODE = 75
"""EX_TEMPFAIL: a checkpoint was saved, and the same command resumes the run."""
INTERRUPTED_EXIT_CODE = 130
COMMANDS = (demo, doctor, train, predict, evaluate, score, convert, compare, export, data, presets)


def build_parser() -> argparse.ArgumentParser:
    """Return the argument parser, with one subcommand per module in `COMMANDS`."""
    parser = StrictParser(prog="msrnet", description="Camouflaged object detection in JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or in `sys.argv` by default, and return its exit code."""
    try:
        other_arguments, overrides = split_overrides(sys.argv[1:] if argv is None else argv)
        arguments = build_parser().parse_args(other_arguments)
        resolve_config_argument(arguments, overrides)
        with show_log_messages(always=True):
            return arguments.run(arguments) or 0
    except Interrupted:
        return PREEMPTED_EXIT_CODE
    except KeyboardInterrupt:
        return exit_process(INTERRUPTED_EXIT_CODE)
    except Exception as error:
        message = format_error(error)
        if message is None:
            raise
        print(f"msrnet: error: {message}", file=STDERR)
        return exit_process(1)


def program() -> int:
    """Run `main` as the console script. This may re-execute the process and changes global hooks, unlike `main`."""
    restart_with_huge_pages()
    silence_library_logs()
    _set_progress_bar_lock()
    return main()


def _set_progress_bar_lock() -> None:
    """Replace tqdm's default lock, a named semaphore that would stay in `/dev/shm` after SIGKILL."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())
