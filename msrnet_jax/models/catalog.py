"""The names and pretrained weights of the built-in backbones. Configs import this module, so it avoids JAX."""

PRETRAINED_WEIGHTS: dict[str, str | None] = {
    "pvt_v2_nano": None,
    **{f"pvt_v2_b{size}": f"timm/pvt_v2_b{size}.in1k" for size in range(6)},
    "resnet50": "timm/resnet50.a1_in1k",
    "res2net50": "timm/res2net50d.in1k",
    **{f"efficientnet_b{size}": f"timm/tf_efficientnet_b{size}.aa_in1k" for size in (1, 4)},
    **{f"swin_{size}": f"timm/swin_{size}_patch4_window7_224.ms_in1k" for size in ("tiny", "small", "base")},
    "dinov2_nano": None,
    # A weight delta, such as a packaged model, is valid only for these exact revisions.
    "dinov2_small": "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "dinov2_base": "facebook/dinov2-base@f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "dinov2_large": "facebook/dinov2-large@47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
    **{f"dinov2_{size}_registers": f"facebook/dinov2-with-registers-{size}" for size in ("small", "base", "large")},
}
"""The Hugging Face Hub repository of each backbone's pretrained weights, or None if it has none."""
