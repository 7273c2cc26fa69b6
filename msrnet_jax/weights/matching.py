"""Location of a model's tensors in a PyTorch state dict, which may be that of a wrapper with other tensors."""

import logging
import re
from typing import NamedTuple

from msrnet_jax.errors import InputError, format_list
from msrnet_jax.models.layout import Layout, Mismatch, Shapes, Tensors
from msrnet_jax.weights.tensor_files import WRAPPER_NAMES

log = logging.getLogger(__name__)

TRAINING_ONLY_KEYS = re.compile(r"(criterion|loss)\w*\.|mask_token$")
"""The start of keys that cannot affect a prediction: a loss's buffers, and DINOv2's token for masked pretraining."""


class LayoutMatch(NamedTuple):
    """The part of a state dict that is closest to one layout of one model."""

    layout: Layout
    shapes: Shapes
    tensors: Tensors
    """The tensors under `prefix`, without that prefix."""
    mismatch: Mismatch
    prefix: str
    ignored_keys: list[str]
    tied_prefixes: tuple[str, ...] = ()
    """The prefixes of other copies of the model, if their names do not tell which copy is meant."""

    def convert(self, source: object) -> Tensors:
        """Return the Flax weights of a match with no mismatch, and log the ignored keys of `source`."""
        if self.tied_prefixes:
            raise InputError(
                f"{source} contains several copies of the model. Save the state dict of one of these submodules:"
                + format_list([self.prefix, *self.tied_prefixes])
            )
        if self.ignored_keys:
            log.warning(f"Ignored the keys of {source} that are not part of the model:{format_list(self.ignored_keys)}")
        return self.layout.from_pytorch(self.shapes, self.tensors)


def match_layout(layout: Layout, shapes: Shapes, tensors: Tensors, can_be_wrapped: bool = True) -> LayoutMatch:
    """Compare `tensors` with the state dict that `layout` requires for Flax weights of the given `shapes`.

    If keys are missing and `can_be_wrapped` is true, each submodule that has those keys is compared too.
    """
    top_level = _match_prefix(layout, shapes, tensors, "")
    missing_keys = top_level.mismatch.missing if can_be_wrapped else []
    # Two keys are searched for, so that the error for a submodule that lacks one of them lists only that key.
    anchors = missing_keys[:1] + missing_keys[-1:]
    prefixes = {key.removesuffix(anchor) for anchor in anchors for key in tensors if key.endswith(f".{anchor}")}
    matches = [top_level, *(_match_prefix(layout, shapes, tensors, prefix) for prefix in sorted(prefixes))]

    def get_rank(match: LayoutMatch) -> tuple[int, bool]:
        return match.mismatch.size, not set(match.prefix.split(".")) <= {"", *WRAPPER_NAMES}

    best, *others = sorted(matches, key=get_rank)
    return best._replace(tied_prefixes=tuple(match.prefix for match in others if get_rank(match) == get_rank(best)))


def _match_prefix(layout: Layout, shapes: Shapes, tensors: Tensors, prefix: str) -> LayoutMatch:
    selected = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    mismatch = layout.find_mismatch(shapes, selected)
    training_only_keys = list(filter(TRAINING_ONLY_KEYS.match, mismatch.unexpected))
    mismatch = mismatch._replace(unexpected=[key for key in mismatch.unexpected if key not in training_only_keys])
    ignored_keys = [prefix + key for key in training_only_keys] + [key for key in tensors if not key.startswith(prefix)]
    return LayoutMatch(layout, shapes, selected, mismatch, prefix, ignored_keys)
