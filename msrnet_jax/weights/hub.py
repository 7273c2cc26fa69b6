"""Resolution of a weights source: a path, the name of a packaged model, or a Hugging Face Hub name."""

import os
import re
from pathlib import Path
from urllib.parse import quote

from msrnet_jax.errors import InputError, suggest_closest
from msrnet_jax.files import Location, as_path
from msrnet_jax.models.catalog import PRETRAINED_WEIGHTS

PACKAGED_DIRECTORY = Path(__file__).parent.parent / "trained"
DEFAULT_WEIGHTS = "camo_small"
EXPORT_SUFFIXES = (".onnx", ".stablehlo")
FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", *EXPORT_SUFFIXES)
HUB_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")


def is_hub_name(source: str) -> bool:
    """Return whether `source` has the format `owner/name` or `owner/name@revision` and is not a local path."""
    has_hub_format = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", source) and not source.endswith(FILE_SUFFIXES)
    return bool(has_hub_format) and not Path(source).exists()


def list_packaged_models() -> dict[str, Path]:
    """Return the weights file of each model that is distributed with the package, by model name."""
    return {file.stem: file for file in sorted(PACKAGED_DIRECTORY.glob("*.safetensors"))}


def check_weights_source(source: str) -> str:
    """Return `source`, or raise `InputError` if `find_weights` cannot resolve it. Does not use the network."""
    # A misspelled run in an existing directory must not download an unrelated model of the same name.
    owner = source.partition("/")[0]
    is_on_hub = is_hub_name(source) and (source in PRETRAINED_WEIGHTS.values() or not Path(owner).exists())
    if not (as_path(source).exists() or source in list_packaged_models() or is_on_hub):
        suggestion = suggest_closest(source, list_packaged_models())
        raise InputError(f"There is no file or run directory {source}.{suggestion}")
    return source


def find_weights(source: Location) -> Path:
    """Return the weights file or run directory that `source` refers to, downloading it if necessary.

    An existing path takes precedence over a packaged model or a Hub repository of the same name.
    """
    name = check_weights_source(os.fspath(source))
    if not (path := as_path(name)).exists():
        return list_packaged_models().get(name) or fetch_weights_file(name)
    is_hub_directory = path.is_dir() and not (path / "run.json").exists() and (path / "model.safetensors").exists()
    return path / "model.safetensors" if is_hub_directory else path


def get_hub_url(source: str) -> str:
    """Return the download URL of `model.safetensors` for the Hub name `source`."""
    name, _, revision = source.partition("@")
    return f"https://huggingface.co/{name}/resolve/{quote(revision or 'main', safe='')}/model.safetensors"


def fetch_weights_file(source: str) -> Path:
    """Return the path of the file `source`, or of the cached download if `source` is a Hub name."""
    if not is_hub_name(source):
        if not as_path(source).is_file():
            raise InputError(f"There is no file {source}.")
        return as_path(source)
    from msrnet_jax.weights.hub_cache import record_hub_digest  # It imports JAX, which an ONNX file does not need.

    name, _, revision = source.partition("@")
    try:
        file = Path(_download_weights_file(name, revision or None))
    except Exception as error:  # The exception types depend on the HTTP client that huggingface_hub uses.
        raise InputError(
            f"{source} is not a file, and could not be downloaded from the Hugging Face Hub: {_describe_error(error)}"
        ) from None
    record_hub_digest(name, file)
    return file


def _download_weights_file(name: str, revision: str | None) -> str:
    """Return the cached path of the repository's `model.safetensors`, or else of its `pytorch_model.bin`."""
    import huggingface_hub
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    for file_name in HUB_FILE_NAMES:
        try:
            return huggingface_hub.hf_hub_download(name, file_name, revision=revision)
        except RemoteEntryNotFoundError:
            continue
        except LocalEntryNotFoundError:  # The Hub did not answer, so a request for the other file would only wait.
            cached_path = huggingface_hub.try_to_load_from_cache(name, HUB_FILE_NAMES[-1], revision=revision)
            if not isinstance(cached_path, str):
                raise
            return cached_path
    raise InputError(
        f"It has neither {' nor '.join(HUB_FILE_NAMES)}. If its weights have another name, download the file and pass "
        "its path. Weights that are sharded over several files must be merged first."
    )


def _describe_error(error: BaseException) -> str:
    """Return the reason for a failed download on one line.

    The client reports a rejected request, such as a 403, as a connection problem whose cause has the reason.
    """
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    if isinstance(error, LocalEntryNotFoundError) and (cause := error.__cause__):
        if isinstance(cause, HfHubHTTPError):
            return _describe_error(cause)
        return f"It is not in the cache, and the request failed: {_describe_error(cause)}"
    return " ".join(str(error).split()) or repr(error)
