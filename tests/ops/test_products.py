import pytest
import torch
import torch.nn.functional as F

import njt
from tests.ops.each_sequence import assert_same, batch, check, dense, largest_tensor

LENGTHS = {"i": (3, 0, 5, 1), "j": (2, 4, 0, 3), "k": (1, 2, 3, 2)}
SIZES = {"b": 4, "d": 3, "e": 2, "h": 2, "g": 3, "u": 1}


@pytest.fixture(autouse=True)
def packed_and_seeded():
    torch.manual_seed(0)
    with njt.strict():
        yield


def operand(labels):
    """Ragged in i, j and k."""
    ragged = [label for label in labels if label in LENGTHS]
    if not ragged:
        return dense(*(SIZES[label] for label in labels))
    parts = [
        batch([None if at == own else SIZES.get(at, 1) for at in labels[1:]], LENGTHS[own])
        for own in ragged
    ]
    x = parts[0] if len(parts) == 1 else (parts[0] * parts[1]).sin()
    return x.detach().requires_grad_()


EQUATIONS = """
    bid,de->bie de,bid->bei bid,bde->bie bihd,bde->bihe bihd,bhde->bhie bid,be->bide bid,d->bi
    bid,bie->bde bihd,bihe->bhde bihd,bihe->bde bid,bid->b bid,bie->bide bide,bie->bid
    bid,bjd->bij bid,bjd->bji bihd,bjd->bhij bihd,bjgd->bhgij bi,bj->bij bid,bjd->bi bid,bjd->bijd
    bij,bjd->bid bij,bid->bjd bhij,bjd->bihd bijd,bjd->bi bijd,bjd->bij bijd,bide->bije
    bijd,bjde->bjie bij,bij->bi bij,bij->bj bijd,bjie->bde bijd,bijd->bij bijd,de->bije
    bijd,bde->bije bij,bj->bij bij->bji bij->bj bidd->bi bidd,de->bie bid,bie,bde->bi
    bid,bjd,bje->bie de,hg,bid,bih->bieg bi,bj,bij->b biu,bu->bi bid,bu->bidu
""".split()


@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum_matches_dense(equation):
    subscripts = equation.partition("->")[0].split(",")
    operands = [operand(labels) for labels in subscripts]
    batched = [at for at, labels in enumerate(subscripts) if "b" in labels]

    def call(*batches):
        given = dict(zip(batched, batches))
        return torch.einsum(equation, *(given.get(at, x) for at, x in enumerate(operands)))

    shared = [x for at, x in enumerate(operands) if at not in batched]
    check(call, *(operands[at] for at in batched), parameters=shared)


@pytest.mark.parametrize("equation", ["bid,bie->de", "bid,bie->dbe", "bid,bde->e", "bid,bjd->"])
def test_einsum_sums_or_moves_the_batch_dim_of_a_dense_result(equation):
    operands = [operand(labels) for labels in equation.partition("->")[0].split(",")]
    padded = [x.to_padded_tensor(0) if isinstance(x, njt.JaggedTensor) else x for x in operands]
    assert_same([(torch.einsum(equation, *operands), torch.einsum(equation, *padded))], operands)


def test_einsum_takes_lists_of_numbers_and_an_implicit_output():
    x, w = operand("bid"), operand("de")
    check(lambda x: torch.einsum(x, [..., 0], w, [0, 1]), x, parameters=[w])
    check(lambda x: torch.einsum("bid,dz", [x, w]), x, parameters=[w])


def test_two_batches_of_blocks_multiply_per_sequence():
    p, q = operand("bij"), operand("bjk")
    with pytest.raises(RuntimeError, match="strict"):
        p @ q


def test_tensordot_and_inner_contract_features():
    x, w = operand("bihd"), operand("hde")
    check(lambda x: torch.tensordot(x, w), x, parameters=[w])
    check(lambda x: torch.tensordot(x, w, ([3], [1])), x, parameters=[w])
    check(lambda x: torch.inner(x, w[..., 0]), x, parameters=[w])


@pytest.mark.parametrize("p", [0, 1, 2, 3, float("inf")])
@pytest.mark.parametrize("width", [3, 12])
def test_cdist_matches_dense(p, width):
    x, y = batch((None, width), LENGTHS["i"]), batch((None, width), LENGTHS["j"])
    centres = dense(5, width)
    check(lambda x, y: torch.cdist(x, y, p), x, y)
    check(lambda x: torch.cdist(x, centres, p), x, parameters=[centres])
    check(lambda x, y: torch.cdist(y, x, p), x, dense(4, 2, width))


def test_cdist_of_a_point_to_itself_is_tiny_with_a_finite_gradient():
    x = batch((None, 32), (4, 2), torch.float32)
    check(lambda x: torch.cdist(x, x), x, atol=1e-5, rtol=1e-5)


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
    x = batch((None, 32), (2000, *[3] * 20), torch.float32)
    w = dense(21, 32, 32, dtype=torch.float32)

    def products():
        (x @ w).sum().backward()
        (x.mT @ x).sum().backward()
        torch.einsum("bid,bie,bde->bi", x, x, w).sum().backward()

    assert largest_tensor(products) <= 2060 * 32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x @ dense(4, 2), "shapes cannot be multiplied"),
        (lambda x: x @ dense(4, 1, 2), "sizes 3 and 1"),
        (lambda x: x @ dense(3, 3, 2), "sizes 4 and 3"),
        (lambda x: x.mT @ dense(9, 2), "only be contracted with another ragged dim"),
        (lambda x: x.mT @ operand("bjd"), "sequence 0 has length 3 in one batch and 2"),
        (lambda x: x @ dense(5, 4, 3, 2), "batch dim must come"),
        (lambda x: x @ dense(4, 3, 2).float(), "expected one dtype"),
        (lambda x: torch.bmm(x, dense(1, 3, 2)), "batch sizes 4 and 1"),
        (lambda x: torch.einsum("bid->ibd", x), "batch dim first"),
        (lambda x: torch.einsum("bid,cjd->bcij", x, x), "must line up"),
        (lambda x: torch.einsum("bid,i->bd", x, dense(9)), "paired with one of size 9"),
        (lambda x: torch.einsum("bid,bjd,bkd->bijk", x, x, x), "more than two ragged"),
        (lambda x: torch.einsum("bi->b", x), "does not fit"),
        (lambda x: torch.cross(x, x), "give dim"),
    ],
)
def test_bad_products_are_refused(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(operand("bid"))
