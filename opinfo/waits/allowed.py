"""The waits that njt cannot avoid. A test holds docs/waits.md to these tables."""

import re
from dataclasses import dataclass

from ..entry import Op


@dataclass(frozen=True)
class Allowed:
    calls: str  # for the page, with `why`
    why: str
    ops: str  # the entries or families that may wait, between semicolons
    place: str  # a pattern for the function of njt that waits, as `module.function`

    @property
    def names(self) -> list[str]:
        return [name.strip() for name in self.ops.split(";")]

    def covers(self, op: Op, wait: str) -> bool:
        return bool({op.name, op.family} & set(self.names) and re.search(self.place, wait))

    @property
    def row(self) -> str:
        return f"| {self.calls} | {self.why} |"


ALWAYS = [
    Allowed(
        "`x[index]`, `index_select` and the other ops that take or assign whole sequences, by an "
        "index or mask on the device",
        "The size of the result depends on it. A list or a CPU tensor costs no wait",
        "x[i]; index_select",
        r"indices\.whole_sequences",
    ),
    Allowed(
        "`masked_select`, and `masked_scatter` from a jagged source",
        "They count the mask in each sequence, and then find its elements",
        "masked_select; masked_scatter",
        r"masked_select\._masked_",
    ),
    Allowed(
        "`njt.compress` and `njt.group_by`",
        "The new lengths depend on the data. They are read once, and the host keeps them",
        "njt.compress; njt.group_by",
        r"readable.*grouping\.",
    ),
    Allowed(
        "`njt.narrow` of a jagged batch, with bounds on the device or with `max_seqlen`",
        "The size of the result depends on them, and they are checked against the lengths",
        "njt.narrow",
        r"dense\._windows_of_jagged",
    ),
    Allowed(
        "`nonzero`, `tolist`, and a `TransformerEncoder`'s check of its padding mask",
        "As in dense PyTorch",
        "nonzero; tolist; _nested_tensor_from_mask_left_aligned",
        r"\._nonzero|\._tolist|fast_paths\.",
    ),
    Allowed(
        "`ctc_loss`, with lengths on the device",
        "As in dense PyTorch, it needs them on the host",
        "ctc_loss",
        r"at ctc_loss\.",
    ),
]

# What `njt.vectorize` adds. tests/waits/sweep.py holds programs to these, so they name no entries.
IN_A_SCOPE = [
    Allowed(
        "`table[:T, :T]` of a tensor on the device, as in GPT-Neo",
        "Twice at each slice, to learn whether it is a causal mask or a window",
        "",
        r"at masks\._slice_of_a_table",
    ),
    Allowed(
        "A bool mask of keys that is expanded to all pairs, or applied to scores",
        "To learn whether it hides any key",
        "",
        r"at masks\.found_constant",
    ),
    Allowed(
        "A bias for each key that is added to written-out scores, as in BLOOM and MPT",
        "The same",
        "",
        r"at scores\._biased",
    ),
    Allowed(
        "`x[rows, ...]`, where `rows` is on the device and does not come from `torch.arange(B)`",
        "To check that each sequence takes its own row",
        "",
        r"at indexing\._own_rows",
    ),
    Allowed(
        "Tokens that are picked for experts by an index, and written back",
        "To check that each token returns to its sequence",
        "",
        r"at routing\._holds",
    ),
    Allowed(
        "A question about device data, such as `if mask.any()`, or a size that is read from it",
        "As in dense PyTorch",
        "",
        r"questions\._as_python|length\.read_numbers",
    ),
    Allowed(
        "Your code's own waits, with `split=True`",
        "They come once for each group of sequences",
        "",
        r"at (dispatch\._on_shared_tensors|whole_batch\.on_the_whole_batch) .*split\._in_scopes",
    ),
]

# The first read of a batch's own offsets, which the host then keeps.
_ONCE = r"ragged\.host_offsets.*"

WITH_MAX_SEQLEN = [
    Allowed(
        "Slices and splits of the batch dim or the ragged dim, `diff` and `trapezoid`",
        "The new total depends on each length",
        "x[:, ...]; x[i]; x[:, ...] = v; x[i] = v; writing through a view; narrow; slice; "
        "slice_scatter; shapes.split; calculus; slices and reshapes",
        _ONCE + r"(slices|split)\.",
    ),
    Allowed(
        "Strided convolution, pooling and `unfold`, `stft`, `interpolate` by a factor, and "
        "`diagonal`",
        "The same",
        "nn.conv; nn.pooling; stock modules in sequence; unfold; nn.fold; stft; nn.upsampling; "
        "linalg.diagonal",
        _ONCE + r"ragged\.map_lengths",
    ),
    Allowed(
        "Picking or repeating whole sequences by any index",
        "The same",
        "x[i]; x[i] = v; index_select; repeat_interleave",
        r"from_offsets.*layout_of_sequences",
    ),
    Allowed(
        "A result with two ragged dims, such as `q @ k.mT`, `cdist` or attention weights",
        "Its size is a sum over the lengths",
        "linalg.matmul; linalg.einsum; linalg.cdist; linalg.diagonal; nn.MultiheadAttention; "
        "nn.fold",
        _ONCE + r"grid\.__init__",
    ),
    Allowed(
        "`x[i]`, `unbind`, iteration, and ops that run once per sequence",
        "Each sequence gets a shape of its own",
        "x[i]; x[i] = v; select; unbind; iter(x); fft; linalg.factorizations",
        _ONCE + r"sequences\.",
    ),
    Allowed(
        "`max_length`, `padding_mask`, and `to_padded_tensor` without `output_size`",
        "They give the true longest length",
        "max_length; padding_mask; to_padded_tensor",
        _ONCE + r"ragged\.max_length",
    ),
    Allowed(
        "Comparing the shapes of two batches, as `torch.equal` does",
        "The answer is a Python value",
        "is_same_size; equal; torch.testing.assert_close",
        _ONCE + r"ragged\.equals",
    ),
    Allowed(
        "Recurrent layers",
        "PyTorch's kernels take the steps from the host",
        "nn.rnn",
        _ONCE + r"rnn\.",
    ),
    Allowed(
        "`cpu()`",
        "It copies the offsets too",
        "cpu; to",
        r"ragged\.to < layout\.to",
    ),
    Allowed(
        "Products per sequence, `logcumsumexp`, `cumprod`, the gradient of `prod`, and attention "
        "that no varlen kernel takes",
        "PyTorch's dense op runs on groups of similar length. These ops read the lengths at each "
        "call",
        "attention; linalg.matmul; linalg.einsum; logcumsumexp; cumprod; prod; njt.reduce; "
        "attention within the sequences; attention on the math backend",
        r"host_lengths\.read_lengths",
    ),
]
