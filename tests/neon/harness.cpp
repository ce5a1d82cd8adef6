#include "harness.h"

#include <cstdio>

#include "runtime/parallel.h"
#include "runtime/scratch.h"

namespace njt {

// These two stand in for csrc/runtime/parallel.cpp and csrc/runtime/scratch.cpp, which need Python.
void run_work_queue(int64_t items, void (*run)(void*, int64_t), void* context) {
  for (int64_t item = 0; item < items; ++item) run(context, item);
}

void* thread_scratch(size_t bytes) {
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  static std::vector<Line> memory;
  if (memory.size() * kCacheLine <= bytes) memory.resize(bytes / kCacheLine + 1);
  return memory.data();
}

namespace test {
namespace {

int64_t comparisons = 0, failures = 0;

}  // namespace

Tensor::Tensor(DType dtype, const Lengths& shape) {
  array.given = true;
  array.dtype = dtype;
  array.dims = shape.size();
  int64_t count = 1;
  for (int dim = array.dims - 1; dim >= 0; --dim) {
    array.size[dim] = shape[dim];
    array.stride[dim] = count;
    count *= shape[dim];
  }
  memory_.resize(count + 1);
  array.data = memory_.data();
  // All ones are NaN, which exposes elements that a kernel leaves unwritten.
  std::memset(array.data, 0xff, count * sizeof(double));
}

Tensor Tensor::random(DType dtype, const Lengths& shape) {
  static std::mt19937 generator(0);
  Tensor tensor(dtype, shape), flat(dtype, {shape[0] * tensor.array.stride[0]});
  flat.array.data = tensor.array.data;
  for (int64_t i = 0; i < flat.array.size[0]; ++i) {
    flat.set((generator() % 13 - 6.0) / (dtype == DType::kInt64 ? 1 : 4), i);
  }
  return tensor;
}

int64_t Tensor::item_bytes() const {
  if (array.dtype == DType::kFloat64 || array.dtype == DType::kInt64) return 8;
  return array.dtype == DType::kFloat32 ? 4 : 2;
}

double Tensor::get(int64_t i, int64_t j, int64_t k) const {
  if (array.dtype == DType::kFloat32) return *array.at<float>(i, j, k);
  if (array.dtype == DType::kFloat64) return *array.at<double>(i, j, k);
  if (array.dtype == DType::kFloat16) return *array.at<__fp16>(i, j, k);
  if (array.dtype == DType::kInt64) return *array.at<int64_t>(i, j, k);
  const uint32_t bits = uint32_t{*array.at<uint16_t>(i, j, k)} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

void Tensor::set(double value, int64_t i, int64_t j, int64_t k) {
  if (array.dtype == DType::kFloat32) *array.at<float>(i, j, k) = value;
  if (array.dtype == DType::kFloat64) *array.at<double>(i, j, k) = value;
  if (array.dtype == DType::kFloat16) *array.at<__fp16>(i, j, k) = value;
  if (array.dtype == DType::kInt64) *array.at<int64_t>(i, j, k) = value;
  if (array.dtype == DType::kBFloat16) {
    const float single = value;
    uint32_t bits;
    std::memcpy(&bits, &single, sizeof(bits));
    *array.at<uint16_t>(i, j, k) = bits >> 16;
  }
}

Batch::Batch(const Lengths& lengths) : offsets(DType::kInt64, {int64_t(lengths.size()) + 1}) {
  int64_t total = 0, index = 0;
  offsets.set(0, 0);
  for (const int64_t length : lengths) offsets.set(total += length, ++index);
  sequences = checked_packed_sequences("test", offsets, total);
}

void expect(const char* what, DType dtype, double actual, double expected) {
  constexpr double kTolerances[] = {1e-5, 1e-12, 1.6e-2, 2e-3, 0};  // In the order of DType.
  const double tolerance = kTolerances[static_cast<int>(dtype)] * (1 + std::abs(expected));
  ++comparisons;
  if (actual == expected || (std::isnan(actual) && std::isnan(expected))) return;
  if (std::isfinite(expected) && std::abs(actual - expected) <= tolerance) return;
  if (++failures <= 20) {
    std::printf("%s, dtype %d: got %g, expected %g\n", what, int(dtype), actual, expected);
  }
}

}  // namespace test
}  // namespace njt

int main() {
  using namespace njt;
  test::check_segments(DType::kInt64);
  for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kBFloat16, DType::kFloat16}) {
    test::check_segments(dtype);
    test::check_products(dtype);
    test::check_attention(dtype);
  }
  std::printf("%ld of %ld comparisons failed\n", test::failures, test::comparisons);
  return test::failures > 0;
}
