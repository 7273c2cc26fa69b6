"""Print properties of the training step as JSON. Run it in a subprocess, on simulated devices.

Usage: lower_step.py PLATFORMS CONFIG OVERRIDES_JSON
"""

import dataclasses
import json
import re
import sys
from collections import Counter

from jax._src.cudnn import fused_attention_stablehlo

from msrnet_jax.config import resolve_config
from msrnet_jax.distributed import sharding
from msrnet_jax.ops.target import Target
from msrnet_jax.training.compiled import make_trainer, trace_step

COLLECTIVE_PATTERN = r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("


def describe_step(platform, config):
    """Return the compiled step's collectives for a CPU, and properties of the lowered step for other platforms."""
    trainer = make_trainer(config, sharding.make_mesh())
    target = Target(platform, trainer.mesh.size, has_cudnn_attention=platform == "cuda")
    trainer = dataclasses.replace(trainer, numerics=trainer.numerics._replace(target=target))
    lowered = trace_step(trainer, config.views, config.train.batch_size).lower(lowering_platforms=(platform,))
    if platform == "cpu":
        return Counter(re.findall(COLLECTIVE_PATTERN, lowered.compile().as_text()))
    text = lowered.as_text()
    kernel_output_lengths = re.findall(r"custom_call @mosaic_gpu.*-> \(?tensor<(\d+)x", text)
    return {
        "device_count": int(re.search(r"num_partitions = (\d+)", text)[1]),
        "has_grouped_convolution": bool(re.search(r"feature_group_count = (?!1 )", text)),
        "has_loop": "stablehlo.while" in text,
        "has_cudnn_attention": "CustomSPMDPartitioning" in text,
        "max_kernel_tokens": max(map(int, kernel_output_lengths), default=0),
    }


if __name__ == "__main__":
    fused_attention_stablehlo.check_cudnn_version = lambda: 91200  # Tracing queries cuDNN; lowering does not need it.
    platforms, source, overrides = sys.argv[1:]
    config = resolve_config(source, json.loads(overrides)).pin_shapes()
    print(json.dumps([describe_step(platform, config) for platform in platforms.split(",")]))
