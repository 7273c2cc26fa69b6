"""Scout's config and presets."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta
from msgspec.structs import replace

from msrnet_jax.models.family import ModelConfig, Size

if TYPE_CHECKING:
    from flax import nnx

    from msrnet_jax.images.postprocess import Postprocessor
    from msrnet_jax.images.views import Augmentation
    from msrnet_jax.models.segmentation import SegmentationModel

RECIPE = {
    "epochs": 20,
    "optimizer": "adamw",
    "lr": 1e-3,
    "backbone_lr": 5e-4,
    "weight_decay": 0.05,
    "schedule": "cosine_decay",
    "warmup_steps": 40,
    "clip_norm": 1.0,
    "lora_rank": 16,
    "loss": "weighted_bce_iou_ual",
    "head_weights": (1.0, 0.3),
    "augmentation": "scout",
}
SETTINGS_BY_BACKBONE_SIZE: dict[str, tuple[int, dict[str, Any]]] = {
    "nano": (112, {"lora_rank": None, "backbone_lr": None}),
    "small": (448, {"lora_rank": 32}),
    "base": (392, {"frozen_layers": 4}),
    "large": (392, {"frozen_layers": 7}),
}
"""The image size and the overrides of `RECIPE` for each size of DINOv2."""


class ScoutConfig(ModelConfig, frozen=True, kw_only=True):
    """The config of `Scout`."""

    width: Annotated[int, Meta(ge=8, multiple_of=8)] = 128
    decoder: Literal["pyramid", "shallow"] | None = None
    """None selects the decoder of the stored weights, or else `pyramid`, which resolves thinner structures."""
    calibration: tuple[float, float] = (1.0, 0.0)
    """The scale and offset that are applied to predicted logits. Fit them on validation data after training."""

    heads: ClassVar[int] = 2
    size_multiple: ClassVar[int] = 14
    training_only_fields: ClassVar[tuple[str, ...]] = ("drop_path", "calibration")
    legacy_defaults: ClassVar[Mapping[str, Any]] = {"decoder": "shallow"}
    use_bfloat16_on_cpu: ClassVar[bool] = True
    checkpoint_key_prefixes: ClassVar[Mapping[str, tuple[str, ...]]] = {"narrow.": ("scout",)}

    def __post_init__(self) -> None:
        if isinstance(self.backbone, str) and not self.backbone.startswith(("dinov2", "external:")):
            raise ValueError(f"Scout requires a DINOv2 backbone, such as dinov2_small; got backbone={self.backbone}")

    @classmethod
    def presets(cls, backbone: str) -> dict[str, dict[str, Any]]:
        if not backbone.startswith("dinov2"):
            return {}
        image_size, overrides = SETTINGS_BY_BACKBONE_SIZE[backbone.split("_")[1]]
        model = cls(backbone=backbone)
        return {"scout": {"model": model, "image_size": image_size, "zoom": True, "train": RECIPE | overrides}}

    def build(self, rngs: "nnx.Rngs") -> "SegmentationModel":
        from msrnet_jax.models.scout.network import Scout, ShallowScout

        backbone: Any = self.build_backbone(rngs)
        return (ShallowScout if self.decoder == "shallow" else Scout)(backbone, width=self.width, rngs=rngs)

    def pin_shapes(self, size: Size, stored_fields: Mapping[str, Any]) -> Self:
        return replace(self, decoder=self.decoder or stored_fields.get("decoder") or "pyramid")

    def infer_stored_fields(self, read_keys: Callable[[], Iterable[str]]) -> dict[str, Any]:
        return {"decoder": "shallow"} if any(key.endswith("smooth.conv.weight") for key in read_keys()) else {}

    @staticmethod
    def augmentation() -> "Augmentation":
        from msrnet_jax.models.scout.processing import augment

        return augment

    def postprocessor(self, as_released: bool = False) -> "Postprocessor":
        from msrnet_jax.models.scout.processing import CalibratedPostprocessor

        scale, offset = self.calibration
        return CalibratedPostprocessor(scale=scale, offset=offset)
