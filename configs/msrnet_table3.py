"""The ablations B0 and M1 to M9 in Table 3 of MSRNet's paper: `--config configs/msrnet_table3.py:M4`."""

from ml_collections import ConfigDict

from msrnet_jax.config import choose_variant, get_preset

SMALL_SCALES = (1.5, 1.0, 0.5)

# Each row is (backbone, image size, scales, decoding).
VARIANTS = {
    "B0": ("pvt_v2_b2", 352, SMALL_SCALES, "progressive"),
    "M1": ("pvt_v2_b2", 352, SMALL_SCALES, "recursive_feedback"),
    "M2": ("pvt_v2_b2", 352, SMALL_SCALES, "dense_progressive"),
    "M3": ("pvt_v2_b2", 352, SMALL_SCALES, "dense_recursive_feedback"),
    "M4": ("pvt_v2_b2", 384, SMALL_SCALES, "recursive_feedback"),
    "M5": ("pvt_v2_b3", 384, SMALL_SCALES, "recursive_feedback"),
    "M6": ("pvt_v2_b4", 384, SMALL_SCALES, "recursive_feedback"),
    "M7": ("pvt_v2_b5", 384, SMALL_SCALES, "recursive_feedback"),
    "M8": ("pvt_v2_b4", 384, (1.7, 1.0, 1.5), "recursive_feedback"),
    "M9": ("pvt_v2_b4", 384, (2.0, 1.0, 1.5), "recursive_feedback"),
}


def get_config(variant: str = "M9") -> ConfigDict:
    backbone, size, scales, decoding = choose_variant(VARIANTS, variant)
    config = get_preset(f"msrnet_{backbone}")
    config.name = f"msrnet_table3_{variant}"
    config.image_size = size
    config.model.scales = scales
    config.model.decoding = decoding
    return config
