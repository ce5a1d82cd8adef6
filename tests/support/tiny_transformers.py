"""Tiny random transformers models, and batches for them."""

import copy

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode

import njt

LENGTHS = (5, 1, 9, 3)
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
_SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 4}
_OWN = {
    "Llama": _GROUPED,
    "Gemma2": _GROUPED | {"sliding_window": 3, "attn_logit_softcapping": 0.5},
    "GptOss": _GROUPED | {"sliding_window": 3, "num_local_experts": 4},
    "Mixtral": _GROUPED | {"num_local_experts": 4},
    "Mistral": _GROUPED,
    "Qwen3Moe": _GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "ModernBert": {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2, "eos_token_id": 2},
    "T5": {"d_ff": 16, "d_kv": 4, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    "Bart": {"decoder_layers": 1, "decoder_attention_heads": 4, "forced_eos_token_id": None},
}


def pair(name, **options):
    """A stock model with eager attention, and an unpadded copy with the default one."""
    kind = getattr(transformers, name)
    own = _OWN.get(kind.config_class.__name__.removesuffix("Config"), {})
    torch.manual_seed(0)
    model = kind(kind.config_class(**_SIZES | own | {"initializer_range": 0.3} | options)).eval()
    stock = copy.deepcopy(model)
    stock.set_attn_implementation("eager")
    return stock, njt.hf.unpad(model)


def random_ids(lengths=LENGTHS):
    return [torch.randint(3, 40, (n,)) for n in lengths]


def padded(ids, side="right"):
    rows = pad_sequence(ids, True, 0, padding_side=side)
    return {"input_ids": rows, "attention_mask": (rows != 0).long()}


def labels_of(inputs):
    return inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)


class RowsSeen(TorchDispatchMode):
    """Gives a list, which gets the number of tokens that each call of the model embeds."""

    def __init__(self, model):
        super().__init__()
        self.table, self.rows = model.get_input_embeddings().weight, []

    def __enter__(self):
        super().__enter__()
        return self.rows

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.embedding.default and args[0] is self.table:
            self.rows.append(args[1].numel())
        return op(*args, **(kwargs or {}))
