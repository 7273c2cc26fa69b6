"""The config files that defined a model's custom code, so that a shared model can include them."""

from contextlib import suppress
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from msrnet_jax.config.serialization import get_model_fields
from msrnet_jax.models.family import ModelConfig


class ConfigFile(NamedTuple):
    """A config file, and the argument of its `get_config`, which is empty if there is none."""

    path: Path
    variant: str

    def list_source_files(self) -> list[Path]:
        """Return the file and the Python modules that it imports from its own directory, without running them."""
        finder = ModuleFinder([str(self.path.parent)], excludes=[__name__.partition(".")[0]])
        finder.run_script(str(self.path))
        file_names = (getattr(module, "__file__", None) for module in finder.modules.values())
        return sorted(Path(name) for name in file_names if name and name.endswith(".py"))


_FILES_BY_CODE: WeakKeyDictionary[Any, ConfigFile] = WeakKeyDictionary()
"""Kept apart from `Config`, whose equality and stored fields must not depend on a local path."""


def list_custom_code(model: ModelConfig) -> list[Any]:
    """Return the custom classes and functions that building `model` requires."""
    return list(filter(callable, get_model_fields(model).values()))


def record_config_file(model: ModelConfig, file: ConfigFile) -> None:
    """Record that `file` supplies the custom code of `model`."""
    for code in list_custom_code(model):
        with suppress(TypeError):  # Some callables, such as NumPy's ufuncs, do not support weak references.
            _FILES_BY_CODE[code] = file


def find_config_file(model: ModelConfig) -> ConfigFile | None:
    """Return the existing config file that supplied the custom code of `model`, or None if there is none."""
    files = (_FILES_BY_CODE[code] for code in list_custom_code(model) if code in _FILES_BY_CODE)
    return next((file for file in files if file.path.is_file()), None)
