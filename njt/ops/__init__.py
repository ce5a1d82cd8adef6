"""The rules, one module per family. Importing a module registers its rules."""

from njt.ops import conversions as conversions
from njt.ops import embeddings as embeddings
from njt.ops import extending as extending
from njt.ops import factories as factories
from njt.ops import gathering as gathering
from njt.ops import index_along as index_along
from njt.ops import indexing as indexing
from njt.ops import joining as joining
from njt.ops import layers as layers
from njt.ops import losses as losses
from njt.ops import masks as masks
from njt.ops import per_sequence as per_sequence
from njt.ops import pointwise as pointwise
from njt.ops import products as products
from njt.ops import rearranging as rearranging
from njt.ops import reductions as reductions
from njt.ops import reshaping as reshaping
from njt.ops import scans as scans
from njt.ops import slicing as slicing
from njt.ops import sorting as sorting
from njt.ops import splitting as splitting
from njt.ops import triangles as triangles
from njt.ops import views as views
