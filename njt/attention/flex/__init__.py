"""`flex_attention`: attention whose scores and mask are the user's own functions."""

import torch
from torch import Tensor

from njt._torch import dynamo
from njt.attention import facts
from njt.attention.backends.own import tiled as tiled_backend
from njt.attention.call import Call
from njt.attention.flex import compiled, routes
from njt.attention.flex.routes import Mod
from njt.attention.flex.trace import Recording
from njt.attention.operands import Operands, pack_operands
from njt.attention.statistics import AuxOutput, AuxRequest, requested, with_aux
from njt.core.errors import explaining
from njt.core.structure.ragged import Ragged
from njt.kernels.attention.ops import Results
from njt.kernels.attention.options import Options


def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    *,
    scale: float | None = None,
    return_aux: AuxRequest | None = None,
) -> Tensor | tuple[Tensor, AuxOutput]:
    """Compute attention within each sequence, with your own change to the scores or your own mask.

    Both functions take 0-dim tensors, and must not branch on them. `b` is the sequence and `h` the
    query head. `i` and `j` count queries and keys from the start of the sequence. All four are
    int64.

    The functions may capture NumPy arrays and dense tensors, and the tensors get gradients. To
    look up a jagged `t`, capture `values, starts = t.packed()` and use `values[starts[b] + i]`.
    The other arguments are those of `varlen_attention`.

    Args:
        score_mod: `score_mod(score, b, h, i, j)` returns what to use in place of a scaled `q . k`.
        mask_mod: `mask_mod(b, h, i, j)` returns True where the query sees the key.

    Examples:
        >>> q = njt.nested_tensor([torch.randn(2, n, 8) for n in (3, 5)], jagged_dim=2)
        >>> out = njt.flex_attention(q, q, q, mask_mod=lambda b, h, i, j: i >= j)
        >>> torch.allclose(out, njt.varlen_attention(q, q, q, causal=True), atol=1e-6)
        True
    """
    if torch.compiler.is_dynamo_compiling():
        if q.device.type == "cpu" and compiled.can_trace():
            results = compiled.trace(q, k, v, score_mod, mask_mod, scale)
            return with_aux(
                [x for x, keep in zip(results, (True, *requested(return_aux))) if keep], return_aux
            )
        dynamo.break_graph()
    return _flex_attention(q, k, v, score_mod, mask_mod, scale, return_aux)


@explaining("njt.flex_attention", shown=3)
def _flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Mod | None,
    mask_mod: Mod | None,
    scale: float | None,
    return_aux: AuxRequest | None,
) -> Tensor | tuple[Tensor, AuxOutput]:
    for name, mod in ("score_mod", score_mod), ("mask_mod", mask_mod):
        if mod is not None and not callable(mod):
            raise TypeError(f"{name} must be a function, got a {type(mod).__name__}")
    wanted = requested(return_aux)
    operands = pack_operands(q, k, v, grouped=True).without_gaps()
    results = _attend(operands, score_mod, mask_mod, scale, wanted)
    kept = [result for result, keep in zip(results, (True, *wanted)) if keep and result is not None]
    return with_aux([operands.restore(result) for result in kept], return_aux)


def _attend(
    operands: Operands,
    score_mod: Mod | None,
    mask_mod: Mod | None,
    scale: float | None,
    wanted: tuple[bool, bool],
) -> Results:
    q, k, v, queries, keys, *_ = operands
    if q.is_meta:  # there is nothing to give the functions, and the shapes do not depend on them
        options = Options(want_lse=True, want_max_scores=True)
        return tiled_backend.run(Call(q, k, v, queries, keys, options))
    scale = max(q.shape[2], 1) ** -0.5 if scale is None else scale
    if q.dtype is not torch.float64 and facts.gpu_capability(q.device) is not None:
        from njt.attention.flex import blocks  # slow to import

        if blocks.has_work(q, v, queries, keys) and _can_be_fused(score_mod, q, queries, keys):
            return blocks.attend(q, k, v, queries, keys, score_mod, mask_mod, scale, *wanted)
    return routes.attend(q, k, v, queries.offsets, keys.offsets, score_mod, mask_mod, scale)


def _can_be_fused(score_mod: Mod | None, q: Tensor, queries: Ragged, keys: Ragged) -> bool:
    """Inductor gives a captured tensor a gradient only if it is looked up, and only once."""
    if score_mod is None or not torch.is_grad_enabled():
        return True
    paired = int((queries.host_lengths * keys.host_lengths).argmax())
    indices = (q.new_full((), n, dtype=torch.int64) for n in (paired, 0, 0, 0))
    examples = q.new_zeros((), dtype=torch.float32), *indices
    return Recording("score_mod", score_mod, examples).looks_up_what_it_learns_once()


# After the break, Dynamo would try to compile the call as a frame of its own.
dynamo.skip_frames([flex_attention.__code__])
