"""The wording of the database's error samples. `EXPECTTEST_ACCEPT=1 pytest` rewrites it."""
# ruff: noqa: E501

import re
from itertools import count

from expecttest import assert_expected_inline

from opinfo import OPS
from opinfo.trial import Trial


def messages(*names):
    """One line for each error sample of these ops, with ragged sizes numbered from 1."""
    lines = []
    for op in (next(op for op in OPS if op.name == name) for name in names):
        for sample in op.samples():
            if sample.error is not None and sample.name.startswith("[packed]"):
                error = Trial(op, op.variants[0], sample, "errors").check_error()
                lines.append(renumbered(f"{type(error).__name__}: {error}"))
    return "\n".join(lines)


def renumbered(text):
    numbers, seen = count(1), {}
    for size in dict.fromkeys(re.findall(r"\bj\d+\b", text)):
        seen[size] = f"j{next(numbers)}"
    return re.sub(r"\bj\d+\b", lambda match: seen[match[0]], text)


def test_operands_that_do_not_broadcast():
    assert_expected_inline(
        messages("add"),
        """\
RuntimeError: torch.add(jagged[4, j1, 6], jagged[4, j2, 6]): the lengths differ: sequence 1 has length 1 in one batch and 2 in the other
RuntimeError: torch.add(jagged[4, j1, 6], dense[13, 6]): dim 1 is ragged, so only size 1 broadcasts to it, got 13
RuntimeError: torch.add(jagged[4, j1, 6], dense[4, 7, 6]): dim 1 is ragged, so only size 1 broadcasts to it, got 7
RuntimeError: torch.add(jagged[4, j1, 6], dense[5, 1, 6]): dim 0 of a dense operand must have size 1 or 4, got 5
RuntimeError: torch.add(jagged[4, j1, 6], jagged[4, j1, 5]): The size of tensor a (6) must match the size of tensor b (5) at non-singleton dimension 2
RuntimeError: torch.add(jagged[4, j1, 6], jagged[2, j2, 6]): the batches hold 4 and 2 sequences""",
    )


def test_reductions_and_scans_over_the_wrong_dim():
    assert_expected_inline(
        messages("sum", "softmax"),
        """\
RuntimeError: torch.sum(jagged[4, j1, 6], dim=0): the batch dim can only be reduced together with the ragged dim, because the sequences do not line up
IndexError: torch.sum(jagged[4, j1, 6], dim=3): dim 3 is out of range: expected one from -3 to 2
RuntimeError: torch.sum(jagged[4, j1, 6], dim=(0, 2)): the batch dim can only be reduced together with the ragged dim, because the sequences do not line up
RuntimeError: F.softmax(jagged[4, j1, 6], dim=0, _stacklevel=3, dtype=None): this op cannot run along the batch dim: the sequences do not line up""",
    )


def test_sequences_that_are_too_short():
    assert_expected_inline(
        messages("topk", "narrow", "gather", "conv1d"),
        """\
RuntimeError: torch.topk(jagged[4, j1, 6], 2, 1): each sequence needs at least k elements, but sequence 1 has length 1
RuntimeError: torch.narrow(jagged[4, j1, 6], 1, 1, 2): each sequence needs 3 elements in dim 1, but sequence 1 has length 1
IndexError: torch.gather(jagged[4, j1, 6], 1, jagged[4, j2, 6]): index 1 is out of range for sequence 1: dim 1 has size 1
RuntimeError: torch.conv1d(jagged[3, 4, j1], dense[5, 4, 3]): the kernel needs a length of at least 3, but sequence 1 has length 2""",
    )


def test_shapes_that_do_not_fit():
    assert_expected_inline(
        messages("view", "permute", "cat"),
        """\
RuntimeError: Tensor.view(jagged[4, j1, 6], (4, j1, 5)): the shape has a different number of elements
RuntimeError: Tensor.view(jagged[4, j1, 6], (2, -1, 6)): the batch size cannot change; to merge it away, start the shape with -1
RuntimeError: torch.permute(jagged[4, j1, 6], (1, 0, 2)): the batch dim must stay first
RuntimeError: torch.cat([jagged[4, j1, 6], jagged[4, j2, 6]], 2): the lengths differ: sequence 1 has length 1 in one batch and 2 in the other
RuntimeError: torch.cat([jagged[4, j1, 6], jagged[2, j2, 6]], 1): the parts must have the same batch size
RuntimeError: torch.cat([jagged[4, j1, 6], jagged[4, j2, 5]], 1): Sizes of tensors must match except in dimension 1. Expected size 6 but got size 5 for tensor number 1 in the list.""",
    )


def test_products_that_do_not_contract():
    assert_expected_inline(
        messages("bmm", "linear").replace(": mm: ", ": "),  # a prefix in newer torch
        """\
RuntimeError: torch.bmm(jagged[4, 3, j1], jagged[4, j2, 5]): the lengths differ: sequence 1 has length 1 in one batch and 2 in the other
RuntimeError: torch.bmm(jagged[4, j1, 6], dense[4, 5, 3]): cannot contract dims of sizes 6 and 5
RuntimeError: torch.bmm(jagged[4, 3, j1], dense[4, 13, 3]): a ragged dim can only be contracted with another ragged dim
RuntimeError: F.linear(jagged[4, j1, 6], dense[3, 5]): mat1 and mat2 shapes cannot be multiplied (13x6 and 5x3)
RuntimeError: F.linear(jagged[4, 6, j1], dense[3, 13]): the last dim holds the features, so it cannot be ragged""",
    )


def test_losses_and_attention_on_unequal_batches():
    assert_expected_inline(
        messages("cross_entropy", "scaled_dot_product_attention"),
        """\
RuntimeError: F.cross_entropy(jagged[4, 5, j1], jagged[4, j2], weight=None, size_average=None, ignore_index=-100, reduce=None, reduction='mean', label_smoothing=0.0): the lengths differ: sequence 1 has length 1 in one batch and 2 in the other
RuntimeError: F.cross_entropy(jagged[4, j1, 5], jagged[4, j2], weight=None, size_average=None, ignore_index=-100, reduce=None, reduction='mean', label_smoothing=0.0): dim 1 holds the classes, as in a dense batch. For one label per token, pass logits.transpose(1, 2)
RuntimeError: F.scaled_dot_product_attention(jagged[4, 2, j1, 4], jagged[4, 2, j2, 4], jagged[4, 2, j3, 4]): the lengths differ: sequence 1 has length 1 in one batch and 2 in the other
RuntimeError: F.scaled_dot_product_attention(jagged[4, 6, j1, 4], jagged[4, 2, j1, 4], jagged[4, 2, j1, 4]): the heads of query, key and value do not fit together. For grouped-query attention, pass enable_gqa=True""",
    )
