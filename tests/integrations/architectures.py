"""Builds each text architecture of transformers tiny, and compares it with each sequence alone.

    python -m tests.integrations.architectures [--part 0/2] [model_type ...]

It prints a line for each, and `--write` turns such lines into docs/models.md.
"""

import argparse
import collections
import copy
import inspect
import sys
import textwrap
import traceback
import warnings
from pathlib import Path

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.models.auto import modeling_auto as auto

import njt
from tests.integrations.attention_routes import attention_route
from tests.support.alone import gradients_of

SMALL = {
    32: "hidden_size d_model n_embd emb_dim dim embedding_size embedding_dim word_embed_proj_dim "
    "pooler_hidden_size input_embedding_size output_embedding_size true_hidden_size lru_width",
    48: "intermediate_size d_ff ffn_dim n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim dff "
    "moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size d_inner",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
    "num_decoder_layers num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads sliding_window "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts rotary_dim window_size",
    8: "head_dim d_kv d_head kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim",
    1: "n_group topk_group first_k_dense_replace",
    64: "max_position_embeddings n_positions max_seq_len",
    99: "vocab_size",
    0.2: "initializer_range init_std",
}
# Sizes that fewer architectures have. They are tried first, and left out if that fails.
RARER = {
    4: "local_attention attention_chunk_size attention_window_size linear_num_value_heads "
    "mamba_n_heads n_mamba_heads mamba_num_heads mamba_chunk_size chunk_size index_topk",
    1: "attn_layer_offset expert_layer_offset",
    2: "attn_layer_period linear_num_key_heads moe_topk moe_k",
    32: "index_n_heads",  # with few, scores tie, and PyTorch does not say which of those topk takes
    8: "linear_key_head_dim linear_value_head_dim mamba_d_state state_size ssm_state_size "
    "hidden_size_per_layer_input index_head_dim global_head_dim entity_emb_size",
    48: "intermediate_size_mlp shared_intermediate_size dense_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size",
    99: "vocab_size_per_layer_input entity_vocab_size src_vocab_size tgt_vocab_size "
    "decoder_vocab_size",
    16: "mamba_d_head mamba_head_dim mamba_headdim",
    64: "mamba_d_ssm",
    0: "num_kv_shared_layers",
}
# What single architectures need besides.
OWN = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "mamba2": {"head_dim": 16, "n_groups": 2},
    "zamba": {"layers_block_type": ["hybrid", "mamba", "hybrid"], "num_hidden_layers": 3},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "dots1": {"n_shared_experts": 1},
    "esmc": {"num_key_value_heads": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mistral4": {"head_dim": 16},
    "mobilebert": {"intra_bottleneck_size": 32},
    "neomme": {"head_dim": 16},
    "roc_bert": {"pronunciation_vocab_size": 9, "shape_vocab_size": 9},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
# As many sequences as heads, on purpose. The windows are 4.
SHORT, MIXED = (1, 9, 3, 6), (5, 9, 6, 12)
PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def text_architectures():
    kinds = {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES}
    kinds |= {*auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES}
    kinds |= {*auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES}
    kinds |= {*auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES}
    has_parts = {kind for kind in kinds if transformers.CONFIG_MAPPING[kind].sub_configs}
    return sorted(kinds - has_parts | {"mpt", "dbrx"})


def build(kind, *tables):
    default = transformers.CONFIG_MAPPING[kind]().to_dict()
    sizes = {
        key: size
        for table in tables
        for size, keys in table.items()
        for key in keys.split()
        if key in default
    }
    sizes |= {
        k: 1 for k, v in default.items() if k.endswith("token_id") and type(v) is int and v > 3
    }
    if "kv_lora_rank" in sizes:
        sizes["num_key_value_heads"] = 4
    config = transformers.CONFIG_MAPPING[kind](**sizes | copy.deepcopy(OWN.get(kind, {})))
    layers = getattr(config, "layer_types", None)
    if (
        isinstance(layers, list)
        and len(layers) == 2
        and len(set(default.get("layer_types") or ())) > 1
    ):
        config.layer_types = list(dict.fromkeys(default["layer_types"]))[:2]  # one of each kind
    with torch.device("meta"):
        if transformers.AutoModel.from_config(config).num_parameters() > 1e7:
            raise ValueError("too large")
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(config).eval()


def outputs_of(model, ids, **options):
    if model.config.is_encoder_decoder:
        options["decoder_input_ids"] = ids
        if "attention_mask" in options:
            options["decoder_attention_mask"] = options["attention_mask"]
    return model(input_ids=ids, **options)[0]


def results_of(model, outputs):
    return outputs, gradients_of(outputs, [p for p in model.parameters() if p.requires_grad])


def padded(model, sequences):
    ids = pad_sequence(sequences, True, getattr(model.config, "pad_token_id", None) or 0)
    mask = pad_sequence([torch.ones_like(sequence) for sequence in sequences], True)
    rows = outputs_of(model, ids, attention_mask=mask)
    return [row[: len(sequence)] for row, sequence in zip(rows, sequences)]


def jagged(model, sequences):
    return list(outputs_of(model, njt.nested_tensor(sequences)).unbind())


def in_the_scope(model, sequences):
    """A hook keeps a model off the packed route."""
    with next(model.children()).register_forward_hook(lambda *_: None):
        return jagged(model, sequences)


@torch.no_grad()
def with_documents(model, part=slice(None), **options):
    ids, positions = torch.arange(5, 12)[None, part], torch.tensor([[0, 1, 2, 3, 0, 1, 2]])[:, part]
    return outputs_of(model, ids, position_ids=positions, use_cache=False, **options)


def meanings_of_documents(model):
    """What an unpadded model may give for positions that start again."""
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return []
    stock, as_one = with_documents(model), with_documents(model, attention_mask=torch.ones(1, 7))
    if largest_error([stock], [as_one]) < 1e-4:
        return [stock]
    # The stock attention keeps them apart, although its other layers may not.
    return [torch.cat([with_documents(model, part) for part in (slice(4), slice(4, 7))], 1), stock]


def vectorized(model, sequences):
    return list(outputs_of(njt.vectorize(model), njt.nested_tensor(sequences)).unbind())


def largest_error(ours, theirs):
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return float("inf")
    scale = max(x.abs().max() for x in theirs if x.numel())
    return float(
        max((a - b).abs().nan_to_num(1e9).max() for a, b in zip(ours, theirs) if a.numel()) / scale
    )


def reference(model, lengths, has_prefixes=False):
    """The stock model with its plainest attention, on each sequence alone."""
    sequences, eager = [torch.randint(4, 99, (n,)) for n in lengths], copy.deepcopy(model)
    if has_prefixes:  # three sequences begin alike, and two of them go on alike for longer
        stem = torch.randint(4, 99, (12,))
        sequences = [torch.cat([stem[:n], x]) for n, x in zip((12, 0, 7, 12), sequences)]
    eager.set_attn_implementation("eager")
    expected = results_of(eager, [outputs_of(eager, ids[None])[0] for ids in sequences])
    assert all(x.isfinite().all() for part in expected for x in part)
    return sequences, expected


def verdict(model, ways, sequences, expected):
    try:
        errors = [
            largest_error(*pair)
            for way in ways
            for pair in zip(results_of(model, way(model, sequences)), expected)
        ]
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.line for frame in frames if "transformers" in frame.filename]
        return "refused", f"{lines[-1:]} {str(error)[-200:]!r}"
    return ("right", "") if max(errors) < 1e-3 else ("WRONG", str(errors))


def judge(kind):
    """The verdicts for `vectorize` and `unpad`, or None if the stock model does not run tiny."""
    for tables in (SMALL, RARER), (SMALL,):
        try:
            model = build(kind, *tables)
            mixed = reference(model, MIXED)
        except Exception as error:
            print(kind, repr(error)[:200], file=sys.stderr)
            continue
        try:
            short = reference(model, SHORT)
        except Exception:  # such as a model that pools pairs of tokens
            short = mixed
        first = verdict(model, [vectorized], *mixed)
        meanings = meanings_of_documents(model)
        shared = reference(model, MIXED, True) if njt.hf.models.is_decoder(model) else None
        second = verdict(njt.hf.unpad(model), [jagged, padded, in_the_scope], *short)
        if second[0] == "right" and shared is not None:
            second = verdict(model, [jagged, padded], *shared)
        if second[0] == "right" and meanings:
            error = min(largest_error([with_documents(model)], [each]) for each in meanings)
            second = second if error < 1e-3 else ("WRONG", f"positions that start again: {error}")
        return first, second, *(routes_of(model, short[0]) if second[0] == "right" else ())
    return None


def routes_of(model, sequences):
    """How its layers run, and how its attention does."""
    ids = njt.nested_tensor(sequences)
    options = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    explanation = njt.hf.explain(model, input_ids=ids, **options)
    route, reason = explanation.steps[0][1:]
    if explanation.route == "packed":
        route, reason = "packed", None
    return (route, (reason or "").partition(", at ")[0]), (attention_route(model, sequences), None)


def wrapped(names):
    return textwrap.fill(", ".join(sorted(names)), 100, break_on_hyphens=False)


def write_page(lines):
    rows, reasons = [], collections.defaultdict(list)
    for line in lines:
        if not line.startswith(" "):
            rows.append(line.split())
        else:
            reason = line.strip()  # the last one is that of the route
            rows[-1][5:] = [reason] if len(rows[-1]) >= 5 else []
    ran = [row for row in rows if len(row) >= 3]
    served = [row for row in ran if row[2] == "right"]
    page = PAGE.read_text()
    text = page.partition("<!-- counts -->")[0] + "<!-- counts -->\n"
    text += f"With transformers {transformers.__version__}, {len(ran)} architectures ran tiny, and "
    text += f"{len(rows) - len(ran)} did not.\n\n| | Right | Refused | Wrong |\n|---|---|---|---|\n"
    for column, name in (2, "njt.hf.unpad"), (1, "njt.vectorize"):
        counts = collections.Counter(row[column] for row in ran)
        text += f"| `{name}` | {counts['right']} | {counts['refused']} | {counts['WRONG']} |\n"
    packed = [row[0] for row in served if row[3] == "packed"]
    text += f"\n## Served packed, with fused attention ({len(packed)})\n\n{wrapped(packed)}\n"
    for row in served:
        if row[3] != "packed":
            reasons[row[5], row[4]].append(row[0])
    text += f"\n## Served under `vectorize` ({len(served) - len(packed)})\n\n"
    text += "| Why not packed | Attention | Architectures |\n|---|---|---|\n"
    for (reason, attention), names in sorted(reasons.items()):
        text += f"| {reason[0].upper()}{reason[1:]} | {attention} | {', '.join(sorted(names))} |\n"
    groups = {
        "Refused by `unpad`": [row for row in ran if row[2] == "refused"],
        "Refused by `vectorize` on the stock model": [row for row in ran if row[1] == "refused"],
        "Not tried, since the stock model did not run tiny": [
            row for row in rows if row not in ran
        ],
    }
    for title, group in groups.items():
        text += f"\n## {title}\n\n{wrapped(row[0] for row in group)}\n"
    PAGE.write_text(text + "<!-- /counts -->\n" + page.partition("<!-- /counts -->\n")[2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*")
    parser.add_argument("--part", default="0/1")
    parser.add_argument("--write", nargs="+", type=Path, metavar="LOG")
    arguments = parser.parse_args()
    if arguments.write:
        write_page([line for log in arguments.write for line in log.read_text().splitlines()])
        return False
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    part, parts = map(int, arguments.part.split("/"))
    is_wrong = False
    for kind in (arguments.kinds or text_architectures())[part::parts]:
        verdicts = judge(kind) or ()
        print(kind, *(word for word, _ in verdicts), flush=True)
        for word, reason in verdicts:
            is_wrong |= word == "WRONG"
            if reason:
                print(f"    {reason}", flush=True)
    return is_wrong


if __name__ == "__main__":
    sys.exit(main())
