"""All that a user can have saved.

`python -m tests.saved.objects FOLDER FOLDER_FOR_TWO_LEVELS` writes it.
Run that once for each new format, at the released commit and on the oldest supported torch, whose
exported programs every later torch reads. Files that are committed never change.
"""

import pickle
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import njt
from tests.saved import models

LENGTHS = (2, 5, 0, 3)
FORMS = {
    "packed": lambda x: x,
    "transposed": lambda x: x.mT,
    "gaps": lambda x: x[:, 1:],
    "every other": lambda x: x[:, ::2],
    "two ragged dims": lambda x: x @ x[:, 1:].mT,
    "two ragged dims, transposed": lambda x: (x @ x[:, 1:].mT).mT,
    "integers": lambda x: (x * 9).long(),
    "bfloat16": lambda x: x.bfloat16(),
}
SAMPLER_LENGTHS = [5, 1, 9, 3, 7, 2, 8, 4]
TOKEN_IDS = ([3, 4, 5, 6], [7], [8, 9])
DOCUMENTS = (slice(0, 3), slice(3, 3), slice(3, 4))  # of the sequences


def sequences(lengths=LENGTHS):
    """With no random numbers, which may differ between versions of torch."""
    values = torch.arange(sum(lengths) * 8, dtype=torch.float64).sin().view(-1, 8)
    return list(values.split(lengths))


def public_objects():
    """Pickle names a function or a class by its home module."""
    found = {name: getattr(njt, name) for name in njt.__all__}
    for name in ("data.collate", "data.TokenBatchSampler", "distributed.all_gather"):
        found[name] = getattr(getattr(njt, name.split(".")[0]), name.split(".")[1])
    return found | {"hf.unpad": njt.hf.unpad, "hf.restore": njt.hf.restore}


def pooled_features(x, padded):
    """Reaches each op of `torch.ops.njt` that runs forward on a CPU. All results are (B, ...)."""
    attended = F.scaled_dot_product_attention(x, x, x, is_causal=True)
    gram = x.mT @ x
    return (
        (attended - x.mean(1, keepdim=True)).softmax(1).cumsum(1).sum(1),
        (x @ gram).amax(1),
        x.argmax(1),
        (x.cummax(1).values * x.sort(1).values).sum(1),
        ((x @ x.mT).softmax(-1) @ x).sum(1),
        padded,
    )


class Exported(nn.Module):
    def forward(self, values, offsets):
        x = njt.nested_tensor_from_jagged(values, offsets)
        padded = x.to_padded_tensor(0.0, (x.size(0), 7, 8))
        x = njt.from_padded(padded, x.lengths())
        qkv = torch.stack([x, x, x], 2).unsqueeze(3)
        packed = njt.varlen_attention_qkvpacked(qkv, causal=True).sum((1, 2))
        return *pooled_features(x, padded), packed


def tiny_models():
    import transformers

    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 12}
    sizes |= {"max_position_embeddings": 8, "bos_token_id": 0, "eos_token_id": None}
    bert = transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=4))
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    models.fill(nn.ModuleList([bert, gpt2]))
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    sizes |= {"hidden_size": 8, "max_position_embeddings": 2, "rope_parameters": rope}
    llama = transformers.LlamaModel(transformers.LlamaConfig(**sizes, intermediate_size=4))
    return {"bert": bert, "gpt2": gpt2, "dynamic rope": models.fill(llama)}


def kernel_schemas():
    """Of the ops that an exported program can name. The others only live in compiled graphs."""
    schemas = map(str, torch._C._jit_get_all_schemas())
    return sorted(s for s in schemas if s.startswith("njt::") and "source_hash" not in s)


def write_program(module, path):
    example, dynamic = njt.nested_tensor(sequences((2, 5, 3))), {0: torch.export.Dim.DYNAMIC}
    inputs = example.values(), example.offsets()
    program = torch.export.export(module, inputs, dynamic_shapes=(dynamic, dynamic))
    for part in program.graph_module.modules():
        for node in part.graph.nodes:
            node.meta.pop("stack_trace", None)  # which holds the writer's paths
    torch.export.save(program, path)


def write_in_both_containers(batches, folder):
    torch.save(batches, folder / "batches.pt")
    torch.save(batches, folder / "older_container.pt", _use_new_zipfile_serialization=False)


def write_two_levels(folder):
    x = njt.nested_tensor(sequences())
    offsets = torch.tensor([0, *(document.stop for document in DOCUMENTS)])
    inner = {name: form(x) for name, form in FORMS.items()}
    inner["requires grad"] = x.clone().requires_grad_()
    batches = {name: njt.nested_tensor_from_jagged(y, offsets) for name, y in inner.items()}
    write_in_both_containers(batches, folder)
    objects = {"batches": batches, "shape": batches["packed"].shape}
    (folder / "objects.pkl").write_bytes(pickle.dumps(objects))


def write_one_level(folder):
    x = njt.nested_tensor(sequences())
    batches = {name: form(x) for name, form in FORMS.items()} | {"parameter": nn.Parameter(x)}
    batches["parameter"].no_decay = True
    batches["gaps"].source = {"shard": 3}
    write_in_both_containers(batches, folder)

    sampler = njt.data.TokenBatchSampler(SAMPLER_LENGTHS, 12, seed=3, rank=1, world_size=2)
    sampler.set_epoch(2)
    request, heads = njt.AuxRequest(lse=True), x.unsqueeze(1)
    objects = {
        "batches": batches,
        "shape": x.shape,
        "twice the length": 2 * x.shape[1],
        "sampler": sampler,
        "sampler's steps": list(sampler),
        "request": request,
        "aux": njt.varlen_attention(heads, heads, heads, return_aux=request)[1],
        "explanation": njt.explain_attention(heads, heads, heads, attn_mask=heads @ heads.mT),
        "public": public_objects(),
        "collated": njt.data.collate([*map(models.Sample, sequences(), range(4))]),
    }
    (folder / "objects.pkl").write_bytes(pickle.dumps(objects))

    callables = models.dense_callables().items()
    vectorized = {name: njt.vectorize(dense, split=split) for name, (dense, split) in callables}
    torch.save(vectorized, folder / "vectorized.pt")
    unpadded = {name: njt.hf.unpad(model) for name, model in tiny_models().items()}
    torch.save(unpadded, folder / "unpadded_models.pt")

    write_program(Exported(), folder / "program.pt2")
    (folder / "schemas.txt").write_text("\n".join(kernel_schemas()) + "\n")


if __name__ == "__main__":
    write_one_level(Path(sys.argv[1]))
    write_two_levels(Path(sys.argv[2]))
