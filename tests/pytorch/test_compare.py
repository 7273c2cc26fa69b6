"""`msrnet compare`: JAX against the PyTorch reference model."""

import numpy as np
import pytest

from helpers import ROOT, TINY_ARGUMENTS
from msrnet_jax.cli.arguments import split_overrides
from msrnet_jax.config import resolve_config
from msrnet_jax.weights.stored import TrainedModel, write_model
from reference import Record, get_reference_path, make_seeded_weights

TINY_CONFIG = resolve_config("msrnet_pvt_v2_nano", split_overrides(TINY_ARGUMENTS)[1])
SWEEP_CONFIGS = (
    "atdmnet_pvt_v2_nano",
    "msrnet_resnet50",
    "zoomnext_efficientnet_b1",
    "atdmnet_swin_tiny",
    "atdmnet_released_res2net50",
    "msrnet_dinov2_nano",
    "atdmnet_dinov2_nano",
    "scout_dinov2_small_registers",
    *(f"{ROOT}/configs/msrnet_table3.py:{variant}" for variant in ("M3", "M8")),
    *(f"{ROOT}/configs/atdmnet_ablations.py:{variant}" for variant in ("agents_8", "no_gfm")),
)


@pytest.fixture
def save_weights(tmp_path):
    """Return a function that writes seeded weights, multiplying those named in `scale_factors`."""

    def save(config, name="weights", scale_factors=None):
        weights = make_seeded_weights(config)
        if config.model.backbone_name == "efficientnet_b1":
            # With seeded BatchNorm statistics its feature maps are nearly constant, so the decoder's normalization
            # would amplify rounding errors.
            recorded = Record("portable", "msrnet_efficientnet_b1").weights
            weights |= {key: array for key, array in recorded.items() if key.startswith("backbone.")}
        weights |= {key: weights[key] * factor for key, factor in (scale_factors or {}).items()}
        file = tmp_path / f"{name}.safetensors"
        write_model(file, TrainedModel(config, weights))
        return file

    return save


@pytest.mark.parametrize(
    "source",
    [
        pytest.param("scout_dinov2_nano", marks=pytest.mark.slow),
        *(pytest.param(source, marks=pytest.mark.sweep) for source in SWEEP_CONFIGS),
    ],
)
def test_compare_passes(source, save_weights, run_cli):
    overrides = {"image_size": 98 if "scout" in source else 96}
    if ".py" in source:
        overrides["model.backbone"] = "pvt_v2_nano"
    config = resolve_config(source, overrides).pin_shapes(stored={"model": {"bias_size": 128}})
    result = run_cli("compare", "--weights", save_weights(config))
    print(result.out)
    assert result.code == 0
    assert result.out.splitlines()[-1] == "JAX and PyTorch agree."


@pytest.mark.sweep
@pytest.mark.parametrize("scales", [(1.0,), (1.0, 1.5), (2.0, 1.0)])
def test_compare_passes_with_fewer_scales(scales, save_weights, run_cli):
    config = resolve_config("msrnet_pvt_v2_nano", {"image_size": 64, "model.width": 16, "model.scales": scales})
    assert run_cli("compare", "--weights", save_weights(config)).code == 0


@pytest.mark.sweep
def test_compare_reports_metrics_and_latency_of_both_frameworks(save_weights, run_cli, val_dataset):
    result = run_cli("compare", "--weights", save_weights(TINY_CONFIG), "--data", val_dataset)
    assert result.code == 0
    assert "ms in PyTorch" in result.out
    assert "bfloat16" not in result.out
    jax_metrics, pytorch_metrics = (
        np.array(line.split()[2:], float)
        for line in result.out.splitlines()
        if line.startswith(f"{val_dataset.name}, ")
    )
    np.testing.assert_allclose(jax_metrics, pytorch_metrics, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weight_name", "stage"),
    [
        ("backbone.stages.2.blocks.0.mlp.project.kernel", "backbone level 3"),
        ("integrate.1.values.conv.kernel", "fused level 2"),
        ("decoder.units.2.merge.norm.bias", "decoded level 3"),
    ],
)
def test_compare_names_stage_of_perturbed_weight(weight_name, stage, save_weights, run_cli):
    perturbed_file = save_weights(TINY_CONFIG, "perturbed", {weight_name: 1.05})
    result = run_cli("compare", "--weights", save_weights(TINY_CONFIG), "--against", perturbed_file)
    assert result.code == 1
    assert result.out.splitlines()[-1] == f"FAILED: the first stage that exceeds its tolerance is {stage}."


@pytest.mark.sweep
def test_compare_reports_bfloat16_error_separately(save_weights, run_cli):
    config = resolve_config("atdmnet_released_pvt_v2_nano", {"image_size": 96, "model.width": 16})
    result = run_cli("compare", "--weights", save_weights(config), "--bfloat16")
    first_row = next(line for line in result.out.splitlines() if line.startswith("backbone level 1"))
    jax_error, _, tolerance, bfloat16_error = map(float, first_row.split()[3:7])
    assert result.code == 0
    assert jax_error < tolerance < bfloat16_error


@pytest.mark.sweep
def test_compare_passes_on_trained_weights_and_real_images(run_cli):
    checkpoint = get_reference_path("reference/trained/state_final.pth")
    weights_options = ["--weights", checkpoint, "--config=msrnet_pvt_v2_b0", "--config.image_size=64"]
    result = run_cli("compare", *weights_options, "--data", get_reference_path("data/CAMO/Test"))
    print(result.out)
    assert result.code == 0


@pytest.mark.sweep
def test_compare_passes_with_shallow_decoder(save_weights, run_cli):
    config = resolve_config("scout_dinov2_nano", {"image_size": 98, "model.decoder": "shallow"})
    assert run_cli("compare", "--weights", save_weights(config)).code == 0
