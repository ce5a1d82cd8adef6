"""Matrix products: what they save, autocast, memory and errors."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_per_sequence, largest_tensor, random_batch, random_dense
from tests.support.products import operand

pytestmark = pytest.mark.usefixtures("strict_and_seeded")


def test_two_batches_of_blocks_multiply_per_sequence():
    p, q = operand("bij"), operand("bjk")
    with pytest.raises(RuntimeError, match="strict"):
        p @ q


def test_tensordot_and_inner_contract_features():
    x, w = operand("bihd"), operand("hde")
    assert_per_sequence(lambda x: torch.tensordot(x, w), x, parameters=[w])
    assert_per_sequence(lambda x: torch.tensordot(x, w, ([3], [1])), x, parameters=[w])
    assert_per_sequence(lambda x: torch.inner(x, w[..., 0]), x, parameters=[w])


PRODUCTS = {
    "shared matrix": ("bid", "de", torch.matmul),
    "linear": ("bid", "ed", F.linear),
    "matrix per sequence": ("bid", "bde", torch.bmm),
    "dense by jagged": ("bed", "bdi", torch.matmul),
    "over the ragged dim": ("bdi", "bie", torch.matmul),
    "per token": ("bihd", "bide", torch.matmul),
    "all pairs": ("bhid", "bhdj", torch.matmul),
    "weighted sum": ("bhij", "bhjd", torch.matmul),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("trained", [0, 1])
def test_an_operand_is_saved_only_for_the_gradient_of_the_other(name, trained):
    *subscripts, product = PRODUCTS[name]
    marks = 2.0, 3.0
    operands = [torch.full_like(operand(s).detach(), mark) for s, mark in zip(subscripts, marks)]
    operands[trained].requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        product(*operands)
    assert {t.max().item() for t in saved if t.is_floating_point()} == {marks[1 - trained]}


@pytest.mark.parametrize("name", PRODUCTS)
def test_autocast_narrows_products(name):
    *subscripts, product = PRODUCTS[name]
    a, b = (operand(labels).float().detach().requires_grad_() for labels in subscripts)
    with torch.autocast("cpu", torch.bfloat16):
        got = product(a, b)
        wanted = product(a[0][None], b[0][None] if "b" in subscripts[1] else b)
    torch.testing.assert_close(got[0], wanted[0])
    got.sum().backward()
    assert a.grad.dtype == b.grad.dtype == torch.float32


def test_no_product_gathers_a_matrix_per_token():
    x = random_batch((None, 32), (2000, *[3] * 20), torch.float32)
    w = random_dense(21, 32, 32, dtype=torch.float32)

    def products():
        (x @ w).sum().backward()
        (x.mT @ x).sum().backward()
        torch.einsum("bid,bie,bde->bi", x, x, w).sum().backward()

    assert largest_tensor(products) <= 2060 * 32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x @ random_dense(4, 2), "shapes cannot be multiplied"),
        (lambda x: x @ random_dense(4, 1, 2), "sizes 3 and 1"),
        (lambda x: x @ random_dense(3, 3, 2), "sizes 4 and 3"),
        (lambda x: x.mT @ random_dense(9, 2), "only be contracted with another ragged dim"),
        (lambda x: x.mT @ operand("bjd"), "sequence 0 has length 3 in one batch and 2"),
        (lambda x: x @ random_dense(5, 4, 3, 2), "batch dim must come"),
        (lambda x: x @ random_dense(4, 3, 2).float(), "expected one dtype"),
        (lambda x: torch.bmm(x, random_dense(1, 3, 2)), "batch sizes 4 and 1"),
        (lambda x: torch.einsum("bid->ibd", x), "batch dim first"),
        (lambda x: torch.einsum("bid,cjd->bcij", x, x), "must line up"),
        (lambda x: torch.einsum("bid,i->bd", x, random_dense(9)), "paired with one of size 9"),
        (lambda x: torch.einsum("bid,bjd,bkd->bijk", x, x, x), "more than two ragged"),
        (lambda x: torch.einsum("bi->b", x), "does not fit"),
        (lambda x: torch.cross(x, x), "give dim"),
    ],
)
def test_bad_products_are_refused(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(operand("bid"))
