"""Rules for `torch.nn.functional`, in files named as those of `torch.nn.modules`."""

from njt.ops.nn import (  # noqa: F401
    activation,
    adaptive_pooling,
    conv,
    ctc_loss,
    distance,
    dropout,
    embedding,
    fold,
    grid_sample,
    linear,
    loss,
    normalization,
    padding,
    pooling,
    rnn,
    shuffle,
    softmax,
    upsampling,
)
