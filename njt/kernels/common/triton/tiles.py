"""Tile shapes. Nothing is tuned at run time."""

from functools import cache
from typing import NamedTuple

# The mean length from which a batch takes the tiles made for long sequences.
TALL = 256


class RowTile(NamedTuple):
    rows: int
    spans: int
    cols: int
    warps: int
    chunk: int  # A multiple of `rows`.


class JoinTile(NamedTuple):
    rows: int
    cols: int
    warps: int
    slots: int  # How many slots one program looks at.


class ProductTile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int


# By the bytes in a row: narrow below 32, slim below 128, medium below 512, and then wide.
# Here `cols` is in bytes too.
_ROW_TILES = {
    ("reduce", "narrow"): RowTile(16, 16, 16, 4, 128),
    ("reduce", "slim"): RowTile(16, 4, 32, 1, 128),
    ("reduce", "medium"): RowTile(8, 4, 128, 1, 128),
    ("reduce", "wide"): RowTile(8, 1, 512, 1, 128),
    ("reduce", "tall"): RowTile(256, 1, 128, 8, 1024),
    ("spread", "narrow"): RowTile(16, 16, 16, 4, 128),
    ("spread", "slim"): RowTile(16, 4, 32, 1, 128),
    ("spread", "medium"): RowTile(32, 1, 128, 1, 256),
    ("spread", "wide"): RowTile(32, 1, 128, 1, 256),
    ("spread", "tall"): RowTile(256, 1, 128, 8, 1024),
    ("scan", "narrow"): RowTile(16, 16, 16, 4, 128),
    ("scan", "slim"): RowTile(16, 4, 32, 1, 128),
    ("scan", "medium"): RowTile(8, 4, 128, 1, 128),
    ("scan", "wide"): RowTile(8, 1, 512, 1, 128),
    ("scan", "tall"): RowTile(32, 1, 128, 1, 512),
    ("copy", "narrow"): RowTile(16, 16, 16, 4, 128),
    ("copy", "slim"): RowTile(16, 4, 32, 1, 128),
    ("copy", "medium"): RowTile(8, 4, 128, 1, 128),
    ("copy", "wide"): RowTile(8, 1, 512, 1, 128),
    ("copy", "tall"): RowTile(8, 1, 512, 1, 128),
}
_JOIN_TILES = {
    "fold": JoinTile(256, 16, 4, 8),
    "scan": JoinTile(256, 16, 4, 8),
    "contract": JoinTile(16, 256, 4, 8),
}
_PRODUCT_TILES = {
    ("matmul", "small"): ProductTile(64, 128, 64, 4, 3),
    ("matmul", "large"): ProductTile(128, 256, 64, 8, 3),
    ("contract", "small"): ProductTile(128, 128, 32, 4, 4),
    ("contract", "large"): ProductTile(128, 256, 64, 8, 3),
    ("pair_product", "small"): ProductTile(64, 64, 64, 4, 3),
    ("pair_apply", "small"): ProductTile(64, 64, 64, 4, 3),
}


def _covering(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


@cache
def for_rows(kind: str, width: int, itemsize: int, tall: bool) -> RowTile:
    itemsize = max(itemsize, 2)  # Single bytes would make tiles too large for the registers.
    size = _covering(width) * itemsize
    form = "narrow" if size < 32 else "slim" if size < 128 else "medium" if size < 512 else "wide"
    if tall and size >= _ROW_TILES[kind, "tall"].cols:
        form = "tall"
    tile = _ROW_TILES[kind, form]
    return tile._replace(cols=min(size, tile.cols) // itemsize)


@cache
def for_joins(kind: str, width: int) -> JoinTile:
    tile = _JOIN_TILES[kind]
    cols = min(_covering(width), tile.cols)
    return tile._replace(rows=min(tile.rows * tile.cols // cols, 1024), cols=cols)


@cache
def for_padding(width: int, itemsize: int) -> tuple[int, int, int]:
    """Rows, columns and warps."""
    cols = min(_covering(width), 512 // itemsize)
    return min(512, 8192 // itemsize // cols), cols, 4


@cache
def for_products(kind: str, m: int | None, n: int | None, itemsize: int, tall: bool) -> ProductTile:
    """For results of `m` by `n`, where None is a ragged size."""
    m, n = m or 256, n or 256
    tile = _PRODUCT_TILES[kind, "large" if tall and min(m, n) >= 256 else "small"]
    if itemsize > 2:
        tile = ProductTile(64, 64, 16, 4, 3)
    return tile._replace(m=min(tile.m, _covering(max(m, 64))), n=min(tile.n, _covering(max(n, 16))))
