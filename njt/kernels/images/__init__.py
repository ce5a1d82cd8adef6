"""Convolution and max pooling on packed images."""

from njt.kernels.images.cpu import suits_the_kernels
from njt.kernels.images.ops import image_conv, image_max_pool

__all__ = ["image_conv", "image_max_pool", "suits_the_kernels"]
