"""Compile a config for H100 GPUs without having one, and print XLA's plan: peak memory, kernels and memory traffic.

Requires the `cuda` extra. Takes `--config.NAME=VALUE` as `msrnet train` does. Nothing is run or autotuned: every op
uses its optimized implementation, except those in `run.plain_forms`.
"""

import argparse
import math
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
from jax.experimental import topologies
from jax.sharding import Mesh

from msrnet_jax.cli.arguments import split_overrides
from msrnet_jax.config import Config, resolve_config
from msrnet_jax.config.build import get_abstract_model, get_default_numerics
from msrnet_jax.distributed import sharding
from msrnet_jax.inference.forward import get_jitted_forward
from msrnet_jax.inference.weight_layout import cast_kernels
from msrnet_jax.ops.gpu import cudnn_attention
from msrnet_jax.ops.gpu.pallas import launch_kernel, map_batch_shards
from msrnet_jax.ops.table import SWITCHES
from msrnet_jax.testing import make_random_weights, make_sample_batch
from msrnet_jax.training.compiled import make_trainer, trace_step

H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"  dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84978434048  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
NON_KERNEL_OPCODES = {
    "parameter",
    "constant",
    "bitcast",
    "tuple",
    "get-tuple-element",
    "opt-barrier",
    "all-reduce-done",
}
HLO_INSTRUCTION = re.compile(r"%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(?:.*custom_call_target=\"_*(.*?)\")?(.*)")


def launch_empty_kernel(
    inputs: Sequence[jax.Array], get_output_templates: Callable[..., Sequence[jax.Array]]
) -> Sequence[jax.Array]:
    """Launch a no-op kernel whose outputs have the shapes and dtypes of `get_output_templates(*inputs)`."""

    def launch(*shards: jax.Array) -> Sequence[jax.Array]:
        outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in get_output_templates(*shards)]
        return launch_kernel(lambda *_: None, 1, {}, shards, outputs)

    return map_batch_shards(launch, [], inputs)


@jax.custom_vjp
def mock_attention(*inputs: jax.Array) -> jax.Array:
    """Replace cuDNN's attention, which XLA cannot build without a GPU, by empty kernels with the same signature."""
    return launch_empty_kernel(inputs, lambda query, *_: [query])[0]


def _mock_attention_forward(*inputs: jax.Array) -> tuple[jax.Array, Any]:
    output, log_sum_exp = launch_empty_kernel(inputs, lambda query, *_: [query, query[..., 0].astype("float32")])
    return output, (*inputs, output, log_sum_exp)


def _mock_attention_backward(residuals: Any, output_grad: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(launch_empty_kernel([*residuals, output_grad], lambda *inputs: inputs[:3]))


mock_attention.defvjp(_mock_attention_forward, _mock_attention_backward)


def compile_program(config: Config, mesh: Mesh, kind: str) -> Any:
    """Return the compiled training step if `kind` is `train`, and otherwise the compiled forward pass."""

    def make_abstract(tree: Any, placement: Any) -> Any:
        shapes = jax.eval_shape(lambda x: x, tree)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement), shapes)

    batch_size = config.train.batch_size
    with patch.object(cudnn_attention, "_attend_padded", mock_attention):
        if kind == "train":
            return trace_step(make_trainer(config, mesh), config.views, batch_size).lower().compile()
        abstract, numerics = get_abstract_model(config.model), get_default_numerics(mesh, config)
        weights = make_random_weights(abstract)
        weights = make_abstract(
            weights | cast_kernels(abstract, weights, numerics.dtype), sharding.make_replicated_sharding(mesh)
        )
        views = make_abstract(make_sample_batch([], config.views, batch_size).views, sharding.make_batch_sharding(mesh))
        return get_jitted_forward("gpu").lower(abstract, numerics, weights, views).compile()


def count_kernels_and_bytes(hlo_text: str, computation: str = "ENTRY") -> tuple[Counter[str], Counter[str]]:
    """Return the kernel launches and their memory traffic in bytes, by opcode or custom call target.

    A kernel counts as reading each input and writing each output once, in full. A loop body counts once per iteration.
    """
    buffer_sizes: dict[str, int] = {}
    kernel_counts, traffic = Counter[str](), Counter[str]()
    body = hlo_text.partition(f"\n{computation} ")[2].partition("\n}")[0]
    for name, shapes, opcode, operands, target, attributes in HLO_INSTRUCTION.findall(body):
        output_sizes = [
            int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", dimensions)))
            for bits, dimensions in re.findall(r"[a-z](\d*)\[(.*?)\]", shapes)
        ]
        buffer_sizes |= {name: sum(output_sizes)} | {f"{name}#{i}": size for i, size in enumerate(output_sizes)}
        # A dynamic-slice fusion is one library call, whose slices are only offsets.
        if opcode in ("while", "call") or "calls=%dynamic-slice-fusion" in attributes:
            (trip_count,) = re.findall(r'known_trip_count":{"n":"(\d+)', attributes) if opcode == "while" else (1,)
            for callee in re.findall(r"(?:body|condition|to_apply|calls)=(%[^\s,]+)", attributes):
                for total, counts in zip(
                    (kernel_counts, traffic), count_kernels_and_bytes(hlo_text, callee), strict=True
                ):
                    total.update({kind: int(trip_count) * count for kind, count in counts.items()})
        elif opcode not in NON_KERNEL_OPCODES and (target or "dynamic-slice-fusion" not in computation):
            # The last output of a library call is its workspace. Pallas kernels have none.
            has_workspace = target and "mosaic" not in target and len(output_sizes) > 1
            bytes_read = sum(buffer_sizes[x] for x in re.findall(r"%([^\s,]+)", operands))
            kernel_counts[target or opcode] += 1
            traffic[target or opcode] += bytes_read + sum(output_sizes[:-1] if has_workspace else output_sizes)
    return kernel_counts, traffic


def main() -> None:
    argv, overrides = split_overrides(sys.argv[1:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="msrnet_pvt_v2_b4")
    parser.add_argument("--kind", choices=("train", "predict"), default="train")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--save", type=Path, help="write the optimized HLO text to this file")
    arguments = parser.parse_args(argv)
    jax.config.update("jax_platforms", "cpu")
    config = resolve_config(arguments.config, {"precision": "bfloat16", **overrides}).pin_shapes()
    config = resolve_config(
        config, {"run.fast_forms": [name for name in SWITCHES if name not in config.run.plain_forms]}
    )
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=f"1x1x{arguments.devices}")

    start_time = time.process_time()
    compiled = compile_program(config, sharding.make_mesh(topology.devices), arguments.kind)
    print(f"Compiled in {time.process_time() - start_time:.0f} s of CPU time.")
    print(f"Peak memory on each device: {compiled.memory_analysis().peak_memory_in_bytes / 1e9:.1f} GB")
    if arguments.save:
        arguments.save.write_text(compiled.as_text())
    kernel_counts, traffic = count_kernels_and_bytes(compiled.as_text())
    for kind, byte_count in [("all", traffic.total()), *traffic.most_common()]:
        print(f"{kernel_counts.get(kind, kernel_counts.total()):>7} kernels {byte_count / 1e9:>7.1f} GB  {kind}")


if __name__ == "__main__":
    main()
