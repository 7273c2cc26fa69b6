"""The local files behind a weights source, which no output may replace."""

import os
from pathlib import Path

from msrnet_jax.files import Location, as_path
from msrnet_jax.weights.hub import list_packaged_models


def list_weight_files(source: Location) -> list[Path]:
    """Return the files and directories that hold the weights `source`, without downloading anything.

    For a run directory, these are all of the run's own files, even those that it has not written yet. Other files in
    it, such as the results of an evaluation, are not included.
    """
    path = as_path(source)
    if not path.is_dir():
        packaged_file = list_packaged_models().get(os.fspath(source))
        return [path] if path.exists() else [packaged_file] if packaged_file else []
    from msrnet_jax.runs.directory import RunDirectory

    run = RunDirectory(path)
    if not run.metadata_file.exists():
        return [path / "model.safetensors"]
    metadata_files = [run.metadata_file, run.manifest_file, run.autotuning_file, run.log_file]
    return [*metadata_files, run.checkpoints, run.final_weights, run.best_weights]
