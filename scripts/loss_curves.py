"""Train in JAX and in the PyTorch reference model from the same weights on the same batches, and plot the losses.

Training amplifies rounding errors. Two more PyTorch runs, with initial weights perturbed by one part in a million,
therefore show how much two correct implementations can be expected to differ.
"""

import argparse
import sys
from contextlib import closing
from pathlib import Path

import jax
import numpy as np

from msrnet_jax.cli.arguments import split_overrides
from msrnet_jax.compilation import enable_compilation_cache
from msrnet_jax.config import Config, resolve_config
from msrnet_jax.config.presets import AUGMENTATIONS
from msrnet_jax.data.batch import Batch
from msrnet_jax.data.pipeline import make_batch_iterator
from msrnet_jax.data.splits import open_splits
from msrnet_jax.datasets.options import DataOptions
from msrnet_jax.distributed import sharding
from msrnet_jax.evaluation.report.charts import Panel, draw_line_chart
from msrnet_jax.evaluation.report.figure_style import render_svg
from msrnet_jax.models.abstract import Weights
from msrnet_jax.pytorch.reference_model import ReferenceModel, disable_tf32, get_default_device
from msrnet_jax.pytorch.training import ReferenceTrainer
from msrnet_jax.training.compiled import compile_step, make_trainer
from msrnet_jax.training.initialization import make_initial_weights
from msrnet_jax.training.recipe import Hyperparams, make_hyperparams

MIN_PLOTTED_DIFFERENCE = 1e-10


def train_in_jax(config: Config, weights: Weights, hyperparams: Hyperparams, batches: list[Batch]) -> np.ndarray:
    """Run one JAX training step per batch, and return the loss of each step."""
    mesh = sharding.make_mesh()
    trainer = make_trainer(config, mesh)
    state = sharding.replicate(trainer.init(weights, hyperparams), mesh)
    step = compile_step(trainer, config).run
    losses = []
    for batch in batches:
        state, metrics = step(state, batch, hyperparams)
        losses.append(float(metrics["loss"]))
    return np.array(losses)


def train_in_pytorch(config: Config, weights: Weights, hyperparams: Hyperparams, batches: list[Batch]) -> np.ndarray:
    """Run one PyTorch training step per batch, and return the loss of each step."""
    model = ReferenceModel(config, weights).to(get_default_device())
    trainer = ReferenceTrainer(model, hyperparams)
    tensor_batches = (model.to_tensors([*batch.views, batch.target]) for batch in batches)
    return np.array([trainer.step(views, target).item() for *views, target in tensor_batches])


def perturb_weights(weights: Weights, seed: int) -> Weights:
    """Return `weights` with Gaussian noise of relative size 1e-6."""
    rng = np.random.default_rng(seed)
    return {name: x * (1 + 1e-6 * rng.standard_normal(x.shape, np.float32)) for name, x in weights.items()}


def write_charts(output_directory: Path, losses: dict[str, np.ndarray], differences: dict[str, np.ndarray]) -> None:
    """Write losses.svg and loss_gaps.svg from the per-step values of each run."""
    step_count = len(losses["PyTorch"])
    steps = np.arange(1, step_count + 1)
    x_range = (0, step_count)
    loss_lines = {name: (steps, values) for name, values in losses.items()}
    difference_lines = {name: (steps, values.clip(MIN_PLOTTED_DIFFERENCE)) for name, values in differences.items()}
    figures = {
        "losses.svg": draw_line_chart([Panel("", loss_lines, x_range)], "Step", "Loss"),
        "loss_gaps.svg": draw_line_chart(
            [Panel("", difference_lines, x_range)], "Step", "Difference from PyTorch's loss", is_log_scale=True
        ),
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    for file_name, figure in figures.items():
        (output_directory / file_name).write_bytes(render_svg(figure))


def main(argv: list[str]) -> None:
    remaining_argv, overrides = split_overrides(argv)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", required=True, help="preset name or config file")
    parser.add_argument("--data", required=True, help="training dataset")
    parser.add_argument("--out", type=Path, required=True, help="output directory for losses.svg and loss_gaps.svg")
    arguments = parser.parse_args(remaining_argv)
    default_overrides = {"train.steps": 100, "precision": "float32", "model.drop_path": 0.0}
    config = resolve_config(arguments.config, default_overrides | overrides).pin_shapes()
    enable_compilation_cache()
    disable_tf32()

    examples = open_splits([arguments.data], DataOptions()).training
    hyperparams = make_hyperparams(config, len(examples))
    augment = AUGMENTATIONS[config.train.augmentation]()
    steps = range(hyperparams.total_steps)
    iterator = make_batch_iterator(examples, config.views, augment, config.train.batch_size, config.seed, steps)
    with closing(iterator):
        batches = list(iterator)

    weights = jax.device_get(make_initial_weights(config))
    reference_losses = train_in_pytorch(config, weights, hyperparams, batches)
    losses = {"JAX": train_in_jax(config, weights, hyperparams, batches)}
    for seed in (1, 2):
        perturbed_weights = perturb_weights(weights, seed)
        losses[f"PyTorch, perturbed ({seed})"] = train_in_pytorch(config, perturbed_weights, hyperparams, batches)

    differences = {name: np.abs(values - reference_losses) for name, values in losses.items()}
    for name, difference in differences.items():
        print(
            f"{name}: difference from PyTorch's loss: first step {difference[0]:.1e}, "
            f"mean {difference.mean():.1e}, maximum {difference.max():.1e}"
        )
    write_charts(arguments.out, losses | {"PyTorch": reference_losses}, differences)


if __name__ == "__main__":
    main(sys.argv[1:])
