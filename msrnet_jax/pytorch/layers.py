"""Layers shared by the PyTorch reference models. All tensors are NCHW."""

from collections import OrderedDict

import torch.nn.functional as F
from torch import Tensor, nn

FeatureMaps = list[Tensor]
NetworkOutputs = tuple[FeatureMaps, FeatureMaps, FeatureMaps, FeatureMaps]
"""The backbone's, fused and decoded feature maps, and the logits of each head: the fields of `Outputs`, as NCHW."""


def make_conv_norm(
    in_features: int, out_features: int, kernel_size: int, dilation: int = 1, relu: bool = True, stride: int = 1
) -> nn.Module:
    """Return a convolution without bias, followed by BatchNorm and, if `relu` is true, a ReLU."""
    padding = kernel_size // 2 * dilation
    conv = nn.Conv2d(in_features, out_features, kernel_size, stride, padding=padding, dilation=dilation, bias=False)
    activation = nn.ReLU(inplace=True) if relu else nn.Identity()
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(out_features), relu=activation))


def resize_like(x: Tensor, target: Tensor, align_corners: bool = False) -> Tensor:
    """Resize `x` bilinearly to the height and width of `target`."""
    return F.interpolate(x, target.shape[2:], mode="bilinear", align_corners=align_corners)
