"""timm's backbones, patched where their outputs would differ from those of the Flax backbones."""

import math
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame
from timm.models.pvt_v2 import PyramidVisionTransformerV2
from timm.models.swin_transformer import SwinTransformerBlock, get_relative_position_index
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from msrnet_jax.models.backbones import Backbone, dinov2, efficientnet, pvt_v2, swin
from msrnet_jax.models.catalog import PRETRAINED_WEIGHTS

VIT_PATCH_SIZE = 14
VIT_STRIDES = (4, 8, 16, 32)


def create_backbone(name: str, drop_path: float | None) -> Any:
    """Return the randomly initialized timm model for the built-in backbone `name`, without its classifier.

    Args:
        name: A built-in backbone's name.
        drop_path: The stochastic depth rate. None selects 0.2 for EfficientNet and 0 for other backbones.
    """
    if drop_path is None:
        drop_path = 0.2 if name in efficientnet.VARIANTS else 0.0
    options: dict[str, Any] = {"drop_path_rate": drop_path}
    if name in dinov2.VARIANTS:
        return _create_dinov2(dinov2.VARIANTS[name], options)
    if name in swin.VARIANTS:
        options["strict_img_size"] = False
    if hub_name := PRETRAINED_WEIGHTS[name]:
        model = timm.create_model(hub_name.removeprefix("timm/"), **options)
    else:
        config = pvt_v2.VARIANTS[name]
        model = PyramidVisionTransformerV2(
            depths=config.depths,
            embed_dims=config.widths,
            num_heads=config.heads,
            mlp_ratios=config.mlp_ratios,
            **options,
        )
    _patch_timm_model(model, name)
    return model


def create_custom_backbone(backbone: Backbone) -> Any:
    """Return the PyTorch module of a custom `backbone`, with timm's `feature_info`, which the decoders read."""
    module = backbone.build_pytorch()
    levels = zip(backbone.widths, backbone.strides, strict=True)
    module.feature_info = [{"num_chs": width, "reduction": stride} for width, stride in levels]
    return module


def compute_feature_pyramid(backbone: Any, images: Tensor) -> list[Tensor]:
    """Return the backbone's NCHW feature maps for normalized NCHW `images`, from the finest to the coarsest.

    A ViT's token maps all have one size, so they are resized to strides 4, 8, 16 and 32.
    """
    if not hasattr(backbone, "forward_intermediates"):  # A custom backbone.
        return list(backbone(images))
    if not isinstance(backbone, VisionTransformer):
        return backbone.forward_intermediates(images, intermediates_only=True)
    image_size = images.shape[2:]
    aligned_size = [max(1, round(side / VIT_PATCH_SIZE)) * VIT_PATCH_SIZE for side in image_size]
    token_maps = compute_token_maps(backbone, F.interpolate(images, aligned_size, mode="bilinear"))
    return [
        F.interpolate(token_map, [math.ceil(side / stride) for side in image_size], mode="bilinear")
        for token_map, stride in zip(token_maps, VIT_STRIDES, strict=True)
    ]


def compute_token_maps(vit: Any, images: Tensor) -> list[Tensor]:
    """Return the normalized patch tokens after each quarter of the ViT's blocks, as four NCHW feature maps.

    The blocks are timm's, but the position embeddings are resized as in `transformers`, which antialiases only if
    the model has registers.
    """
    x = vit.patch_embed.proj(images)
    grid_size = x.shape[2:]
    stored_side = vit.patch_embed.grid_size[0]
    has_registers = vit.reg_token is not None
    positions = vit.pos_embed[:, -stored_side * stored_side :].mT.unflatten(2, (stored_side, stored_side))
    x = (x + F.interpolate(positions, grid_size, mode="bicubic", antialias=has_registers)).flatten(2).mT
    prefix = torch.cat([vit.cls_token, vit.reg_token], 1) if has_registers else vit.cls_token + vit.pos_embed[:, :1]
    x = torch.cat([prefix.expand(x.shape[0], -1, -1), x], 1)
    token_maps = []
    for depth, block in enumerate(vit.blocks, 1):
        x = block(x)
        if 4 * depth % len(vit.blocks) == 0:
            token_maps.append(vit.norm(x[:, prefix.shape[1] :]).mT.unflatten(2, grid_size))
    return token_maps


def _create_dinov2(config: dinov2.DINOv2Config, options: dict[str, Any]) -> Any:
    model = VisionTransformer(
        img_size=VIT_PATCH_SIZE * config.grid,
        patch_size=VIT_PATCH_SIZE,
        num_classes=0,
        init_values=1.0,
        embed_dim=config.width,
        depth=config.depth,
        num_heads=config.width // 64,
        reg_tokens=config.registers,
        no_embed_class=config.registers > 0,
        **options,
    )
    model.feature_info = [{"num_chs": config.width, "reduction": stride} for stride in VIT_STRIDES]
    return model


def _patch_timm_model(model: Any, name: str) -> None:
    """Remove the layers after the last feature map, and match the Flax backbone's padding and window sizes."""
    model.reset_classifier(0)
    if name in efficientnet.VARIANTS:
        model.conv_head = model.bn2 = nn.Identity()
        strided_layers = [layer for layer in model.modules() if isinstance(layer, Conv2dSame)]
        paddings = [efficientnet.STEM_PADDING, *efficientnet.VARIANTS[name].paddings]
        for layer, padding in zip(strided_layers, paddings, strict=True):
            _set_static_padding(layer, padding)
    if name in swin.VARIANTS:
        model.norm = nn.Identity()
        for block in model.modules():
            if isinstance(block, SwinTransformerBlock):
                block.register_forward_pre_hook(_update_window_size)


def _set_static_padding(layer: Any, padding: tuple[int, int]) -> None:
    layer.__class__ = nn.Conv2d
    layer.register_forward_pre_hook(lambda _, inputs: F.pad(inputs[0], padding * 2))


def _update_window_size(block: Any, inputs: tuple[Tensor]) -> None:
    """Adapt a Swin block to each input size; timm fixes the window at construction, but views differ in size."""
    input_size = inputs[0].shape[1:3]
    max_window = swin.WINDOW
    rows, columns = block.window_size = tuple(min(side, max_window) for side in input_size)
    block.shift_size = tuple(
        shift if side > max_window else 0 for shift, side in zip(block.target_shift_size, input_size, strict=True)
    )
    block.window_area = block.attn.window_area = rows * columns
    index = get_relative_position_index(max_window, max_window, device=inputs[0].device).view((max_window,) * 4)
    block.attn.relative_position_index = torch.flatten(index[:rows, :columns, :rows, :columns])
