// Python's entries to the kernels of segments/segments.h. They trust no size and no offset.
#include "segments/segments.h"

#include "runtime/binding.h"

namespace njt {
namespace {

using UnaryKernel = void (*)(const Plan&, const Array&, const Array&, bool);

enum class Rows { kOnePerSequence, kPacked };
enum class Elements { kValues, kPositions };

// Checks a matrix of packed rows against its offsets.
Sequences sequences_of(const char* name, const Array& packed, const Array& offsets) {
  check_matrix(name, packed, packed.size[0], packed.size[1], packed.dtype);
  return checked_packed_sequences(name, offsets, packed.size[0]);
}

// Takes the arguments (values, offsets, out, option).
PyObject* call_unary(const char* name, Arguments& args, UnaryKernel kernel, Rows rows,
                     Elements elements) {
  const Array values = args.array(), offsets = args.array(), out = args.array();
  const bool option = args.flag();
  args.finish();
  const Sequences sequences = sequences_of(name, values, offsets);
  check_matrix(name, out, rows == Rows::kPacked ? sequences.total : sequences.count, values.size[1],
               elements == Elements::kValues ? values.dtype : DType::kInt64);
  without_gil([&] { kernel(Plan(sequences, values.size[1]), values, out, option); });
  return none();
}

int64_t read_groups(const char* name, Arguments& args, const Array& values) {
  const int64_t groups = args.integer();
  require(values.dtype == DType::kFloat32 && groups > 0 && values.size[1] % groups == 0, name,
          ": expected float32 channels that divide into ", groups, " groups");
  return groups;
}

void check_padded(const char* name, const Array& padded, int64_t count, const Array& packed) {
  require(padded.dims == 3 && padded.size[0] == count && padded.size[2] == packed.size[1] &&
              padded.dtype == packed.dtype,
          name, ": expected ", count, " padded sequences of width ", packed.size[1]);
  require(count == 0 || padded.size[1] == 0 || padded.size[2] <= 1 || padded.stride[2] == 1, name,
          ": rows must be contiguous");
}

}  // namespace

NJT_FUNCTION(segment_sum) {
  return call_unary("segment_reduce", args, NJT_CURRENT_ISA(segment_sum), Rows::kOnePerSequence,
                    Elements::kValues);
}

NJT_FUNCTION(segment_extremum) {
  return call_unary("segment_reduce", args, NJT_CURRENT_ISA(segment_extremum),
                    Rows::kOnePerSequence, Elements::kValues);
}

NJT_FUNCTION(segment_arg_extremum) {
  return call_unary("segment_argreduce", args, NJT_CURRENT_ISA(segment_arg_extremum),
                    Rows::kOnePerSequence, Elements::kPositions);
}

NJT_FUNCTION(segment_softmax) {
  return call_unary("segment_softmax", args, NJT_CURRENT_ISA(segment_softmax), Rows::kPacked,
                    Elements::kValues);
}

NJT_FUNCTION(segment_cumsum) {
  return call_unary("segment_scan", args, NJT_CURRENT_ISA(segment_cumsum), Rows::kPacked,
                    Elements::kValues);
}

NJT_FUNCTION(segment_prod) {
  return call_unary("segment_reduce", args, NJT_CURRENT_ISA(segment_prod), Rows::kOnePerSequence,
                    Elements::kValues);
}

NJT_FUNCTION(segment_cumprod) {
  return call_unary("segment_scan", args, NJT_CURRENT_ISA(segment_cumprod), Rows::kPacked,
                    Elements::kValues);
}

NJT_FUNCTION(segment_logcumsumexp) {
  return call_unary("segment_scan", args, NJT_CURRENT_ISA(segment_logcumsumexp), Rows::kPacked,
                    Elements::kValues);
}

NJT_FUNCTION(segment_argscan) {
  return call_unary("segment_argscan", args, NJT_CURRENT_ISA(segment_argscan), Rows::kPacked,
                    Elements::kPositions);
}

NJT_FUNCTION(segment_recurrence) {
  const char* name = "segment_recurrence";
  const Array factors = args.array(), terms = args.array();
  const Array offsets = args.array(), out = args.array();
  const bool reverse = args.flag();
  args.finish();
  const Sequences sequences = sequences_of(name, terms, offsets);
  const int64_t width = terms.size[1];
  for (const Array& other : {factors, out})
    check_matrix(name, other, sequences.total, width, terms.dtype);
  without_gil([&] {
    NJT_CURRENT_ISA(segment_recurrence)(Plan(sequences, width), factors, terms, out, reverse);
  });
  return none();
}

NJT_FUNCTION(segment_argsort) {
  return call_unary("segment_argsort", args, NJT_CURRENT_ISA(segment_argsort), Rows::kPacked,
                    Elements::kPositions);
}

NJT_FUNCTION(segment_extremum_backward) {
  const char* name = "segment_extremum_backward";
  const Array grad = args.array(), values = args.array(), result = args.array();
  const Array offsets = args.array(), out = args.array();
  args.finish();
  const Sequences sequences = sequences_of(name, values, offsets);
  const int64_t width = values.size[1];
  check_matrix(name, grad, sequences.count, width, values.dtype);
  check_matrix(name, result, sequences.count, width, values.dtype);
  check_matrix(name, out, sequences.total, width, values.dtype);
  without_gil([&] {
    NJT_CURRENT_ISA(segment_extremum_backward)(Plan(sequences, width), grad, values, result, out);
  });
  return none();
}

NJT_FUNCTION(segment_softmax_backward) {
  const char* name = "segment_softmax_backward";
  const Array grad = args.array(), result = args.array();
  const Array offsets = args.array(), out = args.array();
  const bool log = args.flag();
  args.finish();
  const Sequences sequences = sequences_of(name, grad, offsets);
  const int64_t width = grad.size[1];
  check_matrix(name, result, sequences.total, width, grad.dtype);
  check_matrix(name, out, sequences.total, width, grad.dtype);
  without_gil([&] {
    NJT_CURRENT_ISA(segment_softmax_backward)(Plan(sequences, width), grad, result, out, log);
  });
  return none();
}

NJT_FUNCTION(segment_group_norm) {
  const char* name = "segment_group_norm";
  const Array values = args.array(), parameters = args.array();
  const Array offsets = args.array(), out = args.array();
  const int64_t groups = read_groups(name, args, values), width = values.size[1];
  const double eps = args.real();
  args.finish();
  const Sequences sequences = sequences_of(name, values, offsets);
  check_matrix(name, parameters, 2, width, values.dtype);
  check_matrix(name, out, sequences.total, width, values.dtype);
  without_gil([&] {
    NJT_CURRENT_ISA(segment_group_norm)(Plan(sequences, width), values, parameters, out, groups,
                                        eps);
  });
  return none();
}

NJT_FUNCTION(segment_group_norm_backward) {
  const char* name = "segment_group_norm_backward";
  const Array grad = args.array(), values = args.array(), weight = args.array();
  const Array offsets = args.array(), out = args.array(), sums = args.array();
  const int64_t groups = read_groups(name, args, values), width = values.size[1];
  const double eps = args.real();
  args.finish();
  const Sequences sequences = sequences_of(name, values, offsets);
  for (const Array& other : {grad, out})
    check_matrix(name, other, sequences.total, width, values.dtype);
  check_matrix(name, weight, 1, width, values.dtype);
  check_matrix(name, sums, sequences.count, 2 * width, values.dtype);
  without_gil([&] {
    const auto kernel = NJT_CURRENT_ISA(segment_group_norm_backward);
    kernel(Plan(sequences, width), grad, values, weight, out, sums, groups, eps);
  });
  return none();
}

NJT_FUNCTION(segment_broadcast) {
  const char* name = "segment_broadcast";
  const Array rows = args.array(), offsets = args.array(), out = args.array();
  const int64_t item_bytes = args.item_bytes();
  args.finish();
  const Sequences sequences = sequences_of(name, out, offsets);
  check_matrix(name, rows, sequences.count, out.size[1], out.dtype);
  check_contiguous(name, out);
  without_gil([&] {
    NJT_CURRENT_ISA(segment_broadcast)(Plan(sequences, out.size[1]), rows, out, item_bytes);
  });
  return none();
}

NJT_FUNCTION(from_padded) {
  const char* name = "from_padded";
  const Array padded = args.array(), offsets = args.array(), out = args.array();
  const int64_t item_bytes = args.item_bytes();
  args.finish();
  const Sequences sequences = sequences_of(name, out, offsets);
  check_padded(name, padded, sequences.count, out);
  check_contiguous(name, out);
  without_gil(
      [&] { NJT_CURRENT_ISA(from_padded)(Plan(sequences, out.size[1]), padded, out, item_bytes); });
  return none();
}

NJT_FUNCTION(to_padded) {
  const char* name = "to_padded";
  const Array values = args.array(), offsets = args.array();
  const Array fill = args.array(), padded = args.array();
  const int64_t item_bytes = args.item_bytes();
  args.finish();
  const Sequences sequences = sequences_of(name, values, offsets);
  check_matrix(name, fill, 1, 1, values.dtype);
  check_padded(name, padded, sequences.count, values);
  check_contiguous(name, padded);
  without_gil(
      [&] { NJT_CURRENT_ISA(to_padded)(sequences, values, fill.data, padded, item_bytes); });
  return none();
}

}  // namespace njt
