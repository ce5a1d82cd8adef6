// Python's entries to the four products. They trust no size and no offset.
#include "products/products.h"

#include <initializer_list>
#include <vector>

#include "runtime/binding.h"
#include "runtime/sequences.h"

namespace njt {
namespace {

void check_shape(const char* name, const Array& array, DType dtype,
                 std::initializer_list<int64_t> sizes) {
  bool matches = array.dtype == dtype && array.dims == static_cast<int>(sizes.size());
  for (int dim = 0; matches && dim < array.dims; ++dim) {
    matches = array.size[dim] == sizes.begin()[dim];
  }
  require(matches, name, ": the operands' shapes or dtypes do not match");
}

Extent fixed(int64_t size) { return {nullptr, size}; }
Extent ragged(const Sequences& sequences) { return {sequences.offsets, 0}; }

// (rows, groups, width): each sequence is (length, width).
Matrices packed(const Array& array, const Sequences& sequences) {
  const int64_t* stride = array.stride;
  return {array.data, sequences.offsets, stride[0], stride[1], stride[0], stride[2]};
}

// (sequences, groups, height, width).
Matrices stacked(const Array& array) {
  return {array.data, nullptr, array.stride[0], array.stride[1], array.stride[2], array.stride[3]};
}

// (groups, cells): each sequence is (rows, columns), in row-major order.
class Blocks {
 public:
  Blocks(const char* name, const Array& array, const Sequences& rows, const Sequences& columns) {
    require(rows.count == columns.count, name, ": got ", rows.count, " sequences of rows and ",
            columns.count, " of columns");
    starts_.resize(rows.count + 1);
    for (int64_t i = 0, cells; i < rows.count; ++i) {
      require(!__builtin_mul_overflow(rows.length(i), columns.length(i), &cells) &&
                  !__builtin_add_overflow(starts_[i], cells, &starts_[i + 1]),
              name, ": the offsets describe too many cells");
    }
    require(starts_.back() == array.size[1], name, ": the offsets describe ", starts_.back(),
            " cells, not ", array.size[1]);
    const int64_t cell = array.stride[1];
    matrices = {array.data, starts_.data(), cell, array.stride[0], cell, cell, ragged(columns)};
  }

  Matrices matrices{};

 private:
  std::vector<int64_t> starts_;
};

PyObject* multiply(const char* name, const Products& products, const Array& out) {
  bool is_empty = false;
  for (int dim = 0; dim < out.dims; ++dim) is_empty |= out.size[dim] == 0;
  if (is_empty) return none();
  require(out.size[out.dims - 1] == 1 || out.stride[out.dims - 1] == 1, name,
          ": the result's rows must be contiguous");
  without_gil([&] { NJT_CURRENT_ISA(multiply_sequences)(products); });
  return none();
}

}  // namespace

NJT_FUNCTION(segment_matmul) {
  const char* name = "segment_matmul";
  const Array x = args.array(), w = args.array(), offsets = args.array(), out = args.array();
  args.finish();
  const Sequences rows = checked_packed_sequences(name, offsets, x.size[0]);
  const int64_t groups = x.size[1], depth = x.size[2], width = w.size[3];
  check_shape(name, x, x.dtype, {rows.total, groups, depth});
  check_shape(name, w, x.dtype, {rows.count, groups, depth, width});
  check_shape(name, out, x.dtype, {rows.total, groups, width});
  return multiply(name,
                  {x.dtype, rows.count, groups, ragged(rows), fixed(width), fixed(depth),
                   packed(x, rows), stacked(w), packed(out, rows)},
                  out);
}

NJT_FUNCTION(segment_contract) {
  const char* name = "segment_contract";
  const Array a = args.array(), b = args.array(), offsets = args.array(), out = args.array();
  args.finish();
  const Sequences depth = checked_packed_sequences(name, offsets, a.size[0]);
  const int64_t groups = a.size[1], height = a.size[2], width = b.size[2];
  check_shape(name, a, a.dtype, {depth.total, groups, height});
  check_shape(name, b, a.dtype, {depth.total, groups, width});
  check_shape(name, out, a.dtype, {depth.count, groups, height, width});
  return multiply(name,
                  {a.dtype, depth.count, groups, fixed(height), fixed(width), ragged(depth),
                   packed(a, depth).transposed(), packed(b, depth), stacked(out)},
                  out);
}

NJT_FUNCTION(pair_product) {
  const char* name = "pair_product";
  const Array a = args.array(), b = args.array();
  const Array row_offsets = args.array(), column_offsets = args.array(), out = args.array();
  args.finish();
  const Sequences rows = checked_packed_sequences(name, row_offsets, a.size[0]);
  const Sequences columns = checked_packed_sequences(name, column_offsets, b.size[0]);
  const int64_t groups = a.size[1], depth = a.size[2];
  check_shape(name, a, a.dtype, {rows.total, groups, depth});
  check_shape(name, b, a.dtype, {columns.total, groups, depth});
  check_shape(name, out, a.dtype, {groups, out.size[1]});
  const Blocks blocks(name, out, rows, columns);
  return multiply(name,
                  {a.dtype, rows.count, groups, ragged(rows), ragged(columns), fixed(depth),
                   packed(a, rows), packed(b, columns).transposed(), blocks.matrices},
                  out);
}

NJT_FUNCTION(pair_apply) {
  const char* name = "pair_apply";
  const Array p = args.array(), x = args.array();
  const Array row_offsets = args.array(), column_offsets = args.array(), out = args.array();
  const bool transpose = args.flag();
  args.finish();
  const Sequences kept =
      checked_packed_sequences(name, transpose ? column_offsets : row_offsets, out.size[0]);
  const Sequences summed =
      checked_packed_sequences(name, transpose ? row_offsets : column_offsets, x.size[0]);
  const int64_t groups = x.size[1], width = x.size[2];
  check_shape(name, p, x.dtype, {groups, p.size[1]});
  check_shape(name, x, x.dtype, {summed.total, groups, width});
  check_shape(name, out, x.dtype, {kept.total, groups, width});
  const Blocks blocks(name, p, transpose ? summed : kept, transpose ? kept : summed);
  return multiply(name,
                  {x.dtype, kept.count, groups, ragged(kept), fixed(width), ragged(summed),
                   transpose ? blocks.matrices.transposed() : blocks.matrices, packed(x, summed),
                   packed(out, kept)},
                  out);
}

}  // namespace njt
