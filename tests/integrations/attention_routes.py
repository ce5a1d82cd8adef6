"""Observes how an unpadded model computes its attention."""

import sys

import torch

import njt
from njt.attention import choice
from njt.attention.backends import math
from njt.core.structure.grid import Grid


def attention_route(model, sequences) -> str:
    """How a call of `model` on a jagged batch of the token ids in `sequences` attends.

    "pairs" if any tensor has an element for each pair of tokens, else "fused" if an attention
    kernel runs, else "none". Some sequence must have more than one token.
    """
    watched = {choice.backend_for.__code__: "fused", math.run.__code__: "pairs"}
    seen = set()

    def observe(frame, event, argument):
        if event == "call" and frame.f_code in watched:
            seen.add(watched[frame.f_code])
        elif event == "call" and frame.f_code is Grid.__init__.__code__:
            sides = frame.f_locals["major"], frame.f_locals["minor"]
            if all(side.max_length > 1 for side in sides):
                seen.add("pairs")

    ids = njt.nested_tensor(sequences)
    options = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    outer = sys.getprofile()
    sys.setprofile(observe)
    try:
        with torch.no_grad():
            model(input_ids=ids, **options)
    finally:
        sys.setprofile(outer)
    return "pairs" if "pairs" in seen else "fused" if seen else "none"
