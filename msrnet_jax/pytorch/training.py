"""The papers' losses and training recipes in PyTorch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from msrnet_jax.config.build import get_abstract_model
from msrnet_jax.config.schema import TrainConfig
from msrnet_jax.config.sources import list_custom_code
from msrnet_jax.pytorch.layers import resize_like
from msrnet_jax.pytorch.reference_model import ReferenceModel
from msrnet_jax.training.recipe import Hyperparams, get_frozen_modules, get_recipe


def compute_loss(
    recipe: TrainConfig, head_logits: Sequence[Tensor], target: Tensor, ual_weight: Tensor | float
) -> Tensor:
    """Return the scalar loss that `recipe.loss` names, summed over the heads with `recipe.head_weights`.

    Args:
        recipe: The training config. Its loss must be a built-in one.
        head_logits: The logits of each head, of shape (batch, 1, height, width). They are resized to `target`.
        target: Masks in [0, 1], of shape (batch, height, width, 1), as the input pipeline produces them.
        ual_weight: The weight of the uncertainty-aware loss (UAL), if `recipe.loss` includes it.
    """
    target = target.movedim(-1, 1)
    if recipe.loss != "bce_ual":
        edge_weights = 1 + 5 * (F.avg_pool2d(target, 31, 1, 15) - target).abs()
    losses = []
    for head_weight, logits in zip(recipe.head_weights, head_logits, strict=False):
        logits = resize_like(logits.to(target.dtype), target)
        pixel_bce = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        probabilities = logits.sigmoid()
        if recipe.loss.endswith("ual"):
            losses.append(head_weight * ual_weight * (1 - (2 * probabilities - 1) ** 2).mean())
        if recipe.loss == "bce_ual":
            losses.append(head_weight * pixel_bce.mean())
            continue
        bce_sum, weight_sum, intersection, area_sum = (
            (edge_weights * x).sum((2, 3)) for x in (pixel_bce, 1, probabilities * target, probabilities + target)
        )
        bce = bce_sum / weight_sum if recipe.loss.startswith("weighted") else pixel_bce.mean()
        losses.append(head_weight * (bce + 1 - (intersection + 1) / (area_sum - intersection + 1)).mean())
    return torch.stack(losses).sum()


def get_ual_weight(progress: float) -> float:
    """Return the weight of the uncertainty-aware loss: a cosine ramp from 0 to 1 as `progress` goes from 0 to 1."""
    return (1 - math.cos(math.pi * progress)) / 2


def set_training_mode(model: ReferenceModel, recipe: TrainConfig) -> None:
    """Put `model` in training mode, and freeze the modules that `recipe.freeze` selects."""
    model.train()
    if list_custom_code(model.config.model):
        _freeze_like_flax_model(model, recipe)
        return
    encoder = model.network.encoder
    if recipe.freeze == "backbone":
        encoder.eval().requires_grad_(False)
    elif recipe.freeze == "always":
        batch_norms = [module for module in encoder.modules() if isinstance(module, nn.BatchNorm2d)]
        for module in batch_norms or [encoder.patch_embed]:
            module.eval().requires_grad_(False)
        for parameter in encoder.parameters(recurse=False):  # A ViT's class token and position embeddings.
            parameter.requires_grad_(False)


def _freeze_like_flax_model(model: ReferenceModel, recipe: TrainConfig) -> None:
    """Freeze the tensors that are frozen in the Flax model, since custom code defines its frozen parts only there."""
    abstract = get_abstract_model(model.config.model)
    frozen_names = abstract.get_weight_names(get_frozen_modules(recipe, abstract.module))
    trainable_names = set(abstract.parameters) - frozen_names
    trainable_keys = {key for name in trainable_names for key in model.layout.get_pytorch_keys(name)}
    for key, parameter in model.network.named_parameters():
        parameter.requires_grad_(key in trainable_keys)
    for name in frozen_names - set(abstract.parameters):
        model.network.get_submodule(model.layout.get_pytorch_keys(name)[0].rpartition(".")[0]).eval()


class ReferenceTrainer:
    """Trains the PyTorch reference model with Adam, by default eagerly and in float32.

    Args:
        model: The model to train in place.
        hyperparams: The learning rates and the length of the schedule.
        autocast: The dtype for mixed precision, or None. float16 also enables loss scaling.
        fused_adam: Whether to use PyTorch's fused Adam kernel.
        compile_loss: Wraps the function that computes the forward pass and the loss, for example `torch.compile`.
    """

    def __init__(
        self,
        model: ReferenceModel,
        hyperparams: Hyperparams,
        autocast: torch.dtype | None = None,
        fused_adam: bool = False,
        compile_loss: Callable[[Any], Any] = lambda function: function,
    ) -> None:
        self.model = model
        self.hyperparams = hyperparams
        self.recipe = get_recipe(model.config)
        self.step_count = 0
        set_training_mode(model, self.recipe)
        trainable = {name: param for name, param in model.network.named_parameters() if param.requires_grad}
        backbone_params = [param for name, param in trainable.items() if name.startswith("encoder.")]
        other_params = [param for name, param in trainable.items() if not name.startswith("encoder.")]
        self._optimizer = torch.optim.Adam(
            [{"params": backbone_params}, {"params": other_params}], fused=fused_adam or None, capturable=fused_adam
        )
        self._device = model.mean.device
        self._autocast = autocast
        self._scaler = torch.GradScaler(self._device.type, enabled=autocast == torch.float16)
        self._loss_function = compile_loss(self._compute_loss)

    def step(self, views: Sequence[Tensor], target: Tensor) -> Tensor:
        """Take one optimizer step on uint8 NHWC `views` and NHWC `target` masks, and return the detached loss."""
        learning_rates = (self.hyperparams.backbone_lr, self.hyperparams.lr)
        for group, learning_rate in zip(self._optimizer.param_groups, learning_rates, strict=True):
            group["lr"] = learning_rate * self._compute_lr_factor()
        progress = self.step_count / self.hyperparams.total_steps
        # Use a tensor, because `torch.compile` would recompile for each new float.
        ual_weight = torch.full((), get_ual_weight(progress), device=self._device)
        self._optimizer.zero_grad()
        loss = self._loss_function(views, target, ual_weight)
        self._scaler.scale(loss).backward()
        if self.recipe.clip:
            self._scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_value_(self.model.parameters(), self.recipe.clip)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self.step_count += 1
        return loss.detach()

    def _compute_loss(self, views: Sequence[Tensor], target: Tensor, ual_weight: Tensor) -> Tensor:
        return compute_loss(self.recipe, self.model.compute_logits(views, self._autocast), target, ual_weight)

    def _compute_lr_factor(self) -> float:
        if self.recipe.schedule == "cosine":
            epoch = self.step_count // self.hyperparams.steps_per_epoch
            return 0.6 + 0.4 * math.cos(math.pi * epoch / self.recipe.cosine_epochs)
        decay_count = (self.step_count + 1) // max(int(self.hyperparams.total_steps * 2 / 3), 1)
        return 0.1**decay_count if self.recipe.schedule == "step" else 1.0
