// Deals a batch of products to threads: small ones in runs of sequences, and large ones in tiles.
// The division depends only on the sizes, never on the number of threads.
#include "products/gemm.h"
#include "products/products.h"
#include "runtime/parallel.h"
#include "segments/plan.h"

namespace njt::NJT_ISA {
namespace {

// Costs are in multiplications, as doubles so that they cannot overflow.
constexpr double kLeastShare = 1 << 19;
constexpr int kWantedTasks = 64;
constexpr int kSharesBeforeSplit = 4;

NJT_INLINE double cost_of(Sizes sizes) {
  // The margins stand for loading, storing and lanes left empty.
  return (sizes.rows + 4.0) * (sizes.columns + 8.0) * (sizes.depth + 4.0);
}

// The largest part of a product that costs about `share`. Depth is cut last, since its slices must
// be stored and added afterwards.
Sizes tile_of(Sizes tile, double share) {
  constexpr int64_t kMultiple = 64, kDepthHandicap = 8;
  while (cost_of(tile) > share) {
    const int64_t side = larger(larger(tile.rows, tile.columns), kMultiple);
    const bool cuts_depth = tile.depth / kDepthHandicap > side;
    int64_t& size = cuts_depth ? tile.depth : tile.rows >= tile.columns ? tile.rows : tile.columns;
    if (size <= kMultiple) break;
    size = round_up(size / 2, kMultiple);
  }
  return {larger(tile.rows, 1), larger(tile.columns, 1), larger(tile.depth, 1)};
}

template <class Stored>
struct Batch : Products {
  using T = Accumulator<Stored>;

  NJT_INLINE Sizes sizes_of(int64_t sequence) const {
    return {rows.of(sequence), columns.of(sequence), depth.of(sequence)};
  }
  NJT_INLINE double cost(int64_t sequence) const { return groups * cost_of(sizes_of(sequence)); }

  NJT_INLINE static View<Stored> view(const Matrices& matrices, int64_t sequence, int64_t group) {
    const int64_t start = matrices.starts ? matrices.starts[sequence] : sequence;
    return {static_cast<Stored*>(matrices.data) + start * matrices.start_stride +
                group * matrices.group_stride,
            matrices.row_stride * matrices.row_scale.of(sequence),
            matrices.column_stride * matrices.column_scale.of(sequence)};
  }

  void multiply_whole(int64_t sequence, Workspace<T>& room) const {
    for (int64_t group = 0; group < groups; ++group) {
      gemm(view(left, sequence, group), view(right, sequence, group), view(out, sequence, group),
           sizes_of(sequence), room);
    }
  }

  void multiply_on_all_threads(int64_t sequence, double share) const {
    const Sizes sizes = sizes_of(sequence), tile = tile_of(sizes, share);
    const int64_t down = divide_up(sizes.rows, tile.rows);
    const int64_t across = divide_up(sizes.columns, tile.columns);
    const int64_t slices = larger(divide_up(sizes.depth, tile.depth), 1);
    const int64_t area = sizes.rows * sizes.columns;
    const Buffer partial(slices > 1 ? groups * slices * area : 0, sizeof(T));

    parallel_for(groups * slices * down * across, [&](int64_t item) {
      const int64_t column = item % across * tile.columns, row = item / across % down * tile.rows;
      const int64_t layer = item / across / down;
      const int64_t group = layer / slices, step = layer % slices * tile.depth;
      const Sizes part{smaller(tile.rows, sizes.rows - row),
                       smaller(tile.columns, sizes.columns - column),
                       smaller(tile.depth, sizes.depth - step)};
      const View<Stored> a = view(left, sequence, group).from(row, step);
      const View<Stored> b = view(right, sequence, group).from(step, column);
      if (slices == 1) {
        gemm(a, b, view(out, sequence, group).from(row, column), part, Workspace<T>::get());
      } else {
        const View<T> to{partial.as<T>() + layer * area, sizes.columns, 1};
        gemm(a, b, to.from(row, column), part, Workspace<T>::get());
      }
    });
    if (slices == 1) return;

    parallel_for(groups * sizes.rows, [&](int64_t item) {
      const int64_t group = item / sizes.rows, row = item % sizes.rows;
      for (int64_t column = 0; column < sizes.columns; column += kLanes<T>) {
        const int64_t count = smaller(kLanes<T>, sizes.columns - column);
        const T* from = partial.as<T>() + group * slices * area + row * sizes.columns + column;
        Vec<T> sum{};
        for (int64_t slice = 0; slice < slices; ++slice)
          sum += load_first(from + slice * area, count);
        store_first(view(out, sequence, group).at(row, column), sum, count);
      }
    });
  }

  void multiply_all() const {
    double total = 0;
    for (int64_t sequence = 0; sequence < sequences; ++sequence) total += cost(sequence);
    const double share = total / kWantedTasks > kLeastShare ? total / kWantedTasks : kLeastShare;
    const double most = kSharesBeforeSplit * share;

    // Each task but the last costs at least a share.
    int64_t bounds[kWantedTasks + 2] = {}, tasks = 0;
    double pending = 0;
    for (int64_t sequence = 0; sequence < sequences; ++sequence) {
      if (cost(sequence) > most) {
        multiply_on_all_threads(sequence, share);
      } else if ((pending += cost(sequence)) >= share && tasks < kWantedTasks) {
        bounds[++tasks] = sequence + 1;
        pending = 0;
      }
    }
    if (bounds[tasks] < sequences) bounds[++tasks] = sequences;

    parallel_for(tasks, [&](int64_t task) {
      Workspace<T>& room = Workspace<T>::get();
      for (int64_t sequence = bounds[task]; sequence < bounds[task + 1]; ++sequence) {
        if (cost(sequence) <= most) multiply_whole(sequence, room);
      }
    });
  }
};

}  // namespace

void multiply_sequences(const Products& products) {
  with_floating_type(products.dtype,
                     [&](auto stored) { Batch<decltype(stored)>{products}.multiply_all(); });
}

}  // namespace njt::NJT_ISA
