"""Removal of corrupt entries from the persistent compilation cache."""

import zlib

import pytest
from jax._src.compilation_cache import compress_executable

from msrnet_jax import compilation

EXECUTABLE = bytes(range(256)) * 8


@pytest.mark.parametrize("compress", [compress_executable, zlib.compress])
def test_entries_that_became_corrupt_are_removed(tmp_path, compress):
    content = compress(EXECUTABLE)
    corrupt_contents = {"truncated": content[:-9], "empty": b"", "zeroed": bytes(len(content))}
    for name in ("valid", *corrupt_contents):
        (tmp_path / f"{name}-cache").write_bytes(content)
    compilation.remove_corrupt_entries(tmp_path)
    assert len(list(tmp_path.glob("*-cache"))) == 4
    for name, corrupt_content in corrupt_contents.items():
        (tmp_path / f"{name}-cache").write_bytes(corrupt_content)
    compilation.remove_corrupt_entries(tmp_path)
    assert [file.name for file in tmp_path.glob("*-cache")] == ["valid-cache"]


def test_unchanged_entries_are_not_read_again(tmp_path, monkeypatch):
    checked_contents = []
    monkeypatch.setattr(compilation, "_is_corrupt", checked_contents.append)
    monkeypatch.setattr(compilation, "TIMESTAMP_RESOLUTION_SECONDS", -1)
    (tmp_path / "entry-cache").write_bytes(EXECUTABLE)
    for _ in range(2):
        compilation.remove_corrupt_entries(tmp_path)
    assert checked_contents == [EXECUTABLE]
