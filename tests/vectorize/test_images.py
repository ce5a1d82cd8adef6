"""What vision models do to images of several heights and widths, with no loop."""

import functools

import pytest
import torch
import torch.nn.functional as F

import njt
from tests.support.alone import assert_as_alone, is_served

# As many images as channels. In the second set the heights are equal.
SIDES = [[(8, 12), (16, 4), (12, 20)], [(8, 4), (8, 12), (8, 8)]]
TABLE = torch.linspace(-2, 2, 3 * 24 * 24).mul(40).sin().view(1, 3, 24, 24).requires_grad_()
IDIOMS = {}


def idiom(function):
    IDIOMS[function.__name__] = function
    return function


def images(sides):
    return [torch.randn(3, *each, requires_grad=True) for each in sides]


@idiom
def patches(x):
    B, C, H, W = x.shape
    return x.reshape(B, C, H // 4, 4, W // 4, 4).permute(0, 2, 4, 1, 3, 5).reshape(B, -1, C * 16)


@idiom
def patches_put_back(x):
    B, C, H, W = x.shape
    cut = patches(x).cumsum(1).view(B, H // 4, W // 4, C, 4, 4)
    return cut.permute(0, 3, 1, 4, 2, 5).reshape(B, C, H, W)


@idiom
def quadrants(x):
    B, C, H, W = x.shape
    parts = x.view(B, C, 2, H // 2, 2, W // 2).permute(0, 2, 4, 3, 5, 1).reshape(B * 4, -1, C)
    return parts.softmax(1).reshape(B, H, W, C)


@idiom
def sides_swapped_by_a_reshape(x):
    B, C, H, W = x.shape
    return x.reshape(B, W, H, C) + x.mT.reshape(B, W, C, H).mT


@idiom
def shifted_windows_with_a_mask(x, size=3):
    B, C, H, W = x.shape
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 0, -W % size, 0, -H % size)).roll((-1, -1), (1, 2))
    height, width = padded.shape[1:3]

    def windows_of(y):
        y = y.view(y.shape[0], height // size, size, width // size, size, y.shape[3])
        return y.transpose(2, 3).contiguous().view(-1, size * size, y.shape[5])

    regions = (torch.arange(height) >= height - 1)[:, None] * 2 + (torch.arange(width) >= width - 1)
    regions, tokens = windows_of(regions[None, :, :, None]), windows_of(padded)
    mask = (regions != regions.mT) * -100.0
    scores = (tokens @ tokens.mT).view(tokens.shape[0] // mask.shape[0], *mask.shape) + mask
    tokens = scores.view(-1, size * size, size * size).softmax(-1) @ tokens
    joined = tokens.view(-1, height // size, width // size, size, size, C).transpose(2, 3)
    return joined.reshape(B, height, width, C).roll((1, 1), (1, 2))[:, :H, :W]


@idiom
def table_cropped(x):
    return x + TABLE[:, :, : x.shape[2], : x.shape[3]]


@idiom
def table_tiled(x):
    H, W = x.shape[2:]
    return x + TABLE[..., :5, :3].tile(H // 5 + 1, W // 3 + 1)[:, :, :H, :W]


@idiom
def table_pooled(x):
    return x + F.adaptive_avg_pool2d(TABLE, x.shape[2:])


@idiom
def table_resized_along_one_dim(x):
    return x + F.interpolate(TABLE[:, :, 0], x.shape[3], mode="linear")[:, :, None]


@idiom
def table_sampled(x):
    return F.grid_sample(
        TABLE.expand(x.shape[0], -1, -1, -1), x[:, :2].permute(0, 2, 3, 1), align_corners=True
    )


@idiom
def mask_resized_with_the_batch_as_channels(x):
    return F.interpolate(x[:, 0][None], size=(x.shape[2] // 2, x.shape[3] // 4))[0]


@idiom
def heads_sampled_in_the_batch_dim(x):
    B, C, H, W = x.shape
    points = x.flatten(2)[..., None, None] * torch.tensor([0.5, -0.3])
    found = F.grid_sample(x.reshape(B * C, 1, H, W), points.flatten(0, 1), align_corners=False)
    return found.view(B, C, H, W)


@idiom
def folded(x):
    return F.fold(F.unfold(x, 3, padding=1, stride=2), x.shape[2:], 3, padding=1, stride=2)


def resized(x, **options):
    return x + F.interpolate(TABLE, x.shape[2:], **options)


def padded_to_a_multiple(x, mode):
    return F.pad(x, (1, -x.shape[3] % 3, -x.shape[2] % 3, -1), mode)


for _mode in "nearest", "bilinear", "bicubic":
    IDIOMS[f"table_resized_{_mode}"] = functools.partial(resized, mode=_mode)
IDIOMS["table_antialiased"] = functools.partial(resized, mode="bicubic", antialias=True)
for _mode in "constant", "reflect", "replicate":
    IDIOMS[f"padded_{_mode}"] = functools.partial(padded_to_a_multiple, mode=_mode)


@pytest.mark.parametrize("sides", SIDES, ids=["uneven", "one height"])
@pytest.mark.parametrize("name", IDIOMS)
def test_as_alone(name, sides):
    pictures = images(sides)
    assert_as_alone(IDIOMS[name], pictures, [*pictures, TABLE])


def test_a_write_to_a_view_with_new_sides_reaches_the_image():
    def function(x):
        B, C, H, W = x.shape
        image = x.clone()
        other = image.view(B, H, W * C)
        other[:, 0].mul_(2)
        image += 1
        return image + other.view(B, C, H, W)

    pictures = images(SIDES[0])
    assert_as_alone(function, pictures, pictures)


def test_a_write_to_patches_is_refused_where_it_might_reach_the_image():
    def function(x):
        image = x.permute(0, 2, 3, 1).contiguous()
        B, H, W, C = image.shape
        image.view(B, H // 4, 4, W // 4, 4, C).transpose(2, 3).contiguous().mul_(2)
        return image

    assert not is_served(function, images(SIDES[0]))


def test_patches_that_do_not_fit_name_the_image():
    with pytest.raises(RuntimeError, match="sequence 1"):
        njt.vectorize(patches)(njt.nested_tensor(images([(8, 4), (9, 8)])))
