"""The type, range and default of every config field outside the `model` section."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from msrnet_jax.metric_table import METRIC_TABLE
from msrnet_jax.models.family import ConfigSection, ModelConfig, PositiveInt, Size, as_shape
from msrnet_jax.ops.table import SWITCHES

if TYPE_CHECKING:
    from msrnet_jax.images.views import Views

NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e6)]
NonNegativeInt = Annotated[int, Meta(ge=0, lt=2**31)]
Precision = Literal["auto", "float32", "bfloat16"]
if TYPE_CHECKING:
    MetricName = str
    OpSwitch = str
else:
    MetricName = Literal[tuple(METRIC_TABLE)]
    OpSwitch = Literal[tuple(SWITCHES)]

BUILT_IN_CHOICES = {
    "optimizer": ("adam", "adamw"),
    "schedule": ("step", "cosine_decay", "cosine", "constant"),
    "loss": ("bce_ual", "weighted_bce_iou", "bce_iou", "weighted_bce_iou_ual"),
}
"""The built-in values of these `train` fields. Like `train.augmentation`, each also accepts a function."""


class TrainConfig(ConfigSection, frozen=True, kw_only=True):
    """The training recipe."""

    epochs: PositiveInt = 150
    steps: PositiveInt | None = None
    """The number of optimizer steps. If set, it overrides `epochs`."""
    batch_size: PositiveInt = 8
    """The number of images per optimizer step, summed over all devices."""
    accumulate: PositiveInt = 1
    """The number of microbatches that each batch is split into, for gradient accumulation."""
    parallelism: Literal["jit", "pmap"] = "jit"

    optimizer: Any = "adam"
    """A built-in name, or a function `learning_rate -> optax.GradientTransformation`."""
    lr: NonNegativeFloat = 1e-4
    backbone_lr: NonNegativeFloat | None = None
    """None selects `lr * pretrained_lr_scale` for a pretrained backbone, and `lr` for a randomly initialized one."""
    pretrained_lr_scale: NonNegativeFloat = 0.1
    layer_decay: Annotated[float, Meta(gt=0, le=1)] = 1.0
    """The learning rate of each backbone layer, as a fraction of the next layer's."""
    schedule: Any = "step"
    """A built-in name, or a function `(step, total_steps) -> multiplier of every learning rate`."""
    cosine_epochs: PositiveInt = 20
    """The half period of the `cosine` schedule."""
    warmup_steps: NonNegativeInt = 0
    weight_decay: NonNegativeFloat | None = None
    """None selects 0.01 for `adamw`, and 0 otherwise."""
    clip: NonNegativeFloat | None = None
    """The maximum absolute value of each gradient element."""
    clip_norm: NonNegativeFloat | None = None
    """The maximum global norm of the gradient."""
    ema: Annotated[float, Meta(gt=0, lt=1)] | None = None
    """The decay of an exponential moving average of the weights. If set, the average is validated and saved."""

    freeze: Literal["if_pretrained", "always", "never", "backbone"] = "if_pretrained"
    frozen_layers: NonNegativeInt = 0
    """The number of leading backbone layers that are neither trained nor given LoRA factors."""
    lora_rank: PositiveInt | None = None
    """If set, the backbone is frozen, and LoRA factors of this rank are trained for its linear layers."""

    loss: Any = "bce_ual"
    """A built-in name, or a function `(outputs, batch, progress) -> {"loss": ..., other terms to log}`."""
    head_weights: tuple[NonNegativeFloat, ...] = (1.0,)
    """The weight of each head in a built-in loss, from fine to coarse. Heads without an entry have weight 0."""
    augmentation: Any = "none"
    """The name of a model family, `none`, or a function `(image, mask, random) -> (image, mask)`."""
    mosaic: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """The probability that a sample is a grid of two to nine augmented examples."""
    best_by: MetricName = "s_measure"
    """The validation metric that selects `best.safetensors`."""
    split_seed: NonNegativeInt | None = None
    """The seed of the validation split. None selects 0 for a new run, and the stored seed for a resumed one."""


class RunConfig(ConfigSection, frozen=True, kw_only=True):
    """Settings that affect the weights only through rounding, and so may change when a run is resumed."""

    checkpoint_every: PositiveInt = 500
    keep_checkpoints: PositiveInt = 3
    validate_every: PositiveInt | None = None
    """The validation interval in steps. None selects once per epoch."""
    max_skipped_steps: PositiveInt = 10
    recompute: bool | Literal["auto"] = "auto"
    deterministic: bool = False
    plain_forms: tuple[OpSwitch, ...] = ()
    """The ops that use their reference implementation, without autotuning."""
    fast_forms: tuple[OpSwitch, ...] = ()
    """The ops that use their optimized implementation, without autotuning."""
    xla_options: bool = True
    profile_at: PositiveInt | None = None
    """The step at which a profiler trace of a few steps starts."""
    allow_changed_code: bool = False
    input_workers: Annotated[int, Meta(ge=0, le=1024)] | Literal["auto"] = "auto"
    """The number of input worker processes per training process. 0 selects threads, as `auto` does on a CPU."""

    def __post_init__(self) -> None:
        if conflicts := set(self.plain_forms) & set(self.fast_forms):
            raise ValueError(
                f"{', '.join(sorted(conflicts))} cannot be in both plain_forms and fast_forms; remove it from one"
            )


class Config(ConfigSection, frozen=True, kw_only=True):
    """A complete, validated config. It is immutable and hashable."""

    name: str
    model: ModelConfig
    image_size: Size = 384
    zoom: bool = False
    """Whether inference adds zoom passes: one on a crop around each object that the first pass detected."""
    zoom_scale: Annotated[float, Meta(ge=1, le=4)] = 1.0
    """The input size of a zoom pass, as a multiple of `image_size`."""
    seed: NonNegativeInt = 0
    precision: Precision = "auto"
    backbone_weights: str = "imagenet"
    """`imagenet` for the backbone's default pretrained weights, `none`, a file, or a Hugging Face Hub repository."""
    init: str | None = None
    """Initial weights for the complete model. If set, they override `backbone_weights`."""
    init_partial: bool = False
    """Whether `init` may differ from the model. Only the tensors with a matching name and shape are then loaded."""
    license: Annotated[str, Meta(pattern=r"\A[a-z0-9][a-z0-9.+-]*\Z")] | None = None
    """The license of the weights, as a Hugging Face Hub identifier. None inherits the license of `init`."""
    base_model: str | None = None
    """The Hugging Face Hub repository that the weights derive from. None derives it from the initial weights."""
    train: TrainConfig = TrainConfig()
    run: RunConfig = RunConfig()

    def __str__(self) -> str:
        return f"{self.name} at size {self.image_size}"

    def pin_shapes(self, stored: Mapping[str, Any] | None = None) -> "Config":
        """Return a config whose weight shapes are fixed: by the stored config `stored`, or else by `image_size`."""
        return replace(self, model=self.model.pin_shapes(self.image_size, (stored or {}).get("model", {})))

    @property
    def views(self) -> "Views":
        """The resizing of images and masks that the model requires at `image_size`."""
        return self.model.views(self.image_size)

    @property
    def zoom_views(self) -> "Views":
        """The resizing of a crop for a zoom pass, to the supported size closest to `zoom_scale * image_size`."""
        multiple = self.model.size_multiple
        height, width = (round(self.zoom_scale * side / multiple) * multiple for side in as_shape(self.image_size))
        return self.model.views((height, width))

    @property
    def is_pretrained(self) -> bool:
        """Whether training starts from pretrained weights, of either the backbone or the complete model."""
        return self.init is not None or self.backbone_weights != "none"
