"""Where each op takes the dims that it works along."""

from typing import NamedTuple


class DimArgument(NamedTuple):
    position: int
    keyword: str = "dim"
    default: int | None = None  # None for all dims, or for no default


REDUCTIONS = frozenset(
    """
    sum mean prod nansum nanmean count_nonzero any all amax amin aminmax max min argmax argmin
    logsumexp special_logsumexp var std var_mean std_mean median nanmedian norm linalg_vector_norm
    linalg_norm quantile nanquantile _is_all_true _is_any_true
    """.split()
)

_PLACES = {
    " ".join(REDUCTIONS): DimArgument(1),
    "norm linalg_vector_norm linalg_norm quantile nanquantile": DimArgument(2),
    "repeat_interleave take_along_dim": DimArgument(2),
    "unsqueeze squeeze select narrow unflatten gather index_select": DimArgument(1),
    "scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_": DimArgument(1),
    "index_fill index_fill_ index_add index_add_ index_copy index_copy_": DimArgument(1),
    "cumsum cumprod cumsum_ cumprod_ logcumsumexp cummax cummin": DimArgument(1),
    "softmax log_softmax softmin special_softmax special_log_softmax": DimArgument(1),
    "cat concat concatenate stack unbind": DimArgument(1, default=0),
    "chunk split split_with_sizes tensor_split unsafe_chunk": DimArgument(2, default=0),
    "sort argsort mode glu": DimArgument(1, default=-1),
    "topk kthvalue diff linalg_vecdot linalg_cross": DimArgument(2, default=-1),
    "fft_fft fft_ifft fft_rfft fft_irfft fft_hfft fft_ihfft": DimArgument(2, default=-1),
    "gumbel_softmax": DimArgument(4, default=-1),
    "normalize cosine_similarity": DimArgument(2, default=1),
    "unfold": DimArgument(1, "dimension"),
    "flip": DimArgument(1, "dims"),
    "roll": DimArgument(2, "dims"),
}
DIM_ARGUMENTS = {name: place for names, place in _PLACES.items() for name in names.split()}
