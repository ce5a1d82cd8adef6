"""Tiny stock models of speech, images and prompts with images, and what processors give them."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = dict(LAYERS, vocab_size=64, num_key_value_heads=2, head_dim=16, initializer_range=0.3)
TEXT |= {"num_hidden_layers": 2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
VISION = dict(LAYERS, image_size=8, patch_size=4)
SEQ2SEQ = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16}
SEQ2SEQ |= {"decoder_ffn_dim": 16, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
IMAGE = 60  # the token that stands for a part of an image


def stock(name, **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings)).eval()


def wav2vec2(name="Wav2Vec2ForCTC", **settings):
    front = {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
    front |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    return stock(name, **front | LAYERS | settings)


def detr(name="DetrForObjectDetection", **settings):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"]
    )
    model = stock(name, backbone_config=backbone, num_queries=3, **SEQ2SEQ | settings)
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.3)
    return model


def padded(samples, dims, extra=0):
    """The batch and its mask. `dims` count the batch dim, and `extra` is room that none fills."""
    sizes = [
        max(x.shape[d] for x in samples) + extra * (d + 1 in dims) for d in range(samples[0].ndim)
    ]
    batch = samples[0].new_zeros(len(samples), *sizes)
    mask = torch.zeros(len(samples), *(sizes[d - 1] for d in dims), dtype=torch.long)
    for at, x in enumerate(samples):
        batch[at][tuple(map(slice, x.shape))] = x
        mask[at][tuple(slice(x.shape[d - 1]) for d in dims)] = 1
    return batch, mask


def _prompts(counts, images_first=False):
    words = [torch.randint(3, 50, (n,)) for n in (4, 9, 6)]
    at = 0 if images_first else 2
    return [torch.cat([w[:at], torch.full((n,), IMAGE), w[at:]]) for w, n in zip(words, counts)]


def _with_square_images(prompts, **types):
    """`types` give an argument with a value for each token, from the ids."""
    return [
        {"input_ids": ids[None], "pixel_values": torch.randn(1, 3, 8, 8)}
        | {name: of(ids)[None].long() for name, of in types.items()}
        for ids in prompts
    ]


def llava():
    parts = {"text_config": dict(TEXT, model_type="llama")}
    parts["vision_config"] = dict(VISION, model_type="clip_vision_model")
    model = stock("LlavaForConditionalGeneration", image_token_index=IMAGE, **parts)
    return model, _with_square_images(_prompts((4, 4, 4), images_first=True))


def gemma3():
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
    parts = {"text_config": TEXT | layers, "vision_config": VISION, "mm_tokens_per_image": 4}
    model = stock("Gemma3ForConditionalGeneration", image_token_index=IMAGE, **parts)
    nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model, _with_square_images(_prompts((4, 4, 4)), token_type_ids=lambda ids: ids == IMAGE)


def paligemma(**text):
    parts = {"text_config": TEXT | {"model_type": "gemma"} | text}
    parts |= {"projection_dim": 32, "hidden_size": 32}
    parts["vision_config"] = dict(VISION, model_type="siglip_vision_model", projection_dim=32)
    model = stock("PaliGemmaForConditionalGeneration", image_token_index=IMAGE, **parts)
    prompts = _prompts((4, 4, 4), images_first=True)
    return model, _with_square_images(
        prompts, token_type_ids=lambda ids: torch.arange(len(ids)) > 6
    )


def smolvlm():
    parts = {
        "text_config": dict(TEXT, model_type="llama"),
        "vision_config": VISION,
        "pad_token_id": 0,
    }
    model = stock("SmolVLMForConditionalGeneration", image_token_id=IMAGE, **parts)
    samples = _with_square_images(_prompts((1, 1, 1)))
    return model, [x | {"pixel_values": x["pixel_values"][None]} for x in samples]


def _qwen(name, vision):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    parts = {"text_config": dict(TEXT, rope_parameters=rope), "vision_config": vision}
    samples = [
        {
            "input_ids": ids[None],
            "mm_token_type_ids": (ids == IMAGE).long()[None],
            "pixel_values": torch.randn(int(grid.prod()), 24),
            "image_grid_thw": grid[None],
        }
        for ids, grid in zip(_prompts((1, 2, 4)), torch.tensor([[1, 2, 2], [1, 2, 4], [1, 4, 4]]))
    ]
    return stock(name, image_token_id=IMAGE, **parts), samples


def qwen2_vl():
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    return _qwen("Qwen2VLForConditionalGeneration", vision)


def qwen3_vl():
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "out_hidden_size": 32,
        "num_heads": 2,
    }
    vision |= {"patch_size": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    return _qwen("Qwen3VLForConditionalGeneration", vision)


def padded_prompts(samples, side):
    """What a processor gives for these samples together."""
    width = max(x["input_ids"].shape[1] for x in samples)
    samples = [x | {"attention_mask": torch.ones_like(x["input_ids"])} for x in samples]

    def filled(x):
        return F.pad(x, (width - x.shape[1], 0) if side == "left" else (0, width - x.shape[1]))

    return {
        name: torch.cat(
            [filled(x[name]) if name.endswith(("_ids", "_mask")) else x[name] for x in samples]
        )
        for name in samples[0]
    }
