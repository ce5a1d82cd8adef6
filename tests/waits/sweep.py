"""Runs each text architecture of transformers on the simulated device, and prints those that fail.

    python -m tests.waits.sweep [model_type ...]

A model must give what it gives on the CPU for each sequence alone, and wait only as listed.
"""

import contextlib
import sys
import warnings

import torch
import transformers

import njt
from opinfo.waits.device import DEVICE, watching
from tests.integrations import architectures as tiny
from tests.support.alone import REFUSALS
from tests.waits.support import unlisted

# For each stack of layers, `unpad` reads the mask, and may look whether the model reads padding.
WAITS_OF_UNPAD = 2


def to_device(model):
    """Without swapping, this device would untie shared weights."""
    with contextlib.ExitStack() as stack:
        future = torch.__future__
        before = future.get_swap_module_params_on_conversion()
        stack.callback(future.set_swap_module_params_on_conversion, before)
        future.set_swap_module_params_on_conversion(True)
        return model.to(DEVICE)


def built(kind):
    for tables in (tiny.SMALL, tiny.RARER), (tiny.SMALL,):
        try:
            model = tiny.build(kind, *tables)
            return model, *tiny.reference(model, tiny.MIXED), tables
        except Exception:  # the stock model can fail in any way at these sizes
            continue
    return None


def is_served(kind, tables, way, sequences):
    model = tiny.build(kind, *tables)
    try:
        way(model if way is tiny.vectorized else njt.hf.unpad(model), sequences)
    except REFUSALS:
        return False
    return True


def check(kind):
    """False if the stock model does not run here."""
    if (found := built(kind)) is None:
        return False
    model, sequences, expected, tables = found
    model, on_device = to_device(model), [sequence.to(DEVICE) for sequence in sequences]
    try:
        with watching() as stock:
            tiny.padded(model, on_device)
    except RuntimeError:  # it mixes devices itself, or needs a kernel that this one lacks
        return False
    for way in tiny.vectorized, tiny.jagged, tiny.padded:
        if way is tiny.jagged:
            with contextlib.suppress(*REFUSALS):
                njt.hf.unpad(model)
        try:
            way(model, on_device)  # `unpad` checks a model at its first calls
            with watching() as waits:
                outputs = way(model, on_device)
        except REFUSALS:
            if is_served(kind, tables, way, sequences):
                raise
            continue
        results = tiny.results_of(model, [output.cpu() for output in outputs])
        for ours, theirs in zip(results, expected):
            error = tiny.largest_error([x.cpu() for x in ours], theirs)
            assert error < 1e-3, f"{way.__name__} is off by {error}"
        stacks = (1 + model.config.is_encoder_decoder) * (way is tiny.padded)
        extra = unlisted(waits)
        assert len(extra) <= len(stock) + stacks * WAITS_OF_UNPAD, f"{way.__name__}: {extra}"
    return True


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    ran, failed = 0, 0
    for kind in sys.argv[1:] or tiny.text_architectures():
        try:
            ran += check(kind)
        except (AssertionError, *REFUSALS) as error:
            failed += 1
            print(f"{kind}: {error!r}", flush=True)
    print(f"{ran} architectures passed, and {failed} failed")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
