"""The PyTorch reference model of Scout. Submodules have the names of their Flax counterparts."""

from collections.abc import Sequence
from itertools import pairwise, starmap
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from msrnet_jax.models.scout.config import ScoutConfig
from msrnet_jax.pytorch.backbones import compute_token_maps
from msrnet_jax.pytorch.layers import FeatureMaps, NetworkOutputs, make_conv_norm, resize_like


class UpsamplingStage(nn.Module):
    """Doubles the resolution of a feature map, and refines it with image features of that resolution."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.spread = nn.Conv2d(in_features, 4 * out_features, 1)
        self.merge = make_conv_norm(2 * out_features, out_features, 3)
        self.refine = make_conv_norm(out_features, out_features, 3)

    def forward(self, x: Tensor, detail: Tensor) -> Tensor:
        x = self.merge(torch.cat([F.pixel_shuffle(self.spread(x), 2), detail], 1))
        return x + self.refine(x)


class Network(nn.Module):
    """Scout on a timm ViT `encoder`. Takes one normalized NCHW view."""

    def __init__(self, encoder: Any, config: ScoutConfig) -> None:
        super().__init__()
        width = config.width
        fine, middle, low = width // 4, 3 * width // 8, 3 * width // 4
        self.is_shallow = config.decoder == "shallow"
        self.encoder = encoder
        self.narrow = make_conv_norm(4 * encoder.embed_dim, width, 1)
        self.context = nn.Sequential(make_conv_norm(width, width, 3), make_conv_norm(width, width, 3))
        self.side = nn.Conv2d(width, 1, 1)
        if self.is_shallow:
            self.spread = nn.Conv2d(width, 2 * width, 1)
            self.smooth = make_conv_norm(width // 2, fine, 3)
            self.refine = make_conv_norm(2 * fine, fine, 3)
            self.stem = nn.Sequential(make_conv_norm(3, fine, 3, stride=2), make_conv_norm(fine, fine, 3))
        else:
            self.subpatch = make_conv_norm(4 * encoder.embed_dim, 2 * width, 1)
            self.pyramid = nn.ModuleList(
                make_conv_norm(*features, 3, stride=2) for features in pairwise((3, fine, middle, low))
            )
            self.stages = nn.ModuleList(starmap(UpsamplingStage, pairwise((3 * width, low, middle, fine))))
        self.classify = nn.Conv2d(fine, 4, 3, padding=1)

    def forward(self, views: Sequence[Tensor]) -> NetworkOutputs:
        return self.decode(compute_token_maps(self.encoder, views[0]), views[0])

    def add_context(self, tokens: Tensor) -> Tensor:
        """Return the coarsest decoded feature map, which has the shape of `tokens`."""
        return tokens + self.context(tokens)

    def decode(self, features: FeatureMaps, images: Tensor) -> NetworkOutputs:
        """Compute the outputs from the encoder's four token maps and the normalized `images`."""
        all_tokens = torch.cat(features, 1)
        tokens = self.narrow(all_tokens)
        coarse = self.add_context(tokens)
        decoded = self._refine_once(coarse, images) if self.is_shallow else self._upsample(coarse, all_tokens, images)
        coarse_logits = self.side(coarse)
        correction = F.pixel_shuffle(self.classify(decoded[0]), 2)
        logits = resize_like(coarse_logits, correction) + correction
        return features, [tokens], [*decoded, coarse], [logits, coarse_logits]

    def _upsample(self, coarse: Tensor, all_tokens: Tensor, images: Tensor) -> FeatureMaps:
        details = [F.interpolate(images, [16 * side for side in coarse.shape[2:]], mode="bilinear")]
        for layer in self.pyramid:
            details.append(layer(details[-1]))
        x = torch.cat([coarse, self.subpatch(all_tokens)], 1)
        decoded: FeatureMaps = []
        for stage in self.stages:
            x = stage(x, details.pop())
            decoded.insert(0, x)
        return decoded

    def _refine_once(self, coarse: Tensor, images: Tensor) -> FeatureMaps:
        middle = self.smooth(F.pixel_shuffle(self.spread(coarse), 2))
        edges = self.stem(F.interpolate(images, [8 * side for side in coarse.shape[2:]], mode="bilinear"))
        return [self.refine(torch.cat([resize_like(middle, edges), edges], 1)), middle]
