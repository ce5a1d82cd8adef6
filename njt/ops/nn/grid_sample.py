"""`F.grid_sample`."""

from torch import Tensor

from njt.core.rules import Op, rule
from njt.core.tensor import JaggedTensor
from njt.ops.common.windows.grid_sampling import sample_at_points


@rule("F.grid_sample")
def _grid_sample(
    op: Op,
    x: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    if x.ndim != 4 or grid.ndim != 4:
        raise NotImplementedError("expected (B, C, H, W) and (B, h, w, 2): volumes are not served")
    for operand, dim in (x, 1), (grid, 3):
        if isinstance(operand, JaggedTensor) and dim in operand._layout.dims:
            raise RuntimeError("the channels, and the last dim of grid, must be regular")
    images, points = x.unsqueeze(1), grid.unsqueeze(1)
    return sample_at_points(images, points, mode, padding_mode, bool(align_corners)).squeeze(1)
