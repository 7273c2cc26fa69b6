"""The "Ours" rows in Table 2 of MSRNet's paper: `--config configs/msrnet_table2.py:pvt_v2_b4-384`.

Variants are named BACKBONE-SIZE.
"""

from ml_collections import ConfigDict

from msrnet_jax.config import choose_variant, get_preset

VARIANTS = {
    f"{backbone}-{size}": (backbone, size)
    for size, backbones in {
        352: ("resnet50", "efficientnet_b4", "pvt_v2_b2", "pvt_v2_b4"),
        384: ("resnet50", "efficientnet_b4", "pvt_v2_b2", "pvt_v2_b3", "pvt_v2_b4", "pvt_v2_b5"),
    }.items()
    for backbone in backbones
}


def get_config(variant: str = "pvt_v2_b4-384") -> ConfigDict:
    backbone, size = choose_variant(VARIANTS, variant)
    config = get_preset(f"msrnet_{backbone}")
    config.image_size = size
    return config
