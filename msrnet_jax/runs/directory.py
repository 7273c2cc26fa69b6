"""The files of a run directory, its lock, and the check that a command may resume the run."""

import hashlib
import importlib.metadata
import itertools
import json
import logging
import platform
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import cv2
import filelock

from msrnet_jax._version import __version__
from msrnet_jax.config.schema import Config
from msrnet_jax.config.serialization import compute_code_digests, diff_configs, serialize_config
from msrnet_jax.errors import InputError, check_format_version, format_list
from msrnet_jax.files import invalidate_listing_cache, is_remote, move_path, remove_temporary_files, write_text
from msrnet_jax.runs.migrations import migrate_config

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
RECORDED_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "pillow")

Manifest = dict[str, list[list[str]]]
"""Maps each split to one row per example: its name, file digests, mask rule and, last, its dataset's name."""


class RunDirectory:
    """The paths and metadata of one training run, on a local disk or in an object store."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata_file = path / "run.json"
        self.manifest_file = path / "data.json"
        self.autotuning_file = path / "forms.json"
        self.log_file = path / "log.jsonl"
        self.checkpoints = path / "checkpoints"
        self.tensorboard = path / "tensorboard"
        self.final_weights = path / "weights.safetensors"
        self.best_weights = path / "best.safetensors"
        self._owner_file = path / ".owner"
        self._owner_token = uuid.uuid4().hex

    def __str__(self) -> str:
        return str(self.path)

    def read_config(self) -> dict[str, Any]:
        """Return the fields of the stored config, migrated to the current format."""
        return migrate_config(self._read_metadata()["config"])

    def has_started(self) -> bool:
        """Return whether a step was logged or saved. If not, `run.json` may be overwritten."""
        if self.final_weights.exists() or any(self.checkpoints.glob("*")):
            return True
        return self.log_file.is_file() and b'"train"' in self.log_file.read_bytes()

    def check_same_run(self, config: Config, manifest: Manifest) -> None:
        """Raise `InputError` unless the directory is unused or contains a run with this config, code and data.

        The fields of `config.run` may differ from the stored ones.
        """
        if self.path.is_file():
            raise InputError(f"--workdir {self.path} is a file, not a directory. Choose another --workdir.")
        if not self.metadata_file.exists():
            output_files = (self.manifest_file, self.log_file, self.best_weights)
            if self.has_started() or any(file.exists() for file in output_files):
                raise InputError(f"{self.path} contains files that a run would overwrite. Choose another --workdir.")
            return
        metadata = self._read_metadata()
        if not self.has_started():
            return
        changes = [
            line for name, line in diff_configs(self.read_config(), config).items() if not name.startswith("run.")
        ]
        changes += _diff_code(metadata, config) + self._diff_data(metadata, manifest)
        if changes:
            raise InputError(
                f"{self.path} contains a run with different settings or data:{format_list(changes, 12)}\n"
                "To resume it, rerun its original command. Otherwise choose another --workdir, "
                "with --init to start from this run's weights."
            )

    def write_metadata(self, config: Config, manifest: Manifest, device_kinds: list[str]) -> None:
        """Write `run.json` and `data.json` in the current format. `device_kinds` has one entry per device."""
        if self.metadata_file.exists() and not self.has_started():  # Left by an attempt that completed no step.
            for file in (self.best_weights, self.log_file):
                file.unlink(missing_ok=True)
        metadata = {
            "format_version": FORMAT_VERSION,
            "config": serialize_config(config),
            "code": compute_code_digests(config),
            "data_digest": _compute_manifest_digest(manifest),
            "versions": _get_library_versions(),
            "devices": Counter(device_kinds),
        }
        write_text(self.metadata_file, json.dumps(metadata, indent=2) + "\n")
        write_text(self.manifest_file, json.dumps(manifest))

    def quarantine(self, corrupt_path: Path) -> Path:
        """Move a corrupt file or checkpoint to an unused name in `damaged/`, and return its new path."""
        candidates = (self.path / "damaged" / f"{number}-{corrupt_path.name}" for number in itertools.count(1))
        destination = next(path for path in candidates if not path.exists())
        move_path(corrupt_path, destination)
        return destination

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold exclusive write access to the directory, and remove temporary files that a killed run left.

        The operating system releases a file lock when its process exits, so a killed run never blocks a restart.
        Object stores have no locks, so each run also writes a token to `.owner`. An older run stops when
        `is_lock_owner` finds another run's token there.

        Raises:
            InputError: Another process holds the file lock.
        """
        with ExitStack() as resources:
            if not is_remote(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    resources.enter_context(filelock.FileLock(self.path / ".lock").acquire(blocking=False))
                except filelock.Timeout:
                    raise InputError(
                        f"Another run is writing to {self.path}. Stop that run, or choose another --workdir."
                    ) from None
            remove_temporary_files(
                self.metadata_file,
                self.manifest_file,
                self.log_file,
                self.final_weights,
                self.best_weights,
                self._owner_file,
                self.autotuning_file,
            )
            write_text(self._owner_file, self._owner_token)
            yield

    def is_lock_owner(self) -> bool:
        """Return whether this object was the last to acquire the lock."""
        invalidate_listing_cache(self.path)
        return self._owner_file.read_text() == self._owner_token

    def _read_metadata(self) -> dict[str, Any]:
        if not self.metadata_file.is_file():
            raise InputError(
                f"{self.path} is not a run directory: it has no {self.metadata_file.name}. "
                "Pass the --workdir of a training run, or a weights file."
            )
        metadata = _read_json(self.metadata_file)
        if "format_version" not in metadata:
            raise InputError(
                f"{self.metadata_file} was not written by msrnet_jax: it has no format_version. Use another directory."
            )
        check_format_version(metadata["format_version"], FORMAT_VERSION, self.path)
        return metadata

    def _diff_data(self, metadata: dict[str, Any], manifest: Manifest) -> list[str]:
        """Describe each change in the data. The stored manifest is needed only if the digests differ."""
        if metadata.get("data_digest") == _compute_manifest_digest(manifest):
            return []
        if not self.manifest_file.exists():
            raise InputError(
                f"{self.manifest_file} is missing, and {self.metadata_file.name} has no digest that matches this data. "
                "Restore the file, pass exactly the data that the run started with, "
                f"or start from its weights with --init {self} and a new --workdir."
            )
        return _diff_manifests(_read_json(self.manifest_file), manifest)


def _get_library_versions() -> dict[str, str]:
    # OpenCV is distributed under several package names, so its version comes from the module.
    versions = {"msrnet_jax": __version__, "python": platform.python_version(), "opencv": cv2.__version__}
    return versions | {name: importlib.metadata.version(name) for name in RECORDED_LIBRARIES}


def _read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise InputError(f"{file} is corrupt: {error}. Restore it from a backup.") from None


def _diff_code(metadata: dict[str, Any], config: Config) -> list[str]:
    """Describe each config field whose custom code differs from its stored digest."""
    stored_digests = metadata.get("code")
    if not stored_digests or config.run.allow_changed_code:
        return []
    stored_version = metadata["versions"]["python"]
    if stored_version.split(".")[:2] != list(platform.python_version_tuple()[:2]):
        log.warning(
            f"The run started under Python {stored_version} and this is Python {platform.python_version()}, "
            "so changes to the config's custom code cannot be detected."
        )
        return []
    return [
        f"the code of {name} has changed (to accept this, set --config.run.allow_changed_code=True)"
        for name, digest in compute_code_digests(config).items()
        if stored_digests.get(name, digest) != digest
    ]


def _drop_dataset_names(rows: list[list[str]]) -> list[tuple[str, ...]]:
    """Remove the last column. A dataset is named after its directory, which may be renamed during a run."""
    return [tuple(row[:-1]) for row in rows]


def _compute_manifest_digest(manifest: Manifest) -> str:
    rows_by_split = {split: _drop_dataset_names(rows) for split, rows in manifest.items()}
    return hashlib.sha256(json.dumps(rows_by_split).encode()).hexdigest()[:16]


def _diff_manifests(old: Manifest, new: Manifest) -> list[str]:
    """Describe each example that was removed, added or changed, or else a change of order."""
    changes = []
    for split in new:
        old_rows, new_rows = _drop_dataset_names(old[split]), _drop_dataset_names(new[split])
        only_old = {row[0] for row in Counter(old_rows) - Counter(new_rows)}
        only_new = {row[0] for row in Counter(new_rows) - Counter(old_rows)}
        changes += [f"{split} pair {name} was removed" for name in sorted(only_old - only_new)]
        changes += [f"{split} pair {name} was added" for name in sorted(only_new - only_old)]
        changes += [f"{split} pair {name} has changed" for name in sorted(only_old & only_new)]
        if old_rows != new_rows and not (only_old or only_new):
            changes.append(f"the {split} datasets are in a different order")
    return changes
