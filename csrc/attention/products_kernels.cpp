#include "attention/products.h"

namespace njt::NJT_ISA {
namespace {

// The weights of a product, and the rows that they weigh, with `depth` terms in each sum.
template <class T>
struct Weighted {
  const T* weights;
  RightOperand<T> rows;
  int64_t depth;
};

#if !defined(NJT_BFLOAT16_PAIRS)

template <class T>
NJT_INLINE Weighted<T> along_keys(T* weights, Range some, Range lanes, const Operand<T>& keys) {
  return {weights + some.begin * kBlockRows<T> + lanes.begin,
          {keys.rows[some.begin], keys.rows.stride},
          some.size()};
}

template <class T>
NJT_INLINE Weighted<T> along_queries(const T* weights, T*, Range some, Range lanes,
                                     const Operand<T>& queries) {
  return {weights + some.begin * kBlockRows<T> + lanes.begin,
          {queries.rows[lanes.begin], queries.rows.stride},
          lanes.size()};
}

#else

// Both round the weights to bfloat16, as PyTorch's kernel does. Their ranges begin at even places.

NJT_NOINLINE Weighted<float> along_keys(float* weights, Range some, Range lanes,
                                        const Operand<float>& keys) {
  constexpr int kRows = kBlockRows<float>;
  float* const corner = weights + some.begin * kRows + lanes.begin;
  const auto pair = [&](int64_t key, bool has_partner) NJT_INLINE_LAMBDA {
    for (int64_t lane = 0; lane < lanes.size(); lane += kLanes<float>) {
      const float* even = corner + key * kRows + lane;
      const Vec<float> odd = has_partner ? load(even + kRows) : Vec<float>{};
      store(corner + key / 2 * kRows + lane,
            interleave_halves(__m512i(_mm512_cvtne2ps_pbh(odd, load(even)))));
    }
  };
  int64_t key = 0;
  for (; key + 1 < some.size(); key += 2) pair(key, true);
  if (key < some.size()) pair(key, false);
  return {
      corner, {keys.row_pairs[some.begin / 2], keys.row_pairs.stride}, divide_up(some.size(), 2)};
}

NJT_NOINLINE Weighted<float> along_queries(const float* weights, float* spare, Range some,
                                           Range lanes, const Operand<float>& queries) {
  constexpr int kRows = kBlockRows<float>, kWidth = kLanes<float>;
  static_assert(kRows == 4 * kWidth);
  // Spare lanes may hold anything, and the last query's partner must be zero.
  const uint64_t real = ~uint64_t{0} >> (kRows - lanes.size());
  float* const corner = spare + some.begin * kRows;
  for (int64_t key = 0; key < some.size(); ++key) {
    const float* from = weights + (some.begin + key) * kRows + lanes.begin;
    for (int64_t lane = 0; lane < lanes.size(); lane += 2 * kWidth) {
      const auto part = [&](int64_t at) NJT_INLINE_LAMBDA {
        return _mm512_maskz_load_ps(static_cast<__mmask16>(real >> at), from + at);
      };
      store(corner + key * (kRows / 2) + lane / 2,
            Vec<float>(_mm512_cvtne2ps_pbh(part(lane + kWidth), part(lane))));
    }
  }
  return {corner,
          {queries.row_pairs[lanes.begin / 2], queries.row_pairs.stride},
          divide_up(lanes.size(), 2)};
}

#endif

}  // namespace

template <class T>
NJT_FLATTEN void pair_up(T* scores, const Tile& tile, const Operand<T>& operand, const T* columns,
                         T scale, Prefetcher& prefetcher) {
  const Rows<T> keys = operand.rows;
  const auto finish = [=](auto& sums) NJT_INLINE_LAMBDA {
    sums.for_each([=](Vec<T> sum, T* place, int, bool)
                      NJT_INLINE_LAMBDA { store(place, kInPairs ? sum * scale : sum); });
  };
  tile.split_by_keys([&](Range some, Range vectors) NJT_OUTER_LAMBDA {
    const int64_t lane = vectors.begin * kLanes<T>;
    T* corner = scores + some.begin * kBlockRows<T> + lane;
    multiply(
        Left<T>{LeftOperand<T>{keys[some.begin], keys.stride, 1}},
        RightOperand<T>{columns + lane, kBlockRows<T>}, Output<T>{corner, kBlockRows<T>},
        some.size(), vectors.size() * kLanes<T>, keys.size,
        [](const T*, int64_t) NJT_INLINE_LAMBDA { return Vec<T>{}; }, finish,
        [&] { prefetcher.advance(); });
  });
}

template <class T>
NJT_FLATTEN void sum_over_keys(Rows<T> sums, const T* rescale, T* weights, const Tile& tile,
                               const QueryBlock<T>& block, const Operand<T>& keys,
                               Prefetcher& prefetcher) {
  tile.split_by_vectors([&](Range some, Range vectors) NJT_OUTER_LAMBDA {
    const Range lanes = block.lanes(vectors);
    const T* factors = rescale + lanes.begin;
    const Weighted<T> terms = along_keys(weights, some, lanes, keys);
    multiply(
        Left<T>{LeftOperand<T>{terms.weights, 1, kBlockRows<T>}}, terms.rows,
        Output<T>{sums[lanes.begin], sums.stride}, lanes.size(), sums.width, terms.depth,
        [=](const T* sum, int64_t query) NJT_INLINE_LAMBDA { return load(sum) * factors[query]; },
        StoreSums{}, [&] { prefetcher.advance(); });
  });
}

template <class T>
NJT_FLATTEN void sum_over_queries(Rows<T> sums, const T* weights, T* spare, const Tile& tile,
                                  const QueryBlock<T>& block, const Operand<T>& queries,
                                  Prefetcher& prefetcher) {
  tile.split_by_keys([&](Range some, Range vectors) NJT_OUTER_LAMBDA {
    const Weighted<T> terms = along_queries(weights, spare, some, block.lanes(vectors), queries);
    multiply(
        Left<T>{LeftOperand<T>{terms.weights, kBlockRows<T> / (kInPairs ? 2 : 1), 1}}, terms.rows,
        Output<T>{sums[some.begin], sums.stride}, some.size(), sums.width, terms.depth,
        [](const T* sum, int64_t) NJT_INLINE_LAMBDA { return load(sum); }, StoreSums{},
        [&] { prefetcher.advance(); });
  });
}

template decltype(pair_up<float>) pair_up<float>;
template decltype(sum_over_keys<float>) sum_over_keys<float>;
template decltype(sum_over_queries<float>) sum_over_queries<float>;
#if !defined(NJT_BFLOAT16_PAIRS)
template decltype(pair_up<double>) pair_up<double>;
template decltype(sum_over_keys<double>) sum_over_keys<double>;
template decltype(sum_over_queries<double>) sum_over_queries<double>;
#endif

}  // namespace njt::NJT_ISA
