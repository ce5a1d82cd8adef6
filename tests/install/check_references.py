"""An njt that was installed without its kernels warns once, and gives dense's results."""

import importlib.metadata
import sys
import sysconfig
import warnings

import torch

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import njt
    from njt.kernels.common import native

    assert njt.__file__.startswith(sys.prefix), njt.__file__
    assert njt.__version__ == importlib.metadata.version("njt")
    assert native.instruction_sets() == ()

    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True).double()
    sequences = [torch.randn(length, 16, dtype=torch.float64) for length in (3, 40, 17)]

    def pooled(x):
        hidden = layer(x)
        return (hidden.softmax(1) * hidden.cumsum(1)).sum(1)

    results = (
        pooled(njt.nested_tensor(sequences)),
        torch.cat([pooled(sequence[None]) for sequence in sequences]),
    )
    torch.testing.assert_close(*results)
    torch.testing.assert_close(
        *(torch.autograd.grad(result.sum(), layer.self_attn.in_proj_weight) for result in results)
    )

messages = [str(warning.message) for warning in caught if "CPU kernels" in str(warning.message)]
remedy = "not free-threaded" if sysconfig.get_config_var("Py_GIL_DISABLED") else "GCC or Clang"
assert len(messages) == 1 and remedy in messages[0], messages
print("Works, and warns once:", messages[0])
