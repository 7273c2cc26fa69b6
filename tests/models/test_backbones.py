"""Tests of each backbone against timm or transformers, with the weights loaded by `import_backbone`."""

import jax
import numpy as np
import pytest
import timm
import torch
import transformers

from helpers import compute_array_error, to_nchw, to_nhwc
from msrnet_jax.models.abstract import AbstractModel
from msrnet_jax.models.backbones import BACKBONES, dinov2
from msrnet_jax.ops.precision import Numerics
from msrnet_jax.weights.from_pytorch import import_backbone
from msrnet_jax.weights.tensor_files import read_tensors
from reference import fetch_hub_weights, make_seeded_weight

slow, sweep = pytest.mark.slow, pytest.mark.sweep


def make_seeded_timm_model(name, **options):
    model = timm.create_model(name, **options).eval()
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.from_numpy(make_seeded_weight(key, tensor.shape) + key.endswith("running_var")))
    return model


@pytest.mark.parametrize(
    ("name", "timm_name", "size"),
    [
        ("pvt_v2_b0", "pvt_v2_b0", (64, 96)),
        pytest.param("pvt_v2_b0", "pvt_v2_b0", (54, 81), marks=slow),
        ("resnet50", "resnet50", (64, 96)),
        ("res2net50", "res2net50d", (72, 54)),
        # timm's padding depends on the input size, so it computes the same function only at some sizes.
        pytest.param("efficientnet_b1", "tf_efficientnet_b1", (48, 48), marks=slow),
        pytest.param("efficientnet_b4", "tf_efficientnet_b4", (60, 60), marks=sweep),
        pytest.param("swin_tiny", "swin_tiny_patch4_window7_224", (224, 224), marks=slow),
        pytest.param("swin_tiny", "swin_tiny_patch4_window7_224", (256, 300), marks=slow),
        pytest.param("swin_small", "swin_small_patch4_window7_224", (256, 224), marks=sweep),
        pytest.param("swin_base", "swin_base_patch4_window7_224", (224, 288), marks=sweep),
        pytest.param("pvt_v2_b5", "pvt_v2_b5", (64, 96), marks=sweep),
    ],
)
def test_feature_maps_match_timm(name, timm_name, size):
    torch_model = make_seeded_timm_model(timm_name, **({"img_size": size} if name.startswith("swin") else {}))
    abstract = AbstractModel(lambda rngs: BACKBONES[name](rngs=rngs))
    tensors = {key: tensor.numpy() for key, tensor in torch_model.state_dict().items()}
    images = np.random.default_rng(0).standard_normal((2, *size, 3), np.float32)

    @jax.jit
    def run_backbone(weights, images):
        backbone = abstract.bind(weights)
        backbone.eval()
        return backbone(images)

    with Numerics().activate():
        feature_maps = run_backbone(import_backbone(tensors, name, abstract.module, "timm"), images)

    with torch.no_grad():
        expected = torch_model.forward_intermediates(torch.from_numpy(to_nchw(images)), intermediates_only=True)
    errors = [compute_array_error(x, to_nhwc(y)) for x, y in zip(feature_maps, expected, strict=True)]
    print(f"max relative error {max(errors):.1e}")
    assert max(errors) < 1e-4
    assert [x.shape[-1] for x in feature_maps] == list(abstract.module.widths)


@pytest.mark.parametrize(
    ("config", "size"),
    [
        (dinov2.DINOv2Config(64, 4, 0, 5), (98, 42)),
        (dinov2.DINOv2Config(64, 4, 4, 5), (42, 98)),
        *(pytest.param(config, (112, 154), marks=sweep) for config in dinov2.VARIANTS.values()),
    ],
)
def test_dinov2_matches_transformers_and_has_timm_layout(config, size, tmp_path):
    class_prefix = "Dinov2WithRegisters" if config.registers else "Dinov2"
    sizes = {"hidden_size": config.width, "num_hidden_layers": config.depth, "num_attention_heads": config.width // 64}
    torch_config = getattr(transformers, f"{class_prefix}Config")(image_size=14 * config.grid, patch_size=14, **sizes)
    torch_model = getattr(transformers, f"{class_prefix}Model")(torch_config).eval()
    for key, tensor in torch_model.state_dict().items():
        tensor.copy_(torch.from_numpy(make_seeded_weight(key, tensor.shape) * (30 if "position" in key else 1)))
    torch_model.save_pretrained(tmp_path)
    backbone = AbstractModel(lambda rngs: dinov2.DINOv2(config, rngs=rngs))
    weights = import_backbone(read_tensors(tmp_path / "model.safetensors"), "dinov2", backbone.module, "file")
    images = np.random.default_rng(0).standard_normal((2, *size, 3), np.float32)

    with Numerics().activate():
        actual = jax.jit(lambda weights, images: backbone.bind(weights).compute_token_maps(images)[-1])(weights, images)

    with torch.no_grad():
        expected = torch_model(torch.from_numpy(to_nchw(images))).last_hidden_state[:, 1 + config.registers :]
    error = compute_array_error(actual.reshape(expected.shape), expected)
    print(f"relative error {error:.1e}")
    assert error < 1e-4

    options = {"embed_dim": config.width, "depth": config.depth, "num_heads": 1, "img_size": 14 * config.grid}
    timm_name = "vit_small_patch14_reg4_dinov2" if config.registers else "vit_small_patch14_dinov2"
    with torch.device("meta"):
        timm_model = timm.create_model(timm_name, **options)
    placeholders = {key: np.broadcast_to(0.0, x.shape) for key, x in timm_model.state_dict().items()}
    assert not backbone.module.pytorch_layouts()[0].find_mismatch(backbone.shapes, placeholders).size


@sweep
def test_timm_and_transformers_dinov2_checkpoints_give_equal_weights():
    module = AbstractModel(lambda rngs: BACKBONES["dinov2_small"](rngs=rngs)).module
    paths = map(fetch_hub_weights, ("dinov2_small", "timm/vit_small_patch14_dinov2.lvd142m"))
    np.testing.assert_equal(*(import_backbone(read_tensors(path), "dinov2_small", module, path) for path in paths))
