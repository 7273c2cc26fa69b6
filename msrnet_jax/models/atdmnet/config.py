"""ATDMNet's config and presets, for both the model in the paper and the one in the released code."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from msgspec import Meta
from msgspec.structs import replace

from msrnet_jax.models.family import ModelConfig, PositiveInt, Size, as_shape

if TYPE_CHECKING:
    from flax import nnx

    from msrnet_jax.images.postprocess import Postprocessor
    from msrnet_jax.images.views import Augmentation
    from msrnet_jax.models.atdmnet.network import ATDMNet, ATDMNetOptions
    from msrnet_jax.models.layout import Layout

RECIPE = {
    "epochs": 60,
    "lr": 5e-5,
    "pretrained_lr_scale": 1.0,
    "freeze": "never",
    "schedule": "cosine",
    "clip": 0.5,
    "loss": "weighted_bce_iou",
    "head_weights": (1.0, 0.5, 0.25, 0.125),
    "augmentation": "atdmnet",
}
RELEASED_RECIPE = RECIPE | {"loss": "bce_iou", "head_weights": (1.0, 0.5, 0.25, 0.0)}


class ATDMNetConfig(ModelConfig, frozen=True, kw_only=True):
    """The config of `ATDMNet`. `ATDMNetOptions` documents the fields."""

    gfm: bool = True
    agent_attention: bool = True
    agents: PositiveInt = 16
    agent_heads: PositiveInt = 8
    topk: bool = True
    topk_ratios: Annotated[tuple[Annotated[float, Meta(gt=0, le=1)], ...], Meta(min_length=1)] = (0.5, 0.7, 0.8)
    topk_heads: PositiveInt = 4
    residuals: bool = True
    bias_size: Size | None = None
    """The image size for which agent attention stores its biases. None selects the initial training size."""

    heads: ClassVar[int] = 4
    training_only_fields: ClassVar[tuple[str, ...]] = ("drop_path", "bias_size")
    checkpoint_key_prefixes: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "levels.0.attention.": ("atdmnet",),
        "GFM1.": ("atdmnet_released",),
    }
    releases: ClassVar[Mapping[str, str]] = {"atdmnet_released": "ATDMNet's release"}

    def __post_init__(self) -> None:
        if self.width % self.agent_heads or self.width % self.topk_heads:
            raise ValueError(
                f"agent_heads={self.agent_heads} and topk_heads={self.topk_heads} must both divide width={self.width}"
            )

    @classmethod
    def presets(cls, backbone: str) -> dict[str, dict[str, Any]]:
        paper = cls(backbone=backbone, drop_path=0.1 if backbone.startswith(("pvt", "swin")) else None)
        released = replace(paper, agent_attention=False, residuals=False, topk_ratios=(1 / 2, 2 / 3, 3 / 4, 4 / 5))
        return {
            "atdmnet": {"model": paper, "image_size": 448, "train": RECIPE},
            "atdmnet_released": {"model": released, "image_size": 448, "train": RELEASED_RECIPE},
        }

    def get_options(self) -> "ATDMNetOptions":
        """Return this config's fields as the constructor argument of `ATDMNet`."""
        from msrnet_jax.models.atdmnet.network import ATDMNetOptions

        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(ATDMNetOptions)}
        fields["bias_size"] = as_shape(self.bias_size or ATDMNetOptions.bias_size)
        return ATDMNetOptions(**fields)

    def build(self, rngs: "nnx.Rngs") -> "ATDMNet":
        from msrnet_jax.models.atdmnet.network import ATDMNet

        return ATDMNet(self.build_backbone(rngs), self.get_options(), rngs=rngs)

    def check_size(self, size: Size, field: str = "image_size") -> None:
        super().check_size(size, field)
        super().check_size(size if self.bias_size is None else self.bias_size, "bias_size")

    def pin_shapes(self, size: Size, stored_fields: Mapping[str, Any]) -> Self:
        bias_size = self.bias_size or stored_fields.get("bias_size") or size
        return replace(self, bias_size=bias_size if isinstance(bias_size, int) else tuple(bias_size))

    @staticmethod
    def augmentation() -> "Augmentation":
        from msrnet_jax.models.atdmnet.processing import augment

        return augment

    def postprocessor(self, as_released: bool = False) -> "Postprocessor":
        from msrnet_jax.models.atdmnet.processing import MinMaxPostprocessor

        return MinMaxPostprocessor() if as_released else super().postprocessor()

    def pytorch_layout(self, backbone: Any) -> "Layout":
        from msrnet_jax.models.atdmnet.keys import make_layout

        if self.has_custom_pytorch_module:
            return self.get_module_layout(backbone)
        return make_layout(backbone.pytorch_layouts()[0], num_masks=len(self.topk_ratios))
