"""`cosine_similarity` and `pairwise_distance`."""

from opinfo.batches import FEATURES_LAST
from opinfo.common.dims import along_any_dim
from opinfo.entry import WIDE_FLOATS, Op
from opinfo.sample import call

OPS = [
    Op("cosine_similarity", along_any_dim, dtypes=WIDE_FLOATS),
    Op("pairwise_distance", lambda b: [call(b.jagged(), b.other())], dtypes=WIDE_FLOATS,
       layouts=FEATURES_LAST),
]  # fmt: skip
