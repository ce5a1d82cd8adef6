"""All that a user can have saved. `python -m tests.saved.objects FOLDER` writes it.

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
    models = {"bert": bert.double().eval(), "gpt2": gpt2.double().eval()}
    with torch.no_grad():
        for at, parameter in enumerate([*bert.parameters(), *gpt2.parameters()]):
            parameter.copy_((torch.arange(parameter.numel()) + at).cos().view_as(parameter))
    return models


def kernel_schemas():
    """Of the ops that an exported program can name. The others only live in compiled graphs."""
    schemas = map(str, torch._C._jit_get_all_schemas())
    return sorted(s for s in schemas if s.startswith("njt::") and "source_hash" not in s)


def write(folder):
    x = njt.nested_tensor(sequences())
    batches = {name: form(x) for name, form in FORMS.items()} | {"parameter": nn.Parameter(x)}
    torch.save(batches, folder / "batches.pt")
    torch.save(batches, folder / "older_container.pt", _use_new_zipfile_serialization=False)
    torch.save(x, folder / "packed.pt")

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
    }
    (folder / "objects.pkl").write_bytes(pickle.dumps(objects))

    models = {name: njt.hf.unpad(model) for name, model in tiny_models().items()}
    torch.save(models, folder / "unpadded_models.pt")

    example, dynamic = njt.nested_tensor(sequences((2, 5, 3))), {0: torch.export.Dim.DYNAMIC}
    inputs = example.values(), example.offsets()
    program = torch.export.export(Exported(), inputs, dynamic_shapes=(dynamic, dynamic))
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # which holds the writer's paths
    torch.export.save(program, folder / "program.pt2")
    (folder / "schemas.txt").write_text("\n".join(kernel_schemas()) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
