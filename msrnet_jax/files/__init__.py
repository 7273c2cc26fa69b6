"""File access for local and `gs://` paths, with atomic writes and checks against accidental overwriting."""

from msrnet_jax.files.atomic import remove_temporary_files, write_atomically, write_text
from msrnet_jax.files.operations import (
    invalidate_listing_cache,
    list_files,
    move_path,
    open_local_copy,
    remove_directory,
)
from msrnet_jax.files.outputs import ExistingOutputError, Output, check_output_paths, reserve_outputs
from msrnet_jax.files.paths import (
    Location,
    as_list,
    as_local_path,
    as_path,
    get_existing_path,
    is_remote,
    make_absolute,
    resolve_path,
    split_name,
)

__all__ = [
    "ExistingOutputError",
    "Location",
    "Output",
    "as_list",
    "as_local_path",
    "as_path",
    "check_output_paths",
    "get_existing_path",
    "invalidate_listing_cache",
    "is_remote",
    "list_files",
    "make_absolute",
    "move_path",
    "open_local_copy",
    "remove_directory",
    "remove_temporary_files",
    "reserve_outputs",
    "resolve_path",
    "split_name",
    "write_atomically",
    "write_text",
]
