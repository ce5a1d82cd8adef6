"""The sizes that make the towers and projectors of multimodal architectures tiny."""

TOWERS = {
    32: "embed_dim out_hidden_size projection_dim projection_size text_hidden_size output_dim "
    "projector_hidden_size encoder_hidden_size vision_output_dim projector_input_dim "
    "projector_output_dim vision_hidden_size text_embed_dim vision_embed_dim mm_embed_dim "
    "mm_hidden_size output_proj_dims project_dim cross_attention_hidden_size base_channels "
    "projection_hidden_size latent_channels image_token_embed_dim mit_hidden_size",
    48: "mlp_dim projector_intermediate_size projection_intermediate_size mit_intermediate_size",
    2: "depth num_global_layers layers num_timestamp_prediction_layers",
    16: "image_size input_size max_source_positions num_position_embeddings num_patches "
    "num_embeddings codebook_size",
    4: "patch_size spatial_patch_size mm_tokens_per_image num_query_tokens latent_query_num "
    "attention_heads moe_num_experts linear_num_heads n_window num_queries",
    8: "num_mel_bins linear_head_dim downsample_hidden_size dim_head context_size",
    1: "num_res_blocks",
    (0, 1, 1): "deepstack_visual_indexes",
    256: "max_position_embeddings",
}

_WINDOWS = {"vision_config": {"window_size": 16, "fullatt_block_indexes": [1]}}
_TILES = {"image_grid_pinpoints": [[16, 16]]}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
_ONE_OF_EACH = {"mlp_layer_types": ["dense", "sparse"]}
_QUERIES = {"image_token_index": 60}
_GEMMA4_TEXT = {"per_layer_config": {}, "use_bidirectional_attention": "vision"}
_GEMMA4_VISION = {
    "model_type": "gemma4_vision",
    **dict.fromkeys(["hidden_size", "intermediate_size"], 32),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "patch_size"], 4),
    **dict.fromkeys(["head_dim", "position_embedding_size"], 8),
    "num_hidden_layers": 1,
}
_DINO = {
    "backbone_config": {
        "embed_dim": 8,
        "depths": [1] * 4,
        "num_heads": [1] * 4,
        "out_indices": [2, 3, 4],
        "image_size": 128,
    }
}
_CONFORMER = {"window_size": 10, "encoder_config": {"input_dim": 8, "hidden_dim": 32}}
_SAM = {"vision_config": {"fpn_hidden_size": 32}}
_VOCABULARY = {"<image>": 60, "<|extra_200|>": 61}
_CODES = {"channel_multiplier": [1, 1], "resolution": 16, "attn_resolutions": []}

# What single architectures need besides.
OWN = {
    "align": {
        "projection_dim": 80,
        "vision_config": {
            "width_coefficient": 0.25,
            "depth_coefficient": 0.25,
            "image_size": 64,
            "hidden_dim": 320,
        },
    },
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "blip-2": _QUERIES,
    "bridgetower": {
        "hidden_size": 64,
        "text_config": {"hidden_size": 64},
        "vision_config": {"hidden_size": 64},
    },
    "chameleon": {
        "vocabulary_map": _VOCABULARY | {f"IMGIMG{'ABCDEFGH'[n]}Z": 70 + n for n in range(8)},
        "vq_config": _CODES | {"num_embeddings": 8},
    },
    "clap": {
        "audio_config": {
            "patch_embeds_hidden_size": 4,
            "depths": [1] * 4,
            "num_attention_heads": [1] * 4,
            "spec_size": 128,
            "num_mel_bins": 32,
        }
    },
    "cohere_compass": {"text_config": {"rope_parameters": {"full_attention": _SECTIONS}}},
    "cosmos3_edge": {"text_config": {"rope_parameters": _SECTIONS}},
    "embedding_gemma2": {"vision_config": _GEMMA4_VISION},
    "ernie4_5_vl_moe": {
        "text_config": _ONE_OF_EACH
        | {"moe_intermediate_size": [8, 8], "rope_parameters": _SECTIONS}
    },
    "exaone4_5": _WINDOWS,
    "florence2": {
        "vision_config": {
            "depths": [1] * 4,
            "embed_dim": [8] * 4,
            "num_heads": [2] * 4,
            "num_groups": [2] * 4,
        }
    },
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 8}},
    "gemma4": {"text_config": _GEMMA4_TEXT, "vision_config": _GEMMA4_VISION},
    "glm5_next": {
        "text_config": _ONE_OF_EACH
        | {"index_kpool": 2, "qk_rope_head_dim": 0, "indexer_types": ["full"] * 2}
    },
    "glmasr": {"audio_config": {"intermediate_size": 128}},
    "granite_speech": _CONFORMER,
    "granite_speech_plus": _CONFORMER,
    "muse_glimmer": {"out_hidden_size": 128},
    "emu3": {
        "vocabulary_map": _VOCABULARY | {f"<|visual token {n:06}|>": 70 + n for n in range(16)},
        "vq_config": {
            "channel_multiplier": [1, 1],
            "attn_resolutions": [],
            "embed_dim": 4,
            "latent_channels": 4,
        },
    },
    "grounding-dino": _DINO,
    "hunyuan_vl": {"text_config": {"rope_parameters": _SECTIONS}},
    "hy_v4_vl": {
        "text_config": _ONE_OF_EACH | {"rope_parameters": _SECTIONS, "indexer_types": ["full"] * 2}
    },
    "hyperclovax_vision_v2": _WINDOWS,
    "instructblip": _QUERIES,
    "janus": {"vq_config": _CODES},
    "layoutlmv3": {"coordinate_size": 6, "shape_size": 4},
    "llama4": {
        "vision_config": {"intermediate_size": 128},
        "text_config": {"moe_layers": [1], "no_rope_layers": [1, 0]},
    },
    "llava_next": _TILES,
    "llava_next_video": _TILES,
    "llava_onevision": _TILES,
    "mllama": {
        "vision_config": {"intermediate_layers_indices": [0], "vision_output_dim": 64},
        "text_config": {"cross_attention_layers": [1]},
    },
    "mm-grounding-dino": _DINO,
    "musicflamingo": {"audio_token_id": 60},
    "ovis2_5": {"vision_config": {"window_size": 16}},
    "qwen2_5_omni_thinker": _WINDOWS | {"vision_start_token_id": 70},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 70},
    "qwen2_5_vl": _WINDOWS,
    "qwen3_asr": {"audio_config": {"n_window": 50}},
    "sam3": _SAM,
    "sam3_lite_text": _SAM,
    "t5gemma2": {"image_token_index": 60},
    "vipllava": {"vision_feature_layers": [0, 1]},
    "voxtral": {"audio_token_id": 60, "audio_config": {"intermediate_size": 128}},
    "xclip": {"vision_config": {"num_frames": 2}},
}
