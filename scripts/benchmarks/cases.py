"""Workloads, and the JAX and PyTorch benchmark cases that run them. Each case runs in a separate process."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax

from msrnet_jax.config import Config, resolve_config
from msrnet_jax.config.autotuning import autotune_for_training, select_for_inference
from msrnet_jax.config.build import get_abstract_model, get_default_numerics, get_trainable_model
from msrnet_jax.distributed import sharding
from msrnet_jax.inference.forward import make_forward
from msrnet_jax.measurement import get_peak_memory_bytes, get_process_peak_bytes
from msrnet_jax.models.lora import merge_lora
from msrnet_jax.ops.target import cpu_has_bfloat16
from msrnet_jax.testing import make_random_weights, make_sample_batch
from msrnet_jax.training.compiled import compile_step, make_trainer
from msrnet_jax.training.recipe import make_hyperparams

PAPER_DATASET_SIZE = 4040
REPEATED_BLOCK_CLASSES = (
    "Block",
    "SwinTransformerBlock",
    "Bottleneck",
    "Bottle2neck",
    "InvertedResidual",
    "ABSIU",
    "MGFU",
)
OTHER_COMPILED_CLASSES = ("Sequential", "OverlapPatchEmbed", "ASPP")


@dataclass(frozen=True)
class Workload:
    """One training or inference step of a preset, at a fixed input shape."""

    kind: str
    """Either `train` or `predict`."""
    preset: str
    image_size: int
    batch_size: int
    extra_overrides: dict[str, Any] = field(default_factory=dict)

    @property
    def overrides(self) -> dict[str, Any]:
        """All config overrides of this workload."""
        defaults = {"image_size": self.image_size, "train.batch_size": self.batch_size, "run.recompute": False}
        return defaults | self.extra_overrides

    def add_overrides(self, overrides: dict[str, Any]) -> "Workload":
        """Return a copy with additional config overrides."""
        return replace(self, extra_overrides=self.extra_overrides | overrides)

    def resolve_config(self) -> Config:
        """Return the preset's config with the overrides applied."""
        return resolve_config(self.preset, self.overrides).pin_shapes()

    def __str__(self) -> str:
        description = f"{self.kind} {self.preset}, {self.batch_size} x {self.image_size}"
        precision = self.extra_overrides.get("precision")
        return f"{description}, {precision}" if precision else description


class BenchmarkCase(NamedTuple):
    """A workload in one framework, ready to be timed."""

    run_step: Callable[[], Any]
    """Starts one step and returns its result without waiting for the device."""
    wait_for_result: Callable[[Any], object]
    get_peak_bytes: Callable[[], int]


def make_jax_case(workload: Workload) -> BenchmarkCase:
    """Build the JAX case on the first device, with random weights."""
    config = workload.resolve_config()
    mesh = sharding.make_mesh(jax.devices()[:1])
    weights = make_random_weights(get_trainable_model(config))
    batch = sharding.shard_batch(make_sample_batch([], config.views, workload.batch_size), mesh)

    if workload.kind == "predict":
        weights = merge_lora(weights)
        numerics = select_for_inference(config, mesh).apply_to(get_default_numerics(mesh, config))
        forward = make_forward(config, weights, mesh, numerics)
        return BenchmarkCase(lambda: forward(batch.views), jax.block_until_ready, get_peak_memory_bytes)

    trainer = make_trainer(config, mesh)
    hyperparams = make_hyperparams(config, PAPER_DATASET_SIZE)
    state, hyperparams = sharding.replicate((trainer.init(weights, hyperparams), hyperparams), mesh)
    # Compile lazily, so that the first step's time includes autotuning and compilation.
    get_compiled_step = functools.cache(lambda: compile_step(trainer, config, autotune_for_training(config, mesh)).run)

    def run_step() -> Any:
        nonlocal state
        state, metrics = get_compiled_step()(state, batch, hyperparams)
        return metrics

    def wait_for_result(metrics: Any) -> None:
        if jax.block_until_ready(metrics)["skipped"]:
            raise RuntimeError(f"A step of '{workload}' produced non-finite values and was skipped.")

    return BenchmarkCase(run_step, wait_for_result, get_peak_memory_bytes)


def _find_blocks(module: Any) -> list[Any]:
    """Return the repeated blocks of a PyTorch module, and the largest submodules between them."""
    class_name = type(module).__name__
    contains_blocks = any(type(submodule).__name__ in REPEATED_BLOCK_CLASSES for submodule in module.modules())
    if class_name in REPEATED_BLOCK_CLASSES or (class_name in OTHER_COMPILED_CLASSES and not contains_blocks):
        return [module]
    return [block for child in module.children() for block in _find_blocks(child)]


def compile_blocks(model: Any) -> None:
    """Apply `torch.compile` to each block of `model` in place (regional compilation).

    PyTorch recommends this for deep models that compile too slowly: blocks of the same shape share compiled code.
    """
    import torch

    torch._dynamo.config.recompile_limit = 64  # Beyond this limit, a new shape silently runs eagerly.
    for block in _find_blocks(model):
        block.forward = torch.compile(block.forward, dynamic=False)


def as_cuda_graph(step: Callable[[], Any]) -> Callable[[], Any]:
    """Return a function that captures `step` as a CUDA graph on its first call, and replays it on every call.

    Without a graph, the GPU waits for Python between separately compiled blocks.
    """
    import torch

    graph = torch.cuda.CUDAGraph()

    @functools.cache
    def capture_graph() -> Any:
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                step()
        with torch.cuda.graph(graph):
            return step()

    def replay_graph() -> Any:
        result = capture_graph()
        graph.replay()
        return result

    return replay_graph


def make_pytorch_case(workload: Workload, style: str) -> BenchmarkCase:
    """Build a case for the PyTorch reference model, with random weights.

    Args:
        workload: The step to run.
        style: `eager` (float32), `autocast` (bfloat16), `released` (the authors' settings), or `tuned:MODE`, where
            MODE is a mode of `torch.compile`, `blocks` or `uncompiled`.
    """
    import torch
    import torch._inductor.config

    from msrnet_jax.pytorch.reference_model import ReferenceModel, flush_denormals, get_default_device
    from msrnet_jax.pytorch.training import ReferenceTrainer

    style, _, compile_mode = style.partition(":")
    config = workload.resolve_config()
    device = get_default_device()
    is_tuned = style == "tuned"
    torch.backends.cudnn.deterministic = style == "released"
    torch.backends.cudnn.benchmark = is_tuned
    autocast_dtypes = {"eager": None, "autocast": torch.bfloat16, "released": torch.float16, "tuned": torch.bfloat16}
    autocast_dtype = autocast_dtypes[style]
    if is_tuned and device.type == "cpu" and not cpu_has_bfloat16():
        autocast_dtype = None

    model: Any = ReferenceModel(config, make_random_weights(get_abstract_model(config.model))).to(device)
    batch = make_sample_batch([], config.views, workload.batch_size)
    *views, target = model.to_tensors([*batch.views, batch.target])
    flush_denormals()
    if style == "released":
        # Keep the NHWC shape that the reference model expects, but with the release's NCHW memory format.
        views = [view.movedim(-1, 1).contiguous().movedim(1, -1) for view in views]
    else:
        model = model.to(memory_format=torch.channels_last)
    if compile_mode == "blocks":
        compile_blocks(model)

    def maybe_compile(function: Any) -> Any:
        if compile_mode in ("", "uncompiled", "blocks"):
            return function
        return torch.compile(function, mode=compile_mode, dynamic=False)

    def make_case(step: Callable[[], Any]) -> BenchmarkCase:
        is_cuda = device.type == "cuda"
        return BenchmarkCase(
            run_step=as_cuda_graph(step) if is_cuda and compile_mode == "blocks" else step,
            wait_for_result=lambda result: result.flatten()[0].item(),
            get_peak_bytes=torch.cuda.max_memory_allocated if is_cuda else get_process_peak_bytes,
        )

    if workload.kind == "train":
        hyperparams = make_hyperparams(config, PAPER_DATASET_SIZE)
        use_fused_adam = style != "released"
        trainer = ReferenceTrainer(model, hyperparams, autocast_dtype, use_fused_adam, maybe_compile)
        return make_case(lambda: trainer.step(views, target))

    compute_logits = maybe_compile(lambda views: model.compute_logits(views, autocast_dtype)[0])
    model.eval()
    if is_tuned and device.type == "cpu":
        torch._inductor.config.freezing = True  # The weights become constants, packed once for oneDNN.

    def run_inference() -> Any:
        with torch.inference_mode():
            return compute_logits(views)

    return make_case(run_inference)
