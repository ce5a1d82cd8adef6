// The segment kernels against scalar loops over one column of one sequence.
#include <algorithm>
#include <numeric>

#include "harness.h"
#include "products/products.h"
#include "segments/segments.h"

namespace njt::test {
namespace {

constexpr DType kIndex = DType::kInt64;
constexpr int64_t kPaddedLength = 6;

struct Column {
  int64_t sequence, start, length, index;
  std::vector<double> values;
};

// Sorts NaN last, as PyTorch does.
bool before(double a, double b) { return !std::isnan(a) && (std::isnan(b) || a < b); }

std::vector<Column> columns_of(const Sequences& sequences, const Tensor& x) {
  std::vector<Column> columns;
  for (int64_t s = 0; s < sequences.count; ++s) {
    for (int64_t index = 0; index < x.array.size[1]; ++index) {
      Column column{s, sequences.start(s), sequences.length(s), index, {}};
      for (int64_t i = 0; i < column.length; ++i) {
        column.values.push_back(x.get(column.start + i, index));
      }
      columns.push_back(column);
    }
  }
  return columns;
}

void check_numbers(const Plan& plan, const Tensor& x) {
  const DType dtype = x.array.dtype;
  const Lengths one_each{plan.sequences.count, plan.width}, packed{x.array.size[0], plan.width};
  const Tensor sums(dtype, one_each), largest(dtype, one_each), places(kIndex, one_each);
  const Tensor running(dtype, packed), order(kIndex, packed);
  baseline::segment_sum(plan, x, sums, false);
  baseline::segment_extremum(plan, x, largest, true);
  baseline::segment_arg_extremum(plan, x, places, true);
  baseline::segment_cumsum(plan, x, running, false);
  baseline::segment_argsort(plan, x, order, false);
  for (const Column& c : columns_of(plan.sequences, x)) {
    Lengths sorted(c.length);
    std::iota(sorted.begin(), sorted.end(), 0);
    std::stable_sort(sorted.begin(), sorted.end(),
                     [&](int64_t a, int64_t b) { return before(c.values[a], c.values[b]); });
    double sum = 0;
    for (int64_t i = 0; i < c.length; ++i) {
      expect("cumsum", dtype, running.get(c.start + i, c.index), sum += c.values[i]);
      expect("argsort", kIndex, order.get(c.start + i, c.index), sorted[i]);
    }
    expect("sum", dtype, sums.get(c.sequence, c.index), sum);
    if (c.length == 0) continue;
    const auto best = std::max_element(c.values.begin(), c.values.end(), before);
    expect("amax", dtype, largest.get(c.sequence, c.index), *best);
    expect("argmax", kIndex, places.get(c.sequence, c.index), best - c.values.begin());
  }
}

void check_floats(const Plan& plan, const Tensor& x) {
  const DType dtype = x.array.dtype;
  const Lengths one_each{plan.sequences.count, plan.width}, packed{x.array.size[0], plan.width};
  const Tensor grad = Tensor::random(dtype, packed), own_grad = Tensor::random(dtype, one_each);
  const Tensor soft(dtype, packed), log_soft(dtype, packed), soft_grad(dtype, packed);
  const Tensor least(dtype, one_each), least_grad(dtype, packed);
  baseline::segment_softmax(plan, x, soft, false);
  baseline::segment_softmax(plan, x, log_soft, true);
  baseline::segment_softmax_backward(plan, grad, soft, soft_grad, false);
  baseline::segment_extremum(plan, x, least, false);
  baseline::segment_extremum_backward(plan, own_grad, x, least, least_grad);
  for (const Column& c : columns_of(plan.sequences, x)) {
    double total = 0, dot = 0, lowest = INFINITY;
    for (int64_t i = 0; i < c.length; ++i) {
      total += std::exp(c.values[i]);
      dot += grad.get(c.start + i, c.index) * soft.get(c.start + i, c.index);
      if (std::isnan(c.values[i]) || c.values[i] < lowest) lowest = c.values[i];
    }
    const double share =
        own_grad.get(c.sequence, c.index) / std::count(c.values.begin(), c.values.end(), lowest);
    for (int64_t i = 0; i < c.length; ++i) {
      const auto at = [&](const Tensor& tensor) { return tensor.get(c.start + i, c.index); };
      expect("softmax", dtype, at(soft), std::exp(at(x)) / total);
      expect("log_softmax", dtype, at(log_soft), at(x) - std::log(total));
      expect("softmax backward", dtype, at(soft_grad), at(soft) * (at(grad) - dot));
      expect("amin backward", dtype, at(least_grad), share * (at(x) == lowest));
    }
  }
}

void check_copies(const Plan& plan, const Tensor& x) {
  const DType dtype = x.array.dtype;
  const Lengths packed{x.array.size[0], plan.width};
  const Tensor rows = Tensor::random(dtype, {plan.sequences.count, plan.width});
  const Tensor padded(dtype, {plan.sequences.count, kPaddedLength, plan.width});
  const Tensor spread(dtype, packed), unpadded(dtype, packed);
  baseline::segment_broadcast(plan, rows, spread, x.item_bytes());
  baseline::to_padded(plan.sequences, x, rows.array.data, padded, x.item_bytes());
  baseline::from_padded(plan, padded, unpadded, x.item_bytes());
  for (const Column& c : columns_of(plan.sequences, x)) {
    for (int64_t i = 0; i < kPaddedLength; ++i) {
      expect("to_padded", dtype, padded.get(c.sequence, i, c.index),
             i < c.length ? c.values[i] : rows.get(0));
    }
    for (int64_t i = 0; i < c.length; ++i) {
      expect("broadcast", dtype, spread.get(c.start + i, c.index), rows.get(c.sequence, c.index));
      expect("from_padded", dtype, unpadded.get(c.start + i, c.index),
             i < kPaddedLength ? c.values[i] : 0);
    }
  }
}

// The matrix of each sequence in a (rows, width) tensor, or in a (sequences, height, width) one.
Matrices matrices_of(const Array& array, const int64_t* starts) {
  return {array.data, starts, array.stride[0], 0, array.stride[array.dims - 2], 1};
}

}  // namespace

void check_segments(DType dtype) {
  for (const int64_t width : {1, 2, 3, 4, 7, 16, 45}) {
    // A sequence of over 2^17 elements is split.
    const int64_t longest = width == 1 || width == 45 ? 140'000 / width : 150;
    const Batch batch({0, 1, 5, 2, 33, 0, longest, 8, 70});
    Tensor x = Tensor::random(dtype, {batch.sequences.total, width});
    const Plan plan(batch.sequences, width);
    if (dtype != DType::kInt64) {
      x.set(NAN, 3, width - 1);
      x.set(-INFINITY, 20);
      check_floats(plan, x);
    }
    check_numbers(plan, x);
    check_copies(plan, x);
  }
}

void check_products(DType dtype) {
  const Batch batch({3, 0, 1, 21, 1100});
  const Sequences& sequences = batch.sequences;
  const Extent ragged{sequences.offsets, 0};
  for (const auto& [depth, width] : {std::pair{5, 3}, {19, 1}, {16, 32}, {131, 37}}) {
    const Tensor x = Tensor::random(dtype, {sequences.total, depth});
    const Tensor y = Tensor::random(dtype, {sequences.total, width});
    const Tensor w = Tensor::random(dtype, {sequences.count, width, depth});
    const Tensor product(dtype, {sequences.total, width});
    const Tensor contraction(dtype, {sequences.count, depth, width});
    const Matrices xs = matrices_of(x, sequences.offsets);
    // The pair products run the same kernel, with other strides.
    baseline::multiply_sequences({dtype,
                                  sequences.count,
                                  1,
                                  ragged,
                                  {nullptr, width},
                                  {nullptr, depth},
                                  xs,
                                  matrices_of(w, nullptr).transposed(),
                                  matrices_of(product, sequences.offsets)});
    baseline::multiply_sequences({dtype,
                                  sequences.count,
                                  1,
                                  {nullptr, depth},
                                  {nullptr, width},
                                  ragged,
                                  xs.transposed(),
                                  matrices_of(y, sequences.offsets),
                                  matrices_of(contraction, nullptr)});
    for (const Column& c : columns_of(sequences, y)) {
      std::vector<double> across_rows(depth);
      for (int64_t i = 0; i < c.length; ++i) {
        double sum = 0;
        for (int64_t k = 0; k < depth; ++k) {
          sum += x.get(c.start + i, k) * w.get(c.sequence, c.index, k);
          across_rows[k] += x.get(c.start + i, k) * c.values[i];
        }
        expect("matmul", dtype, product.get(c.start + i, c.index), sum);
      }
      for (int64_t k = 0; k < depth; ++k) {
        expect("contract", dtype, contraction.get(c.sequence, k, c.index), across_rows[k]);
      }
    }
  }
}

}  // namespace njt::test
