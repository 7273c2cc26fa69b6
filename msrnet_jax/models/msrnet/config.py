"""MSRNet's config and presets. ZoomNeXt is the same network with different scales and a simpler decoder."""

import csv
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from msgspec import Meta

from msrnet_jax.errors import InputError
from msrnet_jax.models.family import ModelConfig, Size, as_shape
from msrnet_jax.models.msrnet.scales import get_main_view_index

if TYPE_CHECKING:
    from flax import nnx

    from msrnet_jax.images.postprocess import Postprocessor
    from msrnet_jax.images.views import Augmentation, Views
    from msrnet_jax.models.layout import Layout
    from msrnet_jax.models.msrnet.network import MSRNet

Scale = Annotated[float, Meta(gt=0, le=8)]

MIN_VIEW_SIDE = 32
RELEASE_BATCH_SIZE = 8
"""The batch size over which the released code min-max normalizes its predictions."""
PUBLISHED_WIDTH = 64
"""The `width` of every model in the paper's tables."""


class MSRNetConfig(ModelConfig, frozen=True, kw_only=True):
    """The config of `MSRNet`, which documents the fields."""

    scales: Annotated[tuple[Scale, ...], Meta(min_length=1, max_length=3)] = (2.0, 1.0, 1.5)
    decoding: Literal["recursive_feedback", "progressive", "dense_progressive", "dense_recursive_feedback"] = (
        "recursive_feedback"
    )

    checkpoint_key_prefixes: ClassVar[Mapping[str, tuple[str, ...]]] = {"hmu_5.": ("msrnet", "zoomnext")}
    releases: ClassVar[Mapping[str, str]] = {"msrnet": "MSRNet's release", "zoomnext": "ZoomNeXt's release"}
    pytorch_rules: ClassVar[Sequence[tuple[str, Any]]] = (("score.layers", "score"), ("decoder.units", "decoder"))

    @classmethod
    def presets(cls, backbone: str) -> dict[str, dict[str, Any]]:
        recipe = {"augmentation": "msrnet"}
        zoomnext = cls(backbone=backbone, scales=(1.5, 1.0, 0.5), decoding="progressive")
        return {
            "msrnet": {"model": cls(backbone=backbone), "train": recipe},
            "zoomnext": {"model": zoomnext, "train": recipe | {"batch_size": 4}},
        }

    def build(self, rngs: "nnx.Rngs") -> "MSRNet":
        from msrnet_jax.models.msrnet.network import MSRNet

        backbone = self.build_backbone(rngs)
        return MSRNet(backbone, scales=self.scales, decoding=self.decoding, width=self.width, rngs=rngs)

    def view_shapes(self, size: Size) -> tuple[tuple[int, int], ...]:
        height, width = as_shape(size)
        return tuple((int(height * scale), int(width * scale)) for scale in self.scales)

    def views(self, size: Size) -> "Views":
        from msrnet_jax.images.views import Views

        return Views(self.view_shapes(size), main=get_main_view_index(self.scales))

    def check_size(self, size: Size, field: str = "image_size") -> None:
        super().check_size(size, field)
        if (min_side := min(map(min, self.view_shapes(size)))) < MIN_VIEW_SIDE:
            raise InputError(
                f"{field}={size} and model.scales={self.scales} give the smallest view a side of {min_side} pixels, "
                f"but a backbone requires at least {MIN_VIEW_SIDE}. Increase {field} or the smallest scale."
            )

    @staticmethod
    def augmentation() -> "Augmentation":
        from msrnet_jax.models.msrnet.processing import augment

        return augment

    def postprocessor(self, as_released: bool = False) -> "Postprocessor":
        from msrnet_jax.models.msrnet.processing import TruncatingPostprocessor

        return TruncatingPostprocessor("nonzero", RELEASE_BATCH_SIZE) if as_released else TruncatingPostprocessor()

    def pytorch_layout(self, backbone: Any) -> "Layout":
        from msrnet_jax.models.msrnet.keys import make_layout

        if self.has_custom_pytorch_module:
            return self.get_module_layout(backbone)
        return make_layout(backbone.pytorch_layouts()[0], num_levels=len(backbone.widths))

    def published(self, name: str, size: Size, benchmark: str) -> tuple[str, dict[str, float]] | None:
        settings = (self.backbone, size, self.scales, self.decoding, self.width)
        rows = [row for row in _read_published_rows() if _parse_settings(row) == settings]
        if not rows:
            return None
        row = next((row for row in rows if row["name"] == name), rows[0])
        columns = {metric: metric for metric in ("s_measure", "weighted_f", "mae")}
        # The paper reports one F-measure and one E-measure without naming the variant, so each is used for all three.
        columns |= {f"{variant}_{column}": column for column in "fe" for variant in ("max", "mean", "adaptive")}
        source = f"Table {row['table']} of MSRNet's paper, which does not state which F and E variants it reports"
        return source, {metric: float(row[f"{benchmark} {column}"]) for metric, column in columns.items()}


def _read_published_rows() -> list[dict[str, str]]:
    """Read Tables 2 and 3 of MSRNet's paper."""
    return list(csv.DictReader(resources.files(__package__).joinpath("published.csv").read_text().splitlines()))


def _parse_settings(row: dict[str, str]) -> tuple[Any, ...]:
    """Return the (backbone, image size, scales, decoding, width) of a published row."""
    scales = tuple(map(float, row["scales"].split()))
    return row["backbone"], int(row["size"]), scales, row["decoding"], PUBLISHED_WIDTH
