"""Sentence embeddings by MiniLM: njt against the stock model and the engines that serve it on CPUs.

The batches are those of `benchmarks.hf`. A quarter are timed, and all of them with `--budget 0.8`.
"""

import copy
import functools
import tempfile
from collections.abc import Callable
from types import SimpleNamespace
from unittest.mock import patch

import numpy
import torch
from torch import Tensor

from benchmarks.common import Report, main
from benchmarks.hf import NAME, Batch, compare, embed, models
from njt.kernels.products import dense

Engine = Callable[..., SimpleNamespace]  # called as a transformers model is


def onnx_runtime() -> Engine:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would spin while the others are timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options)

    def run(**batch: Tensor) -> SimpleNamespace:
        hidden = session.run(None, {name: tensor.numpy() for name, tensor in batch.items()})[0]
        return SimpleNamespace(last_hidden_state=torch.from_numpy(hidden))

    return run


def ctranslate2_encoder() -> Engine:
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(NAME).convert(folder, force=True)
        encoder = ctranslate2.Encoder(folder, intra_threads=torch.get_num_threads())

    def run(input_ids: Tensor, attention_mask: Tensor, **_: Tensor) -> SimpleNamespace:
        rows = zip(input_ids.tolist(), attention_mask.sum(1).tolist())
        hidden = encoder.forward_batch([ids[:length] for ids, length in rows]).last_hidden_state
        return SimpleNamespace(last_hidden_state=torch.from_numpy(numpy.array(hidden)))

    return run


@torch.no_grad()
def embeddings(report: Report) -> None:
    engines = models(report.device)
    halved = copy.deepcopy(engines["njt"]).bfloat16()
    if report.device == "cpu":
        engines |= {"ONNX Runtime": onnx_runtime(), "CTranslate2": ctranslate2_encoder()}
    steps = {name: functools.partial(embed, engine) for name, engine in engines.items()}

    def with_stock_linear_layers(batch: Batch) -> Tensor:
        with patch.object(dense, "ONEDNN_IS_FASTER", False):
            return embed(engines["njt"], batch)

    steps["njt with stock linear layers"] = with_stock_linear_layers
    compare(report, "MiniLM in float32", steps, report.budget / 0.8)
    exact = "ONNX Runtime" if report.device == "cpu" else "stock"
    steps = {"njt": functools.partial(embed, halved), exact: steps[exact]}
    title = "MiniLM in bfloat16, against float32"
    compare(report, title, steps, report.budget / 0.8, exact=exact)


if __name__ == "__main__":
    main({"embeddings": embeddings}, __doc__)
