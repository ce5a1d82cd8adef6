"""Where `masked_scatter` takes its source elements from."""

import torch

from tests.support import assert_sequences, make_batch


def test_a_dense_source_is_used_up_across_the_batch():
    x, parts, _ = make_batch("transposed")
    source = torch.arange(200.0, dtype=torch.float64)
    flat = torch.cat([part.flatten() for part in parts])
    pieces = flat.masked_scatter(flat > 0, source).split([part.numel() for part in parts])
    assert_sequences(
        x.masked_scatter(x > 0, source), [a.view(b.shape) for a, b in zip(pieces, parts)]
    )


def test_a_jagged_source_serves_its_own_sequence():
    x, parts, roots = make_batch("transposed", grad=True)
    expected = [part.masked_scatter(part > 0, part.cos()) for part in parts]
    assert_sequences(x.masked_scatter(x > 0, x.cos()), expected, roots)
