#include "attention/products.h"
#include "simd/matmul_tile.h"

namespace njt::NJT_ISA {

template <class T>
NJT_FLATTEN void pair_up(T* scores, const Tile& tile, Rows<T> keys, const T* columns,
                         Prefetcher& prefetcher) {
  tile.split_by_keys([&](Range some, Range vectors) NJT_OUTER_LAMBDA {
    const int64_t lane = vectors.begin * kLanes<T>;
    T* corner = scores + some.begin * kBlockRows<T> + lane;
    multiply(
        LeftOperand<T>{keys[some.begin], keys.stride, 1},
        RightOperand<T>{columns + lane, kBlockRows<T>}, Output<T>{corner, kBlockRows<T>},
        some.size(), vectors.size() * kLanes<T>, keys.size,
        [](const T*, int64_t) NJT_INLINE_LAMBDA { return Vec<T>{}; }, StoreSums{},
        [&] { prefetcher.advance(); });
  });
}

template <class T>
NJT_FLATTEN void sum_over_keys(Rows<T> sums, const T* rescale, const T* weights, const Tile& tile,
                               const QueryBlock<T>& block, Rows<T> keys, Prefetcher& prefetcher) {
  tile.split_by_vectors([&](Range some, Range vectors) NJT_OUTER_LAMBDA {
    const Range lanes = block.lanes(vectors);
    const T* factors = rescale + lanes.begin;
    multiply(
        LeftOperand<T>{weights + some.begin * kBlockRows<T> + lanes.begin, 1, kBlockRows<T>},
        RightOperand<T>{keys[some.begin], keys.stride}, Output<T>{sums[lanes.begin], sums.stride},
        lanes.size(), keys.width, some.size(),
        [=](const T* sum, int64_t query) NJT_INLINE_LAMBDA { return load(sum) * factors[query]; },
        StoreSums{}, [&] { prefetcher.advance(); });
  });
}

template <class T>
NJT_FLATTEN void sum_over_queries(Rows<T> sums, const T* weights, const Tile& tile,
                                  const QueryBlock<T>& block, Rows<T> queries,
                                  Prefetcher& prefetcher) {
  tile.split_by_keys([&](Range some, Range vectors) NJT_OUTER_LAMBDA {
    const Range lanes = block.lanes(vectors);
    multiply(
        LeftOperand<T>{weights + some.begin * kBlockRows<T> + lanes.begin, kBlockRows<T>, 1},
        RightOperand<T>{queries[lanes.begin], queries.stride},
        Output<T>{sums[some.begin], sums.stride}, some.size(), queries.width, lanes.size(),
        [](const T* sum, int64_t) NJT_INLINE_LAMBDA { return load(sum); }, StoreSums{},
        [&] { prefetcher.advance(); });
  });
}

template decltype(pair_up<float>) pair_up<float>;
template decltype(pair_up<double>) pair_up<double>;
template decltype(sum_over_keys<float>) sum_over_keys<float>;
template decltype(sum_over_keys<double>) sum_over_keys<double>;
template decltype(sum_over_queries<float>) sum_over_queries<float>;
template decltype(sum_over_queries<double>) sum_over_queries<double>;

}  // namespace njt::NJT_ISA
