"""Import of PyTorch state dicts, and identification of those that do not match the requested model."""

import re
from itertools import groupby
from typing import NamedTuple

import numpy as np

from msrnet_jax.config.build import get_abstract_backbone, get_abstract_model, get_model_layout
from msrnet_jax.config.presets import FAMILIES
from msrnet_jax.config.schema import Config
from msrnet_jax.errors import InputError, format_list
from msrnet_jax.models.abstract import Weights, get_weights
from msrnet_jax.models.backbones import BACKBONES, Backbone
from msrnet_jax.models.layout import ENCODER_PREFIX, Layout, Mismatch, Tensors, get_shapes
from msrnet_jax.weights.matching import LayoutMatch, match_layout

FULL_MODEL_HINT = "To initialize from a full model, use --init."


class MismatchError(InputError):
    """The names or shapes of stored weights differ from those of the model."""


class BackboneMatch(NamedTuple):
    """The result of comparing a state dict with the closest key layout of one backbone."""

    backbone: str
    layout: Layout
    mismatch: Mismatch


def import_checkpoint(tensors: Tensors, config: Config, source: object) -> Weights:
    """Convert the PyTorch state dict of a full model to Flax names and axis order.

    Args:
        tensors: The state dict, as NumPy arrays.
        config: The config of the model that `tensors` must match.
        source: The origin of `tensors`, for error messages.

    Raises:
        InputError: If a key or shape does not match, or a value is not finite.
    """
    shapes = get_abstract_model(config.model).shapes
    match = match_layout(get_model_layout(config.model), shapes, tensors)
    if (mismatch := match.mismatch).size:
        raise MismatchError(
            f"{source} does not match the model {config.name}. {describe_checkpoint(tensors)}{mismatch}"
        )
    return check_finite(match.convert(source), source)


def import_partial_checkpoint(tensors: Tensors, config: Config, source: object) -> tuple[Weights, Mismatch]:
    """Like `import_checkpoint`, but return only the weights that match, and the differences by PyTorch key."""
    shapes, layout = get_abstract_model(config.model).shapes, get_model_layout(config.model)
    match = match_layout(layout, shapes, tensors)
    invalid_keys = {*match.mismatch.missing, *(line.partition(" ")[0] for line in match.mismatch.wrong_shape)}
    matching = {name: shape for name, shape in shapes.items() if invalid_keys.isdisjoint(layout.get_pytorch_keys(name))}
    return check_finite(match._replace(shapes=matching).convert(source), source), match.mismatch


def make_missing_config_error(tensors: Tensors, source: object) -> InputError:
    """Return the error for the state dict of a full model that was given without a config."""
    reason = "A PyTorch file does not record its input size."
    if len(models := detect_models(tensors)) > 1:
        reason += f" Checkpoints of {' and '.join(models)} also have the same keys and shapes."
    return InputError(f"{source} requires --config. {reason} {describe_checkpoint(tensors)}")


def import_backbone(tensors: Tensors, name: str, backbone: Backbone, source: object) -> Weights:
    """Convert the PyTorch state dict of a backbone, in any of its key layouts, to Flax names and axis order.

    Args:
        tensors: The state dict, as NumPy arrays.
        name: The backbone's name, for error messages.
        backbone: The module that `tensors` must match. It may be abstract.
        source: The origin of `tensors`, for error messages.

    Raises:
        InputError: If no layout matches, or a value is not finite.
    """
    match = _find_closest_layout(backbone, tensors)
    if match.mismatch.size:
        details = f" {FULL_MODEL_HINT}" if detect_models(tensors) else match.mismatch
        raise InputError(f"{source} does not match the backbone {name}. {describe_checkpoint(tensors)}{details}")
    return check_finite(match.convert(source), source)


def check_finite(weights: Weights, source: object) -> Weights:
    """Return `weights`, or raise an `InputError` that lists the arrays with NaN or infinite values."""
    non_finite_names = [name for name, array in weights.items() if not np.isfinite(array).all()]
    if non_finite_names:
        raise InputError(f"{source} contains NaN or infinite values in:{format_list(non_finite_names)}")
    return weights


def find_closest_backbone(tensors: Tensors) -> BackboneMatch | None:
    """Return the backbone with the fewest mismatched keys, or None if each lacks over half of its weights."""
    candidates = []
    for _, variants in groupby(BACKBONES, key=lambda name: name.partition("_")[0]):
        for name in variants:
            backbone = get_abstract_backbone(name)
            layout_match = _find_closest_layout(backbone.module, tensors)
            match = BackboneMatch(name, layout_match.layout, layout_match.mismatch)
            if not match.mismatch.size:
                return match
            if len(match.mismatch.missing) > len(backbone.shapes) / 2:
                break  # Variants are ordered by size, so the remaining ones would lack even more keys.
            candidates.append(match)
    return min(candidates, key=lambda match: match.mismatch.size, default=None)


def detect_models(tensors: Tensors) -> tuple[str, ...]:
    """Return the names of the models whose key prefixes occur in `tensors`; empty for a backbone-only state dict."""
    for family in FAMILIES.values():
        for prefix, models in family.checkpoint_key_prefixes.items():
            if any(f".{prefix}" in f".{key}" for key in tensors):
                return models
    return ()


def describe_checkpoint(tensors: Tensors) -> str:
    """Return a sentence for an error message that names the model or backbone closest to `tensors`."""
    models = detect_models(tensors)
    if models:
        encoder_key = re.compile(rf"(?<![^.]){re.escape(ENCODER_PREFIX)}(.*)")
        tensors = {found[1]: value for key, value in tensors.items() if (found := encoder_key.search(key))}
    match = find_closest_backbone(tensors)
    if match is None:
        return "It matches no model or backbone in msrnet_jax."
    verb = "is closest to" if match.mismatch.size else "matches"
    if models:
        presets = " or ".join(f"{model}_{match.backbone}" for model in models)
        return f"It {verb} a full checkpoint of {presets}."
    return f"It {verb} a backbone-only checkpoint of {match.backbone}, in the {match.layout.name} layout."


def _find_closest_layout(backbone: Backbone, tensors: Tensors) -> LayoutMatch:
    shapes = get_shapes(get_weights(backbone))
    # A known full model is not a wrapper of its backbone: taking only that part would discard trained weights.
    can_be_wrapped = not detect_models(tensors)
    matches = [match_layout(layout, shapes, tensors, can_be_wrapped) for layout in backbone.pytorch_layouts()]
    return min(matches, key=lambda match: (match.mismatch.size, len(match.ignored_keys)))
