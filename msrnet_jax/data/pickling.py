"""Serialization of objects that refer to the user's code, for another process."""

import sys
import sysconfig
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType

import cloudpickle


def pickle_with_user_code(value: object) -> bytes:
    """Pickle `value`, including the code and the current globals of the user's functions and classes that it uses.

    Another process may be unable to import the user's modules, as for one beside a config file, and would not see
    later assignments to their globals. If those globals cannot be pickled, the modules are referenced by name.
    """
    with suppress(Exception), ExitStack() as registrations:
        registered_names = cloudpickle.list_registry_pickle_by_value()
        for name, module in list(sys.modules.items()):
            if name not in registered_names and _is_user_module(name, module):
                cloudpickle.register_pickle_by_value(module)
                registrations.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(value)
    return cloudpickle.dumps(value)


def _is_user_module(name: str, module: object) -> bool:
    if type(module) is not ModuleType or module.__name__ != name or name.partition(".")[0] == "msrnet_jax":
        return False
    file = vars(module).get("__file__") or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    return file.endswith(".py") and not is_installed and not Path(file).is_relative_to(sysconfig.get_path("stdlib"))
