// Kernels along the ragged dim. Each array is a matrix with contiguous rows: one for each packed
// row, or one for each sequence. njt/kernels/segments and scans say what they compute.
#pragma once

#include "runtime/isa.h"
#include "segments/plan.h"

namespace njt {

// In segments/reduce_kernels.cpp.
NJT_PER_ISA(void segment_sum(const Plan& plan, const Array& values, const Array& out, bool mean));
NJT_PER_ISA(void segment_extremum(const Plan& plan, const Array& values, const Array& out,
                                  bool largest));
NJT_PER_ISA(void segment_arg_extremum(const Plan& plan, const Array& values, const Array& out,
                                      bool largest));
NJT_PER_ISA(void segment_extremum_backward(const Plan& plan, const Array& grad, const Array& values,
                                           const Array& result, const Array& out));

// In segments/rowwise_kernels.cpp.
NJT_PER_ISA(void segment_softmax(const Plan& plan, const Array& values, const Array& out,
                                 bool log));
NJT_PER_ISA(void segment_softmax_backward(const Plan& plan, const Array& grad, const Array& result,
                                          const Array& out, bool log));
NJT_PER_ISA(void segment_cumsum(const Plan& plan, const Array& values, const Array& out,
                                bool reverse));

// In segments/recurrence_kernels.cpp. segment_prod leaves the row of an empty sequence alone.
NJT_PER_ISA(void segment_recurrence(const Plan& plan, const Array& factors, const Array& terms,
                                    const Array& out, bool reverse));
NJT_PER_ISA(void segment_prod(const Plan& plan, const Array& values, const Array& out,
                              bool reverse));
NJT_PER_ISA(void segment_cumprod(const Plan& plan, const Array& values, const Array& out,
                                 bool reverse));
NJT_PER_ISA(void segment_logcumsumexp(const Plan& plan, const Array& values, const Array& out,
                                      bool reverse));
NJT_PER_ISA(void segment_argscan(const Plan& plan, const Array& values, const Array& out,
                                 bool largest));

// In segments/norm_kernels.cpp, for float32. `parameters` has a row of weights and one of biases.
// `sums` has, for each sequence that is not empty, its share of the gradients of both, in one row.
NJT_PER_ISA(void segment_group_norm(const Plan& plan, const Array& values, const Array& parameters,
                                    const Array& out, int64_t groups, double eps));
NJT_PER_ISA(void segment_group_norm_backward(const Plan& plan, const Array& grad,
                                             const Array& values, const Array& weight,
                                             const Array& out, const Array& sums, int64_t groups,
                                             double eps));

// In segments/sort_kernels.cpp.
NJT_PER_ISA(void segment_argsort(const Plan& plan, const Array& values, const Array& out,
                                 bool descending));

// In segments/copy_kernels.cpp. They move elements of `item_bytes` bytes, whatever their dtype.
// `padded` is (sequences, length, width), and `fill` points to one element.
NJT_PER_ISA(void segment_broadcast(const Plan& plan, const Array& rows, const Array& out,
                                   int64_t item_bytes));
NJT_PER_ISA(void from_padded(const Plan& plan, const Array& padded, const Array& out,
                             int64_t item_bytes));
NJT_PER_ISA(void to_padded(const Sequences& sequences, const Array& values, const void* fill,
                           const Array& padded, int64_t item_bytes));

}  // namespace njt
