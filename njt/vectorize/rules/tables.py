"""What is known of ops by name: which dims of its input each one works on."""

from njt.ops.common.dim_arguments import DIM_ARGUMENTS
from njt.vectorize.call import CONVERSIONS, Argument, Call
from njt.vectorize.containers import leaves

LIKES = "zeros_like ones_like empty_like full_like rand_like randn_like randint_like"

# These treat all dims alike, but for so many of the last.
LAST_DIMS = {
    name: count
    for names, count in {
        " ".join(CONVERSIONS): 0,
        LIKES: 0,
        "embedding one_hot view_as_real real imag conj isin bucketize alias": 0,
        "resolve_conj resolve_neg": 0,
        "linear view_as_complex layer_norm rms_norm pad diag_embed": 1,
        "linear_dynamic linear_dynamic_fp16 linear_relu_dynamic": 1,
        "triu tril triu_ tril_ inverse det logdet slogdet pinverse matrix_exp matrix_power": 2,
        "linalg_svd linalg_svdvals linalg_qr linalg_pinv linalg_inv linalg_det linalg_slogdet": 2,
        "linalg_cholesky linalg_eigh linalg_eigvalsh linalg_matrix_exp linalg_matrix_power": 2,
    }.items()
    for name in names.split()
}

# Dim 0 of these is a batch dim: the fewest dims for which it is, and how many arguments have it.
LAYERS = {
    name: place
    for names, place in {
        "group_norm batch_norm prelu multinomial embedding_bag stft": (2, 1),
        "instance_norm interpolate local_response_norm channel_shuffle istft": (3, 1),
        "dropout1d affine_grid fold": (3, 1),
        "dropout2d pixel_shuffle pixel_unshuffle im2col": (4, 1),
        "bilinear pairwise_distance gru_cell rnn_tanh_cell rnn_relu_cell searchsorted": (2, 2),
        "lstm_cell": (2, 3),
        "grid_sample": (4, 2),
    }.items()
    for name in names.split()
}
for _dims in 1, 2, 3:
    LAYERS |= dict.fromkeys([f"conv{_dims}d", f"conv_transpose{_dims}d"], (_dims + 2, 1))
    for _kind in "avg", "max", "lp", "adaptive_avg", "adaptive_max":
        _names = f"{_kind}_pool{_dims}d", f"{_kind}_pool{_dims}d_with_indices"
        LAYERS |= dict.fromkeys(_names, (_dims + 1, 1))


def dims_argument(call: Call) -> tuple[int | str, Argument]:
    """The position or keyword of the dims that an op of `DIM_ARGUMENTS` works along, and those."""
    at, keyword, default = DIM_ARGUMENTS[call.name]
    if call.name == "flip" and len(call.args) > 2:
        return at, call.args[1:]
    if at < len(call.args) and type(call.args[at]) is not bool:
        return at, call.args[at]
    keyword = "axis" if "axis" in call.kwargs else keyword
    return keyword, call.kwargs.get(keyword, default)


def works_along(call: Call, dim: int, ndim: int) -> bool:
    dims = leaves([dims_argument(call)[1]])
    return not dims or any(each is None or each in (dim, dim - ndim) for each in dims)
