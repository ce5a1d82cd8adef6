// The three matrix products of a tile, on rows in scratch memory.
#pragma once

#include "attention/prefetch.h"
#include "attention/rows.h"

namespace njt::NJT_ISA {

// scores[key][query] = keys[key] . queries[query], where `columns` holds the queries transposed.
template <class T>
void pair_up(T* scores, const Tile& tile, Rows<T> keys, const T* columns, Prefetcher& prefetcher);

// sums[query] = sums[query] * rescale[query] + the sum of weights[key][query] * keys[key]
template <class T>
void sum_over_keys(Rows<T> sums, const T* rescale, const T* weights, const Tile& tile,
                   const QueryBlock<T>& block, Rows<T> keys, Prefetcher& prefetcher);

// sums[key] += the sum of weights[key][query] * queries[query]
template <class T>
void sum_over_queries(Rows<T> sums, const T* weights, const Tile& tile, const QueryBlock<T>& block,
                      Rows<T> queries, Prefetcher& prefetcher);

}  // namespace njt::NJT_ISA
