"""Dynamic and long RoPE, with the frequencies that each sequence would get alone."""

from typing import Any

import torch
from torch import Tensor

from njt.core.autograd.link import to_packed, wrap
from njt.core.scope import thread
from njt.core.tensor import JaggedTensor
from njt.kernels.common.streams import upload
from njt.vectorize import for_the_caller, zipped


def forward(module: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """The stock module runs once for each group of sequences that choose alike."""
    arguments = {**dict(zip(module.njt_options.positional, args)), **kwargs}
    if torch.compiler.is_dynamo_compiling() or thread.active is None:
        return module.njt_stock_forward(*args, **kwargs)
    with thread.active.reopened():
        positions = for_the_caller(arguments["position_ids"])
        if not isinstance(positions, JaggedTensor) or positions.ndim != 2:
            raise NotImplementedError("dynamic RoPE needs one position for each token")
        data, layout = to_packed(positions)
        if layout.ragged.traced:
            raise NotImplementedError("dynamic RoPE reads the positions, which a graph cannot do")
        ids = layout.ragged.to(torch.device("cpu")).ids
        ends = torch.zeros(len(positions), dtype=data.dtype, device="cpu")
        ends = ends.scatter_reduce(0, ids, data[0].cpu() + 1, "amax")
        choices = _choices(module, arguments.get("layer_type"), ends)[ids]
        first = module.njt_options.positional[0]
        like = torch.empty(0, dtype=arguments[first].dtype, device=arguments[first].device)

        def run(some: Tensor) -> Any:
            return module.njt_stock_forward(**arguments | {first: like, "position_ids": some})

        run(data.new_zeros(1, 1))  # it forgets the longest that it has seen
        groups = [(choices == choice).nonzero().flatten() for choice in choices.unique()]
        results = [run(data[:, upload(group, data.device)]) for group in groups]
        order = upload(torch.cat(groups).argsort(), data.device)
        return zipped(lambda *parts: wrap(torch.cat(parts, 1)[:, order], layout), results)


def _choices(module: Any, layer_type: str | None, ends: Tensor) -> Tensor:
    """Equal for sequences that get the same frequencies, and rising with the length."""
    kind, parameters = module.rope_type, module.config.rope_parameters
    if layer_type is not None:
        kind, parameters = kind[layer_type], parameters[layer_type]
    if kind == "longrope":
        return ends > parameters["original_max_position_embeddings"]
    return ends.clamp(min=module.original_max_seq_len) if "dynamic" in kind else ends * 0
