"""The CTC loss, on jagged frames, jagged targets or both."""

import pytest
import torch
import torch.nn.functional as F

import njt
from tests.support import assert_same, random_batch

pytestmark = pytest.mark.usefixtures("strict_and_seeded")
REDUCTIONS = ["none", "mean", "sum"]


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_ctc_loss_matches_the_padded_one(reduction):
    logits = random_batch((None, 5), (9, 2, 40, 0, 7))
    log_probs = logits.log_softmax(-1)
    targets = njt.nested_tensor([[1, 2, 2], [1, 1, 3], [4, 3, 2, 1, 2], [], []], dtype=torch.int64)
    rest = log_probs.lengths(), targets.lengths(), 0, reduction, True
    padded = log_probs.to_padded_tensor(0).transpose(0, 1)
    wanted = F.ctc_loss(padded, targets.to_padded_tensor(0), *rest)
    for labels in (targets, targets.values(), targets.to_padded_tensor(0)):
        assert_same([(F.ctc_loss(log_probs.transpose(0, 1), labels, *rest), wanted)], [logits])
    assert_same([(F.ctc_loss(padded, targets, *rest), wanted)], [logits])
    with pytest.raises(RuntimeError, match=r"transpose\(0, 1\)"):
        F.ctc_loss(log_probs, targets, *rest)
    with pytest.raises(RuntimeError, match="sequence 0 has length 9"):
        F.ctc_loss(log_probs.transpose(0, 1), targets, rest[0] + 1, rest[1])
