"""The state dict keys of MSRNet's released code, which are also those of ZoomNeXt's."""

from msrnet_jax.models.layout import Layout, Rule
from msrnet_jax.models.segmentation import IMAGENET_MEAN, IMAGENET_STD

COARSEST_LEVEL = 5
"""The released code numbers a level by the base-2 logarithm of its stride."""

VIDEO_BLOCK_SHAPES = {
    "temperal_proj_kv.weight": (2, 1),
    "temperal_proj.0.weight": (1, 1, 3, 3),
    "temperal_proj.2.weight": (1, 1, 3, 3),
}
"""The tensors of ZoomNeXt's video block, which is the identity for single images."""


def make_layout(backbone: Layout | None, num_levels: int) -> Layout:
    """Return the layout of a released checkpoint, given its backbone's layout and number of feature maps."""
    finest_level = COARSEST_LEVEL + 1 - num_levels
    rules: list[Rule] = [
        ("norm", "bn"),
        ("^reduce.#", lambda level: f"tra_{finest_level + level}"),
        ("^tra_5.expand", "tra_5.conv1x1_1"),
        ("^tra_5.pooled", "tra_5.conv1x1_2"),
        ("^tra_5.dilated.#", lambda index: f"tra_5.conv3x3_{index + 1}"),
        ("^tra_5.merge", "tra_5.fuse.0"),
        ("^tra_5.smooth", "tra_5.fuse.1"),
        ("^integrate.#", lambda level: f"siu_{finest_level + level}"),
        ("align_first.prepare", "conv_l_pre"),
        ("align_last.prepare", "conv_s_pre"),
        ("refine.#", lambda view: f"conv_{'lms'[view]}"),
        ("keys", "conv_lms"),
        ("values", "initial_merge"),
        ("score.layers", "trans"),
        ("^decoder.units.#", lambda level: f"hmu_{finest_level + level}"),
        ("expand", "expand_conv"),
        ("groups", "interact"),
        ("squeeze", "gate_genator.1"),
        ("excite", "gate_genator.3"),
        ("merge", "fuse.1"),
        ("^head.bridge", "tra_1.1"),
        ("^head.narrow", "predictor.1"),
        ("^head.classify", "predictor.2"),
    ]
    unused_shapes: dict[str, tuple[int, ...]] = {"normalizer.mean": (3, 1, 1), "normalizer.std": (3, 1, 1)}
    for level in range(finest_level, COARSEST_LEVEL + 1):
        unused_shapes |= {f"hmu_{level}.fuse.0.{key}": shape for key, shape in VIDEO_BLOCK_SHAPES.items()}
    # The released code reads its input normalization from the checkpoint, so these two need their real values.
    normalizer = {"normalizer.mean": IMAGENET_MEAN[:, None, None], "normalizer.std": IMAGENET_STD[:, None, None]}
    return Layout("MSRNet's release", rules, backbone, spare=unused_shapes, spare_values=normalizer)
