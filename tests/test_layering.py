"""The import structure: layer order, no cycles, clean reference ops, and self-contained model families.

Imports are read from the source, so those inside functions and under `TYPE_CHECKING` count too.
"""

import ast
import functools
import graphlib
import re
from collections import defaultdict
from importlib.util import resolve_name

import pytest

from helpers import ROOT, list_imported_modules
from msrnet_jax.models import FAMILIES

PACKAGE = "msrnet_jax"
SOURCE_DIRECTORY = ROOT / PACKAGE
LAYERS = [
    *("_version", "errors", "files", "parallel", "progress", "fingerprint", "compilation", "measurement"),
    *("metric_table", "ops", "distributed", "images", "datasets", "data", "metrics", "models", "testing", "config"),
    *("runs", "weights", "inference", "evaluation", "training", "doctor", "demo", "pytorch", "export"),
    *("__init__", "cli", "__main__"),
]
"""The top-level modules and packages. Each may import only from those before it."""
FORBIDDEN_IMPORTS = {
    "images": ("jax", "flax"),
    "datasets": ("jax", "flax"),
    "data": ("jax", "flax"),
    "metrics": ("jax", "flax"),
    "models": ("pathlib", "ml_collections", "msrnet_jax.distributed", "msrnet_jax.data"),
}
MODULE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE_DIRECTORY.rglob("*.py")
}


def is_package(module):
    return MODULE_PATHS[module].name == "__init__.py"


def is_within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def get_child(package, module):
    """Return the name of the file or subpackage of `package` that contains `module`."""
    return "__init__" if module == package else module.removeprefix(f"{package}.").partition(".")[0]


@functools.cache
def read_imports(module, suffix=".py"):
    """Return `(local name, absolute dotted name)` for each import in a module, or in its `.pyi` stub."""
    path = MODULE_PATHS[module].with_suffix(suffix)
    package = module if is_package(module) else module.rpartition(".")[0]
    imports = []
    for node in ast.walk(ast.parse(path.read_text() if path.exists() else "")):
        if isinstance(node, ast.Import):
            imports += [(alias.asname or alias.name, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            imports += [(alias.asname or alias.name, f"{source}.{alias.name}") for alias in node.names]
    return imports


def resolve_import(dotted_name):
    """Yield the project modules that importing `dotted_name` uses, following a package's re-exports to their source."""
    module, _, attribute = dotted_name.rpartition(".")
    if dotted_name in MODULE_PATHS:
        yield dotted_name
    elif module in MODULE_PATHS:
        yield module
        if is_package(module):
            exports = dict(read_imports(module) + read_imports(module, ".pyi"))
            if attribute in exports:
                yield from resolve_import(exports[attribute])


def get_dependencies(module):
    """Return the project modules that `module` imports. A lazy export in a stub counts for the module that uses it."""
    return {dependency for _, name in read_imports(module) for dependency in resolve_import(name)} - {module}


def test_every_top_level_module_has_a_layer():
    assert {get_child(PACKAGE, module) for module in MODULE_PATHS} == set(LAYERS)


def test_imports_are_resolved_through_init_files_and_stubs():
    assert "msrnet_jax.files.paths" in resolve_import("msrnet_jax.files.as_path")
    assert "msrnet_jax.distributed.launch" in resolve_import("msrnet_jax.Launch")


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_lower_layers(layer):
    allowed_layers = LAYERS[: LAYERS.index(layer) + 1]
    for module in MODULE_PATHS:
        if get_child(PACKAGE, module) == layer:
            for dependency in get_dependencies(module):
                assert get_child(PACKAGE, dependency) in allowed_layers, f"{module} imports {dependency}"


@pytest.mark.parametrize("layer", FORBIDDEN_IMPORTS)
def test_layer_has_no_forbidden_imports(layer):
    for module in MODULE_PATHS:
        if get_child(PACKAGE, module) == layer:
            for _, name in read_imports(module):
                assert not is_within(name, *FORBIDDEN_IMPORTS[layer]), f"{module} imports {name}"


@pytest.mark.parametrize("package", sorted(filter(is_package, MODULE_PATHS)))
def test_package_has_no_import_cycle(package):
    """Each file and each complete subpackage is one node, so a cycle through different files of a subpackage fails."""
    graph = defaultdict(set)
    for module in MODULE_PATHS:
        if is_within(module, package):
            child = get_child(package, module)
            dependencies = {get_child(package, name) for name in get_dependencies(module) if is_within(name, package)}
            graph[child] |= dependencies - {child}
    graphlib.TopologicalSorter(graph).prepare()  # Raises CycleError, which lists the cycle.


@pytest.mark.parametrize("module", ["msrnet_jax.ops.reference", "msrnet_jax.ops.composites"])
def test_reference_ops_import_no_optimized_implementation(module):
    for dependency in get_dependencies(module):
        assert not is_within(dependency, "msrnet_jax.ops.cpu", "msrnet_jax.ops.gpu", "msrnet_jax.ops.xla")


def test_config_imports_op_table_without_jax():
    imported_modules = list_imported_modules("-c", "import msrnet_jax.config")
    assert "msrnet_jax.ops.table" in imported_modules
    assert "jax" not in imported_modules


def test_only_runtime_module_imports_private_jax_api():
    importers = {module for module in MODULE_PATHS for _, name in read_imports(module) if "_src" in name.split(".")}
    assert importers == {"msrnet_jax.distributed.runtime"}


def test_only_ops_dispatch_on_platform():
    for module, path in MODULE_PATHS.items():
        source = path.read_text()
        assert "default_backend" not in source, module
        if not is_within(module, "msrnet_jax.ops"):
            assert "platform_dependent" not in source, module


@pytest.mark.parametrize("family", FAMILIES)
def test_family_is_named_only_in_its_directory_and_reference_model(family):
    """Comments and docstrings count too. The package and its command share their name with one family."""
    allowed_paths = (
        SOURCE_DIRECTORY / "models" / family,
        SOURCE_DIRECTORY / "pytorch" / f"{family}.py",
        SOURCE_DIRECTORY / "models/__init__.py",
    )
    product_name = re.compile(r'msrnet_jax|msrnet-demo|`msrnet[ `]|msrnet: error|prog="msrnet"')
    for path in MODULE_PATHS.values():
        if not any(path.is_relative_to(allowed_path) for allowed_path in allowed_paths):
            assert family not in product_name.sub("", path.read_text()).lower(), path
