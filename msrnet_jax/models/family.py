"""`ModelConfig`, the only interface between a model family and the rest of the package.

Config validation must be fast, so JAX, OpenCV and PyTorch are imported inside the methods that need them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import msgspec
from msgspec import Meta

from msrnet_jax.errors import InputError
from msrnet_jax.fingerprint import get_external_name

if TYPE_CHECKING:
    from flax import nnx

    from msrnet_jax.images.postprocess import Postprocessor
    from msrnet_jax.images.views import Augmentation, Views
    from msrnet_jax.models.backbones import Backbone
    from msrnet_jax.models.layout import Layout
    from msrnet_jax.models.segmentation import SegmentationModel

PositiveInt = Annotated[int, Meta(ge=1)]
Size = int | tuple[int, int]
"""A side length or (height, width). `check_size` checks the range, because msgspec crashes on constraints here."""

MAX_IMAGE_SIDE = 4096
SUPPORTED_STRIDES = ((4, 8, 16, 32), (2, 4, 8, 16, 32))


def as_shape(size: Size) -> tuple[int, int]:
    """Return `size` as (height, width)."""
    return (size, size) if isinstance(size, int) else size


class ConfigSection(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Base class of the immutable, hashable sections of a config."""


class ModelConfig(ConfigSection, frozen=True, kw_only=True):
    """Base class of a model family's config. A subclass must implement `build`; every other member has a default."""

    backbone: Any = None
    """The name of a built-in backbone, or a callable that takes `rngs` and returns a `Backbone`."""
    drop_path: Annotated[float, Meta(ge=0, lt=1)] | None = None
    """The stochastic depth rate of the backbone's last block. None selects the backbone's default."""
    width: Annotated[int, Meta(ge=8, multiple_of=8)] = 64
    """The number of channels in the decoder."""

    heads: ClassVar[int] = 1
    """The number of prediction heads, which is the length of `Outputs.logits`."""
    size_multiple: ClassVar[int] = 32
    """The number that the image height and width must be multiples of."""
    use_bfloat16_on_cpu: ClassVar[bool] = False
    """Whether `precision=auto` uses a CPU's bfloat16 instructions. A paper's model does not, to keep its results."""
    training_only_fields: ClassVar[tuple[str, ...]] = ("drop_path",)
    """The fields that do not change the function that a trained model computes."""
    checkpoint_key_prefixes: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Maps a key prefix that is unique to this family's PyTorch checkpoints to the model names that have it.

    A model name is a preset name without its backbone suffix.
    """
    releases: ClassVar[Mapping[str, str]] = {}
    """Maps a model name to the name of the authors' released code that computes the same function."""
    legacy_defaults: ClassVar[Mapping[str, Any]] = {}
    """For a built-in family, the value of a field in the configs that were stored before the field existed."""
    pytorch_rules: ClassVar[Sequence[tuple[str, Any]]] = ()
    """The rules that rewrite the names of the weights outside the backbone to the keys of the PyTorch module."""
    compared_modules: ClassVar[Sequence[str]] = ()
    """The dotted paths of submodules that `compare` also runs in isolation. Each takes and returns one feature map."""

    @classmethod
    def from_section(cls, section: Any, **fields: Any) -> Self:
        """Return an instance with the values of `section`, the `model` section of a `ConfigDict`, and with `fields`."""
        return cls(**{name: value for name, value in section.items() if name != "architecture"} | fields)

    def build(self, rngs: "nnx.Rngs") -> "SegmentationModel":
        """Return the model, with random weights drawn from `rngs`."""
        raise NotImplementedError

    def build_pytorch(self, encoder: Any) -> Any:
        """Return a custom model as a `torch.nn.Module`, for `compare`, ONNX export and `load_module`.

        The module takes a list of normalized NCHW views, and returns the logits, or an `Outputs` of NCHW tensors.

        Args:
            encoder: The backbone in PyTorch, to be stored in the module's attribute `encoder`. None if there is none.
        """
        raise InputError(
            f"{type(self).__name__} has no PyTorch module. Define its method build_pytorch(self, encoder), as "
            "docs/pytorch.md describes."
        )

    @property
    def has_custom_pytorch_module(self) -> bool:
        """Whether the class overrides `build_pytorch`. The modules of built-in families are in `msrnet_jax.pytorch`."""
        return type(self).build_pytorch is not ModelConfig.build_pytorch

    @classmethod
    def presets(cls, backbone: str) -> dict[str, dict[str, Any]]:
        """Return the `Config` fields of each preset for a built-in `backbone`, keyed by model name."""
        return {}

    @staticmethod
    def augmentation() -> "Augmentation":
        """Return the augmentation that is selected by setting `train.augmentation` to this family's name."""
        return lambda image, mask, random: (image, mask)

    def view_shapes(self, size: Size) -> tuple[tuple[int, int], ...]:
        """Return the (height, width) of each view, that is, of each resized copy of an image that the model takes."""
        return (as_shape(size),)

    def views(self, size: Size) -> "Views":
        """Return the `Views` that resize an image and its mask for the image size `size`."""
        from msrnet_jax.images.views import Views

        return Views(self.view_shapes(size), antialias=True)

    def postprocessor(self, as_released: bool = False) -> "Postprocessor":
        """Return the converter from logits to a prediction. `as_released` adds the steps of the authors' script."""
        from msrnet_jax.images.postprocess import Postprocessor

        return Postprocessor()

    def check_size(self, size: Size, field: str = "image_size") -> None:
        """Raise an `InputError` that names the config field `field` if the model does not support `size`."""
        if any(side % self.size_multiple or not 0 < side <= MAX_IMAGE_SIDE for side in as_shape(size)):
            raise InputError(
                f"{field} must be a positive multiple of {self.size_multiple} and at most {MAX_IMAGE_SIDE}, got {size}."
            )

    def pin_shapes(self, size: Size, stored_fields: Mapping[str, Any]) -> Self:
        """Return a config whose weight shapes stay fixed if the image size changes later.

        Args:
            size: The current image size, which sets the shapes unless `stored_fields` does.
            stored_fields: The `model` section of a stored config whose shapes to keep. May be empty.
        """
        return self

    def infer_stored_fields(self, read_keys: Callable[[], Iterable[str]]) -> dict[str, Any]:
        """Return the `stored_fields` of `pin_shapes` for a PyTorch file, whose keys `read_keys` returns."""
        return {}

    def pytorch_layout(self, backbone: "Backbone | None") -> "Layout":
        """Return the mapping between the model's weight names and the keys of a PyTorch state dict."""
        from msrnet_jax.models.layout import Layout

        if self.has_custom_pytorch_module:
            return self.get_module_layout(backbone)
        return Layout("native", self.pytorch_rules, backbone.pytorch_layouts()[0] if backbone else None)

    def get_module_layout(self, backbone: "Backbone | None") -> "Layout":
        """Return the layout that has `pytorch_rules`, and timm's keys for a backbone that timm implements."""
        from msrnet_jax.models.layout import Layout

        layouts = backbone.pytorch_layouts() if backbone else []
        backbone_layout = min(layouts, key=lambda layout: layout.name != "timm", default=None)
        return Layout("PyTorch module", self.pytorch_rules, backbone_layout)

    def published(self, name: str, size: Size, benchmark: str) -> tuple[str, dict[str, float]] | None:
        """Look up the metrics that a paper reports for exactly this model.

        Args:
            name: The config's name, which only breaks ties between rows with identical settings.
            size: The image size.
            benchmark: The name of a complete benchmark dataset, such as `CAMO`.

        Returns:
            A description of the source and the values by metric name, or None if no paper has such a row.
        """
        return None

    @property
    def architecture(self) -> str:
        """The subpackage name of a built-in family, or `external:<class name>` for a custom one."""
        package, _, subpackage = type(self).__module__.removesuffix(".config").rpartition(".")
        return subpackage if package == __package__ else get_external_name(type(self))

    @property
    def backbone_name(self) -> str:
        """The name of a built-in backbone, or `external:<name>` for a custom one."""
        return get_external_name(self.backbone) if callable(self.backbone) else str(self.backbone)

    def get_differing_fields(self, other: "ModelConfig") -> Sequence[str]:
        """Return the names of the fields that make `other` compute a different function from the same weights."""
        if type(other) is not type(self):
            return ["architecture"]
        fields = (name for name in self.__struct_fields__ if name not in self.training_only_fields)
        return [name for name in fields if getattr(self, name) != getattr(other, name)]

    def build_backbone(self, rngs: "nnx.Rngs") -> "Backbone":
        """Return the backbone, with random weights drawn from `rngs`.

        Raises:
            InputError: If the code of a custom backbone is missing, or it does not implement `Backbone`.
        """
        from msrnet_jax.models.backbones import BACKBONES, Backbone

        constructor = self.backbone if callable(self.backbone) else BACKBONES.get(self.backbone)
        if constructor is None:
            raise make_missing_code_error(f"The backbone {self.backbone}")
        options = {} if self.drop_path is None else {"drop_path": self.drop_path}
        backbone = constructor(rngs=rngs, **options)
        strides = tuple(getattr(backbone, "strides", ()))
        if not (
            isinstance(backbone, Backbone) and strides in SUPPORTED_STRIDES and len(backbone.widths) == len(strides)
        ):
            raise InputError(
                f"model.backbone={self.backbone_name} must be a msrnet_jax.models.backbones.Backbone whose strides are "
                f"{SUPPORTED_STRIDES[0]} or {SUPPORTED_STRIDES[1]}, with one entry in widths per stride. Got a "
                f"{type(backbone).__name__} with strides={strides} and widths={getattr(backbone, 'widths', None)}."
            )
        return backbone


def make_missing_code_error(subject: str) -> InputError:
    """Return the error for a stored config that refers to custom code, which `subject` describes."""
    return InputError(
        f"{subject} is not part of msrnet_jax, and weights files never contain code. "
        "Pass the config file that defines it as --config."
    )
