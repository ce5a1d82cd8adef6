import collections
import os
import random
from unittest import mock

import pytest
import torch

import njt
from njt.core.structure.grid import Grid
from tests.support.alone import LENGTH_SETS, assert_as_alone, is_served
from tests.vectorize.idioms import (
    NAMES,
    RIGHT_OR_REFUSED,
    SERVED,
    STARTS,
    STEPS,
    TABLE,
    function_of,
)
from tests.vectorize.programs import tally


@pytest.mark.parametrize("line", SERVED)
def test_a_line_gives_what_each_sequence_gives_alone(line):
    for lengths in LENGTH_SETS:
        sequences = [torch.randn(n, 4, requires_grad=True) for n in lengths]
        assert_as_alone(function_of(line), sequences, [TABLE, *sequences])
    with torch.inference_mode():  # where tensors have no versions
        assert_as_alone(function_of(line), [torch.randn(n, 4) for n in LENGTH_SETS[0]])


@pytest.mark.parametrize("line", RIGHT_OR_REFUSED)
@pytest.mark.filterwarnings("ignore::njt.PerformanceWarning")
def test_a_line_that_could_mix_sequences_is_right_or_refused(line):
    for lengths in LENGTH_SETS:
        sequences = [torch.randn(n, 4) for n in lengths]
        is_served(function_of(line), sequences, [TABLE], strict=False)
        with torch.inference_mode():
            is_served(function_of(line), sequences, strict=False)


@pytest.mark.parametrize(
    "mask",
    [
        "TRIANGLE[:T, :T].bool()",
        "TRIANGLE[None, None, :T, :T] != 0",
        "torch.full((T, T), -math.inf).triu_(1)",
        "torch.nn.Transformer.generate_square_subsequent_mask(T)",
        "ones(T, T).triu(-1).tril(2) > 0",
        "(arange(T)[:, None] - arange(T)).abs() < 3",
        "(arange(T) <= arange(T)[:, None]).view(1, 1, T, T).expand(B, -1, T, T)",
        "(lambda n: torch.where(n > 0, -math.inf, n / 2))(arange(T) - arange(T)[:, None])",
    ],
)
def test_a_mask_of_positions_reaches_the_fused_kernel(mask):
    sequences = [torch.randn(n, 4, requires_grad=True) for n in LENGTH_SETS[0]]
    with mock.patch.object(Grid, "__init__", side_effect=AssertionError("quadratic memory")):
        assert_as_alone(function_of(f"attend(x, {mask})"), sequences, sequences)


@pytest.mark.parametrize("seed", range(int(os.environ.get("NJT_PROPERTY_MINUTES", 0)) * 20 or 4))
@pytest.mark.filterwarnings("ignore")
def test_random_programs_of_the_length(seed):
    choices, counts = random.Random(seed), collections.Counter()
    while counts.total() < 120:
        lengths = choices.choice(LENGTH_SETS)
        steps = [choices.choice(STARTS), *choices.choices(STEPS, k=choices.randint(1, 3))]
        dims = {"d": choices.randint(-3, 2), "e": choices.randint(-2, 1)}

        def program(x, steps=steps, dims=dims):
            names = NAMES | dims | {"T": x.shape[1]}
            for step in steps:
                names["p"] = eval(step, names)
            return names["p"][None]

        sequences = [torch.ones(n) for n in lengths]
        try:
            for sequence in sequences:
                program(sequence[None])
        except Exception:
            continue
        try:
            counts[is_served(program, sequences, [TABLE], strict=False)] += 1
        except AssertionError as error:
            raise AssertionError(f"{steps}, {dims}, {lengths}") from error
    assert counts[True] > 0.8 * counts.total()


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_of_the_data(seed):
    verdicts = tally(seed, 250)
    assert verdicts["WRONG"] == []
    assert len(verdicts["right"]) > 2 * len(verdicts["refused"])


def test_random_programs_of_the_data_compiled():
    verdicts = tally(0, 8, compiled=True)
    assert verdicts["WRONG"] == [] and verdicts["right"]


def test_a_disagreement_names_the_line_and_two_sequences():
    def forward(x):
        return x * 2 if x.shape[1] > 4 else x

    with pytest.raises(RuntimeError) as error:
        njt.vectorize(forward)(njt.nested_tensor([torch.ones(n) for n in (5, 6, 2)]))
    assert "`T > 4` is True for sequence 0 but False for sequence 2" in str(error.value)
    assert "return x * 2 if x.shape[1] > 4 else x" in str(error.value)


def test_outside_the_error_points_to_vectorize():
    x = njt.nested_tensor([torch.ones(2), torch.ones(3)])
    with pytest.raises(Exception, match=r"njt\.vectorize"):
        torch.arange(x.shape[1])


@pytest.mark.parametrize("split", [False, True])
def test_a_shared_argument_with_as_many_rows_as_sequences_never_passes_for_theirs(split):
    x, weight = njt.nested_tensor([torch.randn(n, 4) for n in (5, 9, 2, 7)]), torch.randn(4)
    got = njt.vectorize(lambda x, w: x * w / x.shape[1], split=split)(x, weight)
    torch.testing.assert_close(list(got), [sequence * weight / len(sequence) for sequence in x])
    again = njt.vectorize(lambda x, w: x * (w / x.shape[1]), split=split)(x, weight)
    torch.testing.assert_close(list(again), [sequence * weight / len(sequence) for sequence in x])


@pytest.mark.parametrize("line", ["torch.baddbmm(ones(T, T), x, x.mT)", "TABLE[:T].mv(ROW)[None]"])
def test_autocast_gives_products_the_dense_dtype(line):
    x = njt.nested_tensor([torch.randn(n, 4) for n in (3, 5)])
    njt.check(njt.vectorize(torch.autocast("cpu")(function_of(line))), x)
