#include "attention_products.h"
#include "matmul_tile.h"

namespace njt::NJT_ISA {

template <class T>
void pair_up(T* scores, const Tile& tile, Rows<T> keys, const T* columns, Prefetcher& prefetcher) {
  tile.split_by_keys([&](Range some, Range vectors) NJT_INLINE_LAMBDA {
    const int64_t lane = vectors.begin * kLanes<T>;
    T* corner = scores + some.begin * kBlockRows<T> + lane;
    multiply(
        LeftOperand<T>{keys[some.begin], keys.stride, 1},
        RightOperand<T>{columns + lane, kBlockRows<T>}, some.size(), vectors.size() * kLanes<T>,
        keys.size, [](int64_t, int64_t) NJT_INLINE_LAMBDA { return Vec<T>{}; },
        [=](int64_t key, int64_t query, Vec<T> sum)
            NJT_INLINE_LAMBDA { store(corner + key * kBlockRows<T> + query, sum); },
        [&] { prefetcher.advance(); });
  });
}

template <class T>
void sum_over_keys(Rows<T> sums, const T* rescale, const T* weights, const Tile& tile,
                   const QueryBlock<T>& block, Rows<T> keys, Prefetcher& prefetcher) {
  tile.split_by_vectors([&](Range some, Range vectors) NJT_INLINE_LAMBDA {
    const Range lanes = block.lanes(vectors);
    const Rows<T> own = sums.from(lanes.begin);
    const T* factors = rescale + lanes.begin;
    multiply(
        LeftOperand<T>{weights + some.begin * kBlockRows<T> + lanes.begin, 1, kBlockRows<T>},
        RightOperand<T>{keys[some.begin], keys.stride}, lanes.size(), keys.width, some.size(),
        [=](int64_t query, int64_t feature) NJT_INLINE_LAMBDA {
          const Vec<T> sum = load(own[query] + feature);
          return sum * factors[query];
        },
        [=](int64_t query, int64_t feature, Vec<T> sum)
            NJT_INLINE_LAMBDA { store(own[query] + feature, sum); },
        [&] { prefetcher.advance(); });
  });
}

template <class T>
void sum_over_queries(Rows<T> sums, const T* weights, const Tile& tile, const QueryBlock<T>& block,
                      Rows<T> queries, Prefetcher& prefetcher) {
  tile.split_by_keys([&](Range some, Range vectors) NJT_INLINE_LAMBDA {
    const Range lanes = block.lanes(vectors);
    const Rows<T> own = sums.from(some.begin);
    multiply(
        LeftOperand<T>{weights + some.begin * kBlockRows<T> + lanes.begin, kBlockRows<T>, 1},
        RightOperand<T>{queries[lanes.begin], queries.stride}, some.size(), queries.width,
        lanes.size(),
        [=](int64_t key, int64_t feature) NJT_INLINE_LAMBDA { return load(own[key] + feature); },
        [=](int64_t key, int64_t feature, Vec<T> sum)
            NJT_INLINE_LAMBDA { store(own[key] + feature, sum); },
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
