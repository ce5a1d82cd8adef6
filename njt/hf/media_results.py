"""Pads the results for clips or images to the shapes that the stock model gives.

Each sample's result lies at the start of its row, where the stock code's own masks expect it.
One with a frame for each frame of a clip lies where the caller's mask says.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.core.autograd.link import packed_values
from njt.core.construction import as_nested_tensor
from njt.core.tensor import JaggedTensor
from njt.hf.media import Media
from njt.hf.models import Arguments, Model, Output
from njt.kernels.common.streams import upload
from njt.vectorize import leaves_of, zipped

# A detector's encoder has a token for each cell of its feature maps, row by row, finest map first.
_OF_EACH_CELL = ("encoder_last_hidden_state", "encoder_hidden_states", "enc_outputs")
# With the second, the first takes a tensor of lengths and returns one. Moonshine's takes an int.
_COUNT_FRAMES = ("_get_feat_extract_output_lengths", "_get_feature_vector_attention_mask")
_STRIDES = (2, 4, 8, 16, 32, 64, 128)


def padded(model: Model, given: Arguments, media: Media, output: Output) -> Output:
    """`given` are the caller's own arguments."""
    sizes = media.sizes
    assert sizes is not None
    room = torch.tensor([given[media.name].shape[dim] for dim in media.dims], device="cpu")
    results = dict(output) if isinstance(output, Mapping) else {"": output}
    for name in results:
        if name.startswith(_OF_EACH_CELL) and len(media.dims) == 2:
            results[name] = zipped(lambda x: _on_grids(x, sizes, room), [results[name]])
    shapes = _stock_shapes(model, given, media, room, results)
    unpadded = dict(results)
    for name, value in results.items():
        # Layers that were dropped in training have no states, so there may be shapes to spare.
        own = iter(shapes.get(name, ()))
        results[name] = zipped(lambda x, own=own: _padded(x, own), [value])
    if "logits" in results and type(output["logits"]) is JaggedTensor:
        results["logits"] = _with_blanks(model, results["logits"], output["logits"])
    # A model with a method for the mask of its frames expects them at the start in any case.
    if len(media.dims) == 1 and not hasattr(model, _COUNT_FRAMES[1]):
        mask = given[media.mask_name].cpu() != 0  # type: ignore[index]
        for name in () if mask[:, 0].all() else results:
            results[name] = zipped(functools.partial(_under, mask), [results[name], unpadded[name]])
    if not isinstance(output, Mapping):
        return results[""]
    for name, value in results.items():
        output[name] = value  # type: ignore[index]
    return output


def _padded(x: Output, shapes: Iterator[Sequence[int]]) -> Output:
    if not isinstance(x, Tensor):
        return x
    dense = x.to_padded_tensor(0) if isinstance(x, JaggedTensor) else x
    missing = [max(size - own, 0) for size, own in zip(next(shapes, ()), dense.shape)]
    if not any(missing) or len(missing) != dense.ndim:
        return dense
    return F.pad(dense, [n for size in reversed(missing) for n in (0, size)])


def _under(mask: Tensor, dense: Output, jagged: Output) -> Output:
    """Moves the frames of clips that were padded on the left back to their columns."""
    if not isinstance(jagged, JaggedTensor) or len(jagged._layout.dims) != 1:
        return dense
    (dim,) = jagged._layout.dims
    if dense.shape[dim] != mask.shape[1] or not jagged.lengths(dim).cpu().equal(mask.sum(1)):
        return dense
    starts = mask.int().argmax(1).tolist()
    return torch.stack([row.roll(start, dim - 1) for row, start in zip(dense, starts)])


def _with_blanks(model: Model, logits: Tensor, jagged: JaggedTensor) -> Tensor:
    """So that CTC decodes the padding to nothing. Among zeros, the first class wins anyway."""
    blank = getattr(model.config, "pad_token_id", None)
    if not blank or not any(kind.__name__.endswith("ForCTC") for kind in type(model).__mro__):
        return logits
    frames = torch.arange(logits.shape[1], device=logits.device)
    is_blank = torch.arange(logits.shape[2], device=logits.device) == blank
    return logits.masked_fill((frames >= jagged.lengths()[:, None])[..., None] & is_blank, 1)


def _stock_shapes(
    model: Model, given: Arguments, media: Media, room: Tensor, results: Arguments
) -> dict[str, list[Sequence[int]]]:
    """Where padding to the longest result is not enough: if no sample fills its row."""
    assert media.sizes is not None
    least, most = media.sizes.aminmax(dim=0)
    found = {name: leaves_of(value) for name, value in results.items()}
    jagged = [x for leaves in found.values() for x in leaves if isinstance(x, JaggedTensor)]
    hides_a_length = ((least == most) & (most < room)).any()  # equal results may come back dense
    if most.equal(room) or not (jagged or hides_a_length):
        return {}
    if jagged and all(hasattr(model, name) for name in _COUNT_FRAMES) and len(room) == 1:
        frames = model._get_feat_extract_output_lengths(torch.cat([room, media.sizes[:, 0]])).long()
        if all(x._layout.dims == (1,) and x.lengths().cpu().equal(frames[1:]) for x in jagged):
            return {
                name: [(0, int(frames[0]), *x.shape[2:]) for x in leaves]
                for name, leaves in found.items()
                if all(isinstance(x, JaggedTensor) for x in leaves)
            }
    output = _on_one_whole_row(model, given, media)
    return {
        name: [x.shape for x in leaves_of(value) if isinstance(x, Tensor)]
        for name, value in (output if isinstance(output, Mapping) else {"": output}).items()
    }


def _on_one_whole_row(model: Model, given: Arguments, media: Media) -> Output:
    row = {
        name: x[:1] if isinstance(x, Tensor) and x.ndim else x
        for name, x in given.items()
        if name != "labels"
    }
    assert media.mask_name is not None
    row[media.mask_name] = torch.ones_like(row[media.mask_name])
    if media.other is not None and media.other.mask_name is not None:
        row[media.other.mask_name] = torch.ones_like(row[media.other.mask_name])
    with torch.no_grad(), _in_evaluation(model):
        return model.njt_stock_forward(**row)


@contextlib.contextmanager
def _in_evaluation(model: Model) -> Iterator[None]:
    training = [part for part in model.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


def _on_grids(x: Output, sizes: Tensor, room: Tensor) -> Output:
    """Puts each token at its cell of the padded maps, if the strides of those can be told."""
    if not isinstance(x, Tensor) or x.ndim != 3 or len(x) != len(sizes):
        return x
    batch = x if isinstance(x, JaggedTensor) else as_nested_tensor(x)
    if batch._layout.dims != (1,):
        return x
    counts, sizes = batch._layout.ragged.host_lengths, torch.cat([room[None], sizes])
    runs = itertools.combinations(range(len(_STRIDES) + 1), 2)
    for (first, end), rounds_up in itertools.product(runs, (True, False)):
        maps = [(sizes + (step - 1) * rounds_up) // step for step in _STRIDES[first:end]]
        if sum(sides[1:].prod(1) for sides in maps).equal(counts):  # type: ignore[union-attr]
            is_real = torch.cat([_cells_within(sides[1:], *sides[0].tolist()) for sides in maps], 1)
            places = upload(is_real.flatten().nonzero().flatten(), x.device)
            rows = packed_values(batch)[0]
            slots = rows.new_zeros(is_real.numel(), rows.shape[1])
            return slots.index_copy(0, places, rows).unflatten(0, is_real.shape)
    return x


def _cells_within(sides: Tensor, height: int, width: int) -> Tensor:
    rows = torch.arange(height, device="cpu") < sides[:, :1]
    columns = torch.arange(width, device="cpu") < sides[:, 1:]
    return (rows[:, :, None] & columns[:, None, :]).flatten(1)
