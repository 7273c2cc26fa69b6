"""ATDMNet's ablations with Res2Net-50: `--config configs/atdmnet_ablations.py:agents_32`.

The paper does not state how one top-k ratio maps to several mask levels. Here each `ratio_*` variant has one mask
level, and the `levels_*` variants add ratios around the best one, 70%.
"""

from typing import Any

from ml_collections import ConfigDict

from msrnet_jax.config import choose_variant, get_preset

RATIOS_BY_LEVEL_COUNT = ((0.7,), (0.5, 0.7), (0.5, 0.7, 0.8), (0.5, 0.6, 0.7, 0.8), (0.5, 0.6, 0.7, 0.8, 0.9))

VARIANTS: dict[str, dict[str, Any]] = {
    "full": {},
    "no_gfm": {"gfm": False},
    "no_agent_attention": {"agent_attention": False},
    "no_topk": {"topk": False},
    "neither": {"agent_attention": False, "topk": False},
    "no_residuals": {"residuals": False},
    **{f"agents_{count}": {"agents": count} for count in (4, 8, 16, 32, 64)},
    **{f"ratio_{percent}": {"topk_ratios": (percent / 100,)} for percent in (50, 60, 70, 80, 90)},
    **{f"levels_{len(ratios)}": {"topk_ratios": ratios} for ratios in RATIOS_BY_LEVEL_COUNT},
}


def get_config(variant: str = "full") -> ConfigDict:
    config = get_preset("atdmnet_res2net50")
    config.name = f"atdmnet_{variant}"
    config.model.update(choose_variant(VARIANTS, variant))
    return config
