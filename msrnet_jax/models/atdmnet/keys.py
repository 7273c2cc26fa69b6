"""The state dict keys of ATDMNet's released code.

That code never calls its agent attention, so the weights of `AgentAttention` keep their Flax names.
"""

from msrnet_jax.models.layout import Layout, Rule

UNUSED_AGENT_ATTENTION_SHAPES = {
    "an_bias": (8, 49, 7, 7),
    "na_bias": (8, 49, 7, 7),
    "ah_bias": (1, 8, 49, 14, 1),
    "aw_bias": (1, 8, 49, 1, 14),
    "ha_bias": (1, 8, 14, 1, 49),
    "wa_bias": (1, 8, 1, 14, 49),
    "q.weight": (64, 64),
    "kv.weight": (128, 64),
    "proj.weight": (64, 64),
    "proj.bias": (64,),
    "dwc.weight": (64, 1, 3, 3),
    "dwc.bias": (64,),
}
UNUSED_EDGE_HEAD_SHAPES = {"weight": (1, 64, 1, 1), "bias": (1,)}


def make_layout(backbone: Layout | None, num_masks: int) -> Layout:
    """Return the layout of a released checkpoint, given its backbone's layout and the number of top-k ratios."""
    rules: list[Rule] = [
        ("narrow.mix", "narrow.fc1"),
        ("narrow.depthwise", "narrow.dwconv"),
        ("narrow.project", "narrow.fc2"),
        ("topk.query_key_value", "topk.qkv"),
        ("topk.depthwise", "topk.qkv_dwconv"),
        ("topk.output", "topk.project_out"),
        ("topk.mixture", f"topk.<{'|'.join(f'attn{index + 1}' for index in range(num_masks))}>"),
        ("levels.#.narrow", lambda level: f"GFM{level + 1}"),
        ("levels.#.topk", lambda level: f"at{level + 1}"),
        ("levels.#.head", lambda level: f"conv{level + 1}"),
    ]
    unused_shapes = {f"aspp.{key}": shape for key, shape in UNUSED_AGENT_ATTENTION_SHAPES.items()}
    unused_shapes |= {
        f"conve{level}.{key}": shape for level in range(1, 5) for key, shape in UNUSED_EDGE_HEAD_SHAPES.items()
    }
    return Layout("ATDMNet's release", rules, backbone, spare=unused_shapes)
