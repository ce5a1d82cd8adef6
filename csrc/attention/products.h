// The three matrix products of a tile, on rows in scratch memory.
#pragma once

#include "attention/operand.h"
#include "attention/prefetch.h"

namespace njt::NJT_ISA {

// scores[key][query] = keys[key] . queries[query], where `columns` holds the queries transposed.
// `scale` is the one that the queries were read with.
template <class T>
void pair_up(T* scores, const Tile& tile, const Operand<T>& keys, const T* columns, T scale,
             Prefetcher& prefetcher);

// sums[query] = sums[query] * rescale[query] + the sum of weights[key][query] * keys[key]
// It may overwrite the weights.
template <class T>
void sum_over_keys(Rows<T> sums, const T* rescale, T* weights, const Tile& tile,
                   const QueryBlock<T>& block, const Operand<T>& keys, Prefetcher& prefetcher);

// sums[key] += the sum of weights[key][query] * queries[query]
// It may overwrite `spare`, a tile, which may be the weights themselves.
template <class T>
void sum_over_queries(Rows<T> sums, const T* weights, T* spare, const Tile& tile,
                      const QueryBlock<T>& block, const Operand<T>& queries,
                      Prefetcher& prefetcher);

}  // namespace njt::NJT_ISA
