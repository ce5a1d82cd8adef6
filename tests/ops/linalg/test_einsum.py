"""`einsum`, with one and two ragged dims."""

import pytest
import torch

import njt
from tests.support import assert_per_sequence, assert_same
from tests.support.products import operand

pytestmark = pytest.mark.usefixtures("strict_and_seeded")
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
    assert_per_sequence(call, *(operands[at] for at in batched), parameters=shared)


@pytest.mark.parametrize("equation", ["bid,bie->de", "bid,bie->dbe", "bid,bde->e", "bid,bjd->"])
def test_einsum_sums_or_moves_the_batch_dim_of_a_dense_result(equation):
    operands = [operand(labels) for labels in equation.partition("->")[0].split(",")]
    padded = [x.to_padded_tensor(0) if isinstance(x, njt.JaggedTensor) else x for x in operands]
    assert_same([(torch.einsum(equation, *operands), torch.einsum(equation, *padded))], operands)


def test_einsum_takes_lists_of_numbers_and_an_implicit_output():
    x, w = operand("bid"), operand("de")
    assert_per_sequence(lambda x: torch.einsum(x, [..., 0], w, [0, 1]), x, parameters=[w])
    assert_per_sequence(lambda x: torch.einsum("bid,dz", [x, w]), x, parameters=[w])
