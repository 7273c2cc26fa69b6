"""Prepared data: datasets stored by TensorFlow Datasets in a few large ArrayRecord files, for pods and object stores.

A record contains the original bytes of an image and its mask, so it decodes to the same example as the source files.
"""

import json
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from msrnet_jax.datasets.examples import Example
from msrnet_jax.datasets.pairs import DatasetFiles, Pair
from msrnet_jax.errors import check_extra_installed, check_format_version, get_first_line
from msrnet_jax.files import list_files, write_atomically, write_text

FORMAT_VERSION = 1
INDEX_FILE = "msrnet_jax.json"
"""Written last, so a directory that contains it is complete."""


class RecordCache:
    """The records of one dataset. Each thread caches its last record, so an image and its mask cost one request."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._cache = threading.local()

    def __reduce__(self) -> tuple[type["RecordCache"], tuple[Any]]:
        """Omit the cache from a pickle. An input worker process reopens the files on its first read."""
        return RecordCache, (self._source,)

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        if getattr(self._cache, "index", None) != index:
            try:
                self._cache.record = self._source[index]
            except RuntimeError as error:
                raise OSError(get_first_line(error)) from None
            self._cache.index = index
        return self._cache.record


@dataclass(frozen=True)
class RecordFile:
    """An `ImageFile` stored in a record."""

    records: RecordCache
    index: int
    feature: str
    """`image` or `mask`."""
    label: str

    def read_bytes(self) -> bytes:
        return bytes(self.records[self.index][self.feature])

    def __str__(self) -> str:
        return self.label


def is_prepared(directory: Path) -> bool:
    """Return whether `directory` was written by `prepare_datasets`."""
    return (directory / INDEX_FILE).exists()


def open_prepared(directory: Path) -> list[DatasetFiles]:
    """Return the datasets in a prepared `directory`. Records are read on demand."""
    metadata = json.loads((directory / INDEX_FILE).read_bytes())
    check_format_version(metadata.get("format_version"), FORMAT_VERSION, directory)
    builder = _import_tfds().builder_from_directory(str(directory))
    files = list_files(directory)
    datasets = []
    for entry in metadata["sets"]:
        records = RecordCache(builder.as_data_source(entry["split"]))
        pairs = [
            Pair(
                name,
                RecordFile(records, index, "image", f"the image of {name} in {directory}"),
                RecordFile(records, index, "mask", f"the mask of {name} in {directory}"),
            )
            for index, name in enumerate(entry["names"])
        ]
        datasets.append(
            DatasetFiles(
                entry["name"], pairs, entry["mask_rule"], has_clips=entry.get("has_clips", False), source_files=files
            )
        )
    return datasets


def prepare_datasets(datasets: Mapping[str, Sequence[Example]], output_directory: Path) -> None:
    """Write validated examples, given by dataset name, to `output_directory` with one TFDS split per dataset."""
    tfds = _import_tfds()
    names_by_split = {f"set_{index}": name for index, name in enumerate(datasets)}

    def generate_records(examples: Sequence[Example]) -> Iterator[tuple[int, dict[str, Any]]]:
        for index, (name, image, mask) in enumerate(example.pair for example in examples):
            yield index, {"name": name, "image": image.read_bytes(), "mask": mask.read_bytes()}

    # TFDS derives the stored dataset name and file names from the name of this class.
    class CamouflagedObjects(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[name-defined,call-arg]
        VERSION = tfds.core.Version(f"{FORMAT_VERSION}.0.0")

        def _info(self) -> Any:
            features = {"name": tfds.features.Text(), **dict.fromkeys(("image", "mask"), np.str_)}
            return self.dataset_info_from_configs(features=tfds.features.FeaturesDict(features), disable_shuffling=True)

        def _split_generators(self, download_manager: Any) -> dict[str, Any]:
            return {split: self._generate_examples(datasets[name]) for split, name in names_by_split.items()}

        _generate_examples = staticmethod(generate_records)

    tfds.disable_progress_bar()
    # Hide TFDS's output, which announces a download and prints the temporary path.
    with TemporaryDirectory() as temporary_directory, redirect_stdout(None):
        builder = CamouflagedObjects(data_dir=temporary_directory, file_format="array_record")
        # By default, TFDS first looks for a prepared copy in Google's public bucket.
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
        for file in Path(builder.data_dir).iterdir():
            with write_atomically(output_directory / file.name) as temporary_path:
                shutil.move(file, temporary_path)
    entries = [
        {
            "name": name,
            "split": split,
            "mask_rule": datasets[name][0].mask_rule,
            "has_clips": datasets[name][0].is_frame,
            "names": [example.pair.name for example in datasets[name]],
        }
        for split, name in names_by_split.items()
    ]
    write_text(output_directory / INDEX_FILE, json.dumps({"format_version": FORMAT_VERSION, "sets": entries}))


def _import_tfds() -> Any:
    check_extra_installed("tfds", "Prepared data", "tensorflow_datasets")
    import tensorflow_datasets

    return tensorflow_datasets
