"""Access to the tensors recorded from the authors' code, and the seeded weights that they were recorded with."""

import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest

from helpers import compute_array_error
from msrnet_jax import InputError
from msrnet_jax.config import resolve_config
from msrnet_jax.config.build import get_abstract_model, get_model_layout
from msrnet_jax.models.catalog import PRETRAINED_WEIGHTS
from msrnet_jax.weights.hub import fetch_weights_file

RECORDS_DIRECTORY = Path(__file__).parents[1] / "records"


def get_reference_path(relative_path):
    """Return a path under the directory of unpublishable images and records, or skip the test if it is not set."""
    root = os.environ.get("MSRNET_REFERENCE_DIR")
    if not root:
        pytest.skip("MSRNET_REFERENCE_DIR is not set")
    return Path(root) / relative_path


def fetch_hub_weights(backbone):
    """Return the weights file of a backbone name or a Hub repository, or skip the test if it cannot be fetched."""
    try:
        return fetch_weights_file(PRETRAINED_WEIGHTS.get(backbone) or backbone)
    except InputError:
        pytest.skip("the Hugging Face Hub is unreachable")


def make_seeded_normal(name, shape):
    """Return normal samples that depend only on `name`. NumPy keeps `RandomState` stable across releases."""
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)


def make_seeded_weight(name, shape):
    """Return a float32 parameter that depends only on its PyTorch key `name` and its `shape`."""
    noise = make_seeded_normal(name, shape)
    if len(shape) > 1:
        value = noise / np.sqrt(np.prod(shape[1:]))
    elif name.endswith("weight"):
        value = 1 + 0.1 * noise
    else:
        value = 0.1 * noise
    return value.astype(np.float32)


def make_seeded_tensors(layout, shapes, statistics=None):
    """Return a PyTorch state dict for the Flax `shapes`. Running variances are near 1 unless given in `statistics`."""
    tensors = layout.to_pytorch({name: np.empty(shape, np.float32) for name, shape in shapes.items()})
    seeded = {key: make_seeded_weight(key, tensor.shape) for key, tensor in tensors.items()}
    seeded |= {key: value + 1 for key, value in seeded.items() if key.endswith("running_var")}
    return seeded | (statistics or {})


def make_seeded_weights(config):
    """Return deterministic Flax weights for the model of `config`."""
    shapes = get_abstract_model(config.model).shapes
    layout = get_model_layout(config.model)
    return layout.from_pytorch(shapes, make_seeded_tensors(layout, shapes))


class Record:
    """The recorded tensors of one preset (see tests/records/README.md), with the matching config and weights.

    `source` is `portable` for the records in this repository, or `real` for those in `MSRNET_REFERENCE_DIR`.
    """

    def __init__(self, source, preset):
        directory = RECORDS_DIRECTORY if source == "portable" else get_reference_path("reference/msrnet")
        self.arrays = dict(np.load(directory / f"{preset}.npz"))
        self.pytorch_error = json.loads((directory / "pytorch_float32_error.json").read_text())[preset]
        image_size = self["input/mask"].shape[1:3]
        self.config = resolve_config(preset, {"model.drop_path": 0.0, "image_size": image_size, "precision": "float32"})
        self.abstract = get_abstract_model(self.config.model)
        self.layout = get_model_layout(self.config.model)
        self.tensors = make_seeded_tensors(self.layout, self.abstract.shapes, self.get_arrays("state/"))
        self.weights = self.layout.from_pytorch(self.abstract.shapes, self.tensors)
        self.views = tuple(self[f"input/image_x{scale}"] for scale in self.config.model.scales)

    def __getitem__(self, key):
        return self.arrays[key]

    def get_arrays(self, prefix):
        """Return the arrays whose keys start with `prefix`, without that prefix."""
        return {key.removeprefix(prefix): value for key, value in self.arrays.items() if key.startswith(prefix)}

    def get_tolerance(self, quantity, minimum):
        """Return five times PyTorch's own float32 error on `quantity`, but at least `minimum`."""
        return max(minimum, 5 * self.pytorch_error[quantity])

    def compute_stage_errors(self, outputs):
        """Return the relative error of each recorded feature map and of the logits in `outputs`."""
        finest_level = 6 - len(outputs.features)
        stages = {f"encoder_x1.0/{index}": x[:1] for index, x in enumerate(outputs.features)}
        stages |= {f"siu_{level}": x[:1] for level, x in enumerate(outputs.fused, finest_level)}
        stages |= {f"hmu_{level}": x[:1] for level, x in enumerate(outputs.decoded, finest_level)}
        stages["logits"] = outputs.logits[0]
        return {
            name: compute_array_error(stages[name], expected) for name, expected in self.get_arrays("eval/").items()
        }

    def check_training_step(self, loss, probability, gradients, statistics):
        """Assert that a step matches the record. `gradients` and `statistics` use PyTorch's keys and axis order."""
        names = list(self["train/grad_names"])
        norms = self["train/grad_norm"]
        assert set(gradients) == set(names)
        actual = [np.asarray(gradients[name], np.float64) for name in names]
        probes = [
            np.vdot(x, make_seeded_normal(f"probe/{name}", x.shape)) for name, x in zip(names, actual, strict=True)
        ]
        differences = np.abs([[np.linalg.norm(x) for x in actual] - norms, probes - self["train/grad_probe"]])
        errors = differences / (norms + 1e-3 * np.median(norms))
        statistics_errors = [
            compute_array_error(statistics[key], value) for key, value in self.get_arrays("train/state/").items()
        ]
        errors_and_tolerances = {
            "loss": (abs(loss / self["train/loss"] - 1), self.get_tolerance("loss", 1e-5)),
            "probability": (
                compute_array_error(probability, self["train/probability"]),
                self.get_tolerance("prob", 1e-4),
            ),
            "statistics": (max(statistics_errors), self.get_tolerance("prob", 1e-4)),
            "gradient median": (np.median(errors, axis=1).max(), self.get_tolerance("grad_median", 5e-3)),
            "gradient 95%": (np.percentile(errors, 95, axis=1).max(), self.get_tolerance("grad_p95", 2e-2)),
            "gradient max": (errors.max(), self.get_tolerance("grad_max", 0.1)),
        }
        print({name: f"{error:.1e}" for name, (error, _) in errors_and_tolerances.items()})
        failures = {
            name: (error, tolerance)
            for name, (error, tolerance) in errors_and_tolerances.items()
            if not error <= tolerance
        }
        assert failures == {}, failures


def _make_cases(source, presets, *marks):
    return [pytest.param(source, preset, marks=marks) for preset in presets]


TRAINING_RECORDS = [
    *_make_cases("portable", ["msrnet_pvt_v2_b0"], pytest.mark.slow),
    *_make_cases("real", ["msrnet_resnet50"], pytest.mark.slow),
    *_make_cases("real", ["msrnet_pvt_v2_b0", "msrnet_pvt_v2_b2", "msrnet_efficientnet_b1"], pytest.mark.sweep),
]
OTHER_PORTABLE_PRESETS = ["msrnet_pvt_v2_b2", "msrnet_resnet50", "msrnet_efficientnet_b1", "zoomnext_pvt_v2_b2"]
LARGE_PRESETS = [*(f"msrnet_pvt_v2_b{size}" for size in (1, 3, 4, 5)), "msrnet_efficientnet_b4"]
EVALUATION_RECORDS = [
    *_make_cases("portable", ["msrnet_pvt_v2_b0"]),
    *_make_cases("portable", OTHER_PORTABLE_PRESETS, pytest.mark.slow),
    *_make_cases("real", ["msrnet_pvt_v2_b0"], pytest.mark.slow),
    *_make_cases("real", OTHER_PORTABLE_PRESETS + LARGE_PRESETS, pytest.mark.sweep),
]
AUTHORS_PRESETS = [
    *(f"msrnet_pvt_v2_b{size}" for size in range(6)),
    *("msrnet_resnet50", "msrnet_efficientnet_b1", "msrnet_efficientnet_b4", "zoomnext_pvt_v2_b2"),
    *("atdmnet_released_res2net50", "atdmnet_released_pvt_v2_b4"),
]
