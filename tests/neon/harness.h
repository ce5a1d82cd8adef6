// Tensors and comparisons for checking the kernels without Python.
#pragma once

#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "runtime/sequences.h"

namespace njt::test {

using Lengths = std::vector<int64_t>;

// A contiguous tensor. Its conversions are the compiler's, so they share nothing with the kernels.
class Tensor {
 public:
  Tensor(DType dtype, const Lengths& shape);
  Tensor(const Tensor&) = delete;
  Tensor(Tensor&&) = default;
  // Multiples of 1/4 from -1.5 to 1.5, which every dtype holds exactly; for int64, whole numbers.
  static Tensor random(DType dtype, const Lengths& shape);

  double get(int64_t i, int64_t j = 0, int64_t k = 0) const;
  void set(double value, int64_t i, int64_t j = 0, int64_t k = 0);
  int64_t item_bytes() const;
  operator const Array&() const { return array; }

  Array array;

 private:
  std::vector<double> memory_;
};

struct Batch {
  explicit Batch(const Lengths& lengths);

  Tensor offsets;
  Sequences sequences;
};

// Counts a failure unless `actual` is `expected`, up to the rounding of `dtype`.
void expect(const char* what, DType dtype, double actual, double expected);

void check_segments(DType dtype);
void check_products(DType dtype);
void check_attention(DType dtype);

}  // namespace njt::test
