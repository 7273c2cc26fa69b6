"""Downloads with the Hub's real client, from a mock Hub on loopback."""

import hashlib
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

from msrnet_jax import InputError
from msrnet_jax.weights import hub_cache
from msrnet_jax.weights.hub import find_weights, get_hub_url
from msrnet_jax.weights.tensor_files import read_tensors

CONTENT = safetensors.numpy.save({"weight": np.ones(64, np.float32)})
COMMIT = "a" * 40
FILE_PATHS = [
    "/owner/valid/resolve/main/model.safetensors",
    "/owner/valid/resolve/refs%2Fpr%2F1/model.safetensors",
    "/owner/pickled/resolve/main/pytorch_model.bin",
    f"/owner/valid/resolve/{COMMIT}/model.safetensors",
]
ERRORS_BY_REPOSITORY = {
    "gated": (401, {"X-Error-Code": "GatedRepo"}),
    "forbidden": (403, {"X-Error-Message": "The token lacks read access"}),
    "valid": (404, {"X-Error-Code": "RevisionNotFound"}),
}


class MockHubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, headers = ERRORS_BY_REPOSITORY.get(self.path.split("/")[2], (404, {"X-Error-Code": "EntryNotFound"}))
        if self.path in FILE_PATHS:
            status, headers = 200, {"ETag": hashlib.sha256(CONTENT).hexdigest(), "Content-Length": len(CONTENT)}
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": COMMIT}).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        if self.path in FILE_PATHS:
            self.wfile.write(CONTENT)

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def mock_hub(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    # Ignore the timeouts in the environment: the HTTP client raises OverflowError for very large ones.
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", constants.DEFAULT_DOWNLOAD_TIMEOUT)
    with HTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, options in {
            "hf_hub_download": {"endpoint": endpoint, "token": False},
            "hf_hub_url": {"endpoint": endpoint},
            "get_hf_file_metadata": {"token": False, "timeout": constants.DEFAULT_ETAG_TIMEOUT},
        }.items():
            monkeypatch.setattr(huggingface_hub, name, partial(getattr(huggingface_hub, name), **options))
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("owner/gated", "Cannot access gated repo"),
        ("owner/forbidden", "403 Forbidden: The token lacks read access"),
        ("owner/valid@typo", "Revision Not Found"),
        ("owner/sharded", "neither model.safetensors nor pytorch_model.bin"),
    ],
)
def test_download_error_gives_reason(source, reason):
    with pytest.raises(InputError, match=reason):
        find_weights(source)


def test_revision_may_contain_slashes():
    assert find_weights("owner/valid@refs/pr/1").read_bytes() == CONTENT
    assert get_hub_url("owner/valid@refs/pr/1").endswith(FILE_PATHS[1])


def test_cached_files_are_found_offline(monkeypatch):
    files = {source: find_weights(source) for source in ("owner/valid", "owner/pickled")}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert {source: find_weights(source) for source in files} == files
    with pytest.raises(InputError, match=r"not in the cache.*offline mode"):
        find_weights("owner/other")


@pytest.mark.parametrize("has_symlinks", [True, False])
def test_corrupt_cached_file_is_named_offline_and_deleting_it_repairs_cache(has_symlinks, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", not has_symlinks)
    file = find_weights("owner/valid")
    assert file.is_symlink() == has_symlinks
    blob = file.resolve()
    assert read_tensors(file)["weight"].all()
    blob.write_bytes(CONTENT[:-128] + bytes(128))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=f"SHA-256.*Delete {blob} "):
        read_tensors(find_weights("owner/valid"))
    blob.unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert read_tensors(find_weights("owner/valid"))["weight"].all()


def test_verified_file_is_hashed_again_only_after_it_changes(monkeypatch):
    monkeypatch.setattr(hub_cache, "TIMESTAMP_RESOLUTION_SECONDS", -1)
    file = find_weights("owner/valid")
    read_tensors(file)
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        read_tensors(file)
    file.write_bytes(CONTENT[:-1])
    with pytest.raises(InputError, match="SHA-256"):
        read_tensors(file)
