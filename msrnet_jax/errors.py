"""Errors that the user can fix, and helpers for their messages. The CLI prints these errors without a traceback."""

import difflib
import errno
from collections.abc import Iterable
from importlib.util import find_spec

OUT_OF_MEMORY_HINT = (
    "For training, set --config.run.recompute=True or --config.train.accumulate=2, use more devices, or reduce "
    "--config.train.batch_size or --config.image_size. For inference, reduce --batch-size."
)


class InputError(Exception):
    """A file, directory or option is invalid."""


class TrainingError(Exception):
    """A training run cannot continue. Its earlier checkpoints are intact."""


class Interrupted(TrainingError):
    """A signal stopped the training run. A checkpoint was saved, and the same call resumes from it."""


def make_locked_error(output: object) -> InputError:
    """Return the error for an `output` whose lock another process holds."""
    return InputError(f"Another process is writing to {output}. Wait for it to finish, or choose another output path.")


def format_list(items: Iterable[object], limit: int = 8) -> str:
    """Return the first `limit` items as indented lines to append to a message, then a count of the omitted items."""
    lines = [str(item) for item in items]
    if len(lines) > limit:
        lines[limit:] = [f"... and {len(lines) - limit} more"]
    return "".join(f"\n  {line}" for line in lines)


def get_first_line(error: BaseException) -> str:
    """Return the first line of an error message, without its middle if it exceeds 300 characters.

    Messages from libraries such as XLA can be pages long.
    """
    line = (str(error).strip() or repr(error)).partition("\n")[0]
    return line if len(line) <= 300 else f"{line[:150]} ... {line[-150:]}"


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` reports a full disk, an exceeded quota or an exceeded file size limit."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed memory allocation in XLA."""
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)


def suggest_closest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the choice that is most similar to `word`, or "" if none is similar."""
    matches = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def check_choice(name: str, value: object, choices: Iterable[str], suffix: str = "") -> None:
    """Raise `InputError` unless `value` is one of `choices`.

    Args:
        name: The parameter's name, which starts the error message.
        value: The value to check.
        choices: The valid values.
        suffix: Text that follows the choices in the error message, such as ", or a function".
    """
    choices = list(choices)
    if value not in choices:
        raise InputError(f"{name} cannot be {value!r}. Valid values: {', '.join(choices)}{suffix}.")


def check_format_version(version: object, max_version: int, source: object) -> None:
    """Raise `InputError` unless the format `version` read from `source` is an integer of at most `max_version`."""
    if not isinstance(version, int) or version > max_version:
        raise InputError(
            f"{source} has format version {version}, but this msrnet_jax reads up to version {max_version}. "
            "Upgrade msrnet_jax."
        )


def check_extra_installed(extra: str, feature: str, *modules: str) -> None:
    """Raise `InputError` if one of the `modules` that `feature` requires is missing, naming the `extra` to install."""
    if missing_modules := [module for module in modules if not find_spec(module)]:
        raise InputError(
            f"{feature} requires {', '.join(missing_modules)}. Install msrnet_jax with its `{extra}` extra."
        )
