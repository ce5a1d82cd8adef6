"""`channel_shuffle`, `pixel_shuffle` and `pixel_unshuffle`."""

from opinfo.batches import NONEMPTY_STORAGES
from opinfo.common.layers import CHANNELS, images, layer_op
from opinfo.operands import B, J
from opinfo.sample import call

PIXELS = [(B, 4, J, 2), (B, 8, 4, J), (B, J, 4, 2, 2)]

OPS = [
    layer_op("pixel_shuffle",
             lambda b: [call(x, 2) for x in (*map(b.jagged, PIXELS), images(b, (8,)))],
             layouts=NONEMPTY_STORAGES),
    layer_op("pixel_unshuffle",
             lambda b: [*(call(b.jagged(at, lengths=(2, 6, 4)), 2) for at in PIXELS),
                        call(images(b, times=2), 2)],
             layouts=NONEMPTY_STORAGES),
    layer_op("channel_shuffle native_channel_shuffle", lambda b: [call(b.jagged(CHANNELS), 2)]),
]  # fmt: skip
