"""Parsing of the `dataset.yaml` format that the authors' releases use."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from msrnet_jax.datasets.pairs import FileSource
from msrnet_jax.errors import InputError, format_list
from msrnet_jax.files import as_path

ENTRY_SCHEMA = "name: {root, image: {path, suffix}, mask: {path, suffix}}"


class YamlSelection(NamedTuple):
    """A `dataset.yaml` file and the entries selected from it."""

    file: Path
    names: list[str]
    """The selected entries. An empty list selects all of them."""

    @classmethod
    def from_source(cls, source: str | Path) -> "YamlSelection | None":
        """Parse `dataset.yaml` or `dataset.yaml:one,two`. Return None if `source` is not a YAML path."""
        match = re.fullmatch(r"(.*\.ya?ml)(?::([^:]*))?", str(source), re.IGNORECASE)
        if match is None:
            return None
        return cls(as_path(match[1]), match[2].split(",") if match[2] else [])

    def read_entries(self) -> dict[str, tuple[FileSource, FileSource]]:
        """Return the (images, masks) of each selected entry. A relative `root` is relative to the YAML file."""
        try:
            entries = {str(name): entry for name, entry in yaml.safe_load(self.file.read_bytes()).items()}
            if unknown := [name for name in self.names if name not in entries]:
                raise InputError(f"{self.file} has no entry {unknown[0]}. Its entries are:{format_list(entries)}")
            return {
                name: (self._parse_source(entries[name], "image"), self._parse_source(entries[name], "mask"))
                for name in self.names or entries
            }
        except yaml.reader.ReaderError:
            raise InputError(f"{self.file} is not Unicode text. Save it as UTF-8.") from None
        except (OSError, yaml.YAMLError) as error:
            raise InputError(f"{self.file} cannot be read: {error}") from None
        except (AttributeError, KeyError, TypeError):
            raise InputError(f"Each entry of {self.file} must have the structure `{ENTRY_SCHEMA}`.") from None

    def _parse_source(self, entry: Any, key: str) -> FileSource:
        root, path = (str(part).replace("\\", "/") for part in (entry["root"], entry[key]["path"]))
        return FileSource(self.file.parent / root / path, entry[key].get("suffix", ""))
