"""The frames by which njt knows PyTorch's own code for a `PackedSequence`."""

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.overrides import TorchFunctionMode

from njt._torch import packed_sequences

_IN_NJT = {"__name__": "njt.vectorize", "packed_sequences": packed_sequences}
_ASK = """
def ask(self, op, types, args=(), kwargs=None):
    answers = packed_sequences.rnn_code_is_asking(), packed_sequences.input_being_packed()
    self.seen.append((op.__name__, *answers))
    return op(*args, **(kwargs or {}))
"""


def test_the_sort_and_the_permutations_are_seen_to_be_pytorch_s():
    names = dict(_IN_NJT)
    exec(_ASK, names)
    mode = type("Mode", (TorchFunctionMode,), {"__torch_function__": names["ask"], "seen": []})()
    x, lengths, rnn = torch.ones(2, 3, 1), torch.tensor([2, 3]), torch.nn.GRU(1, 1)
    with mode:
        lengths.sort()
        pad_packed_sequence(rnn(pack_padded_sequence(x, lengths, True, False))[0])
    own, pytorch_s = (each[1:] for each in mode.seen if each[0] == "sort")
    assert own == (False, None) and pytorch_s[0] and pytorch_s[1] is x
    assert [each[1] for each in mode.seen if each[0] == "index_select"] == [True] * 3
