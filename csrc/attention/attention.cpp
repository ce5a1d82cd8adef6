#include "attention/attention.h"

#include <initializer_list>
#include <vector>

#include "runtime/binding.h"

namespace njt {
namespace {

void check(const char* name, const Array& array, DType dtype,
           std::initializer_list<int64_t> shape) {
  bool fits = array.given && array.dtype == dtype && array.dims == static_cast<int>(shape.size());
  int dim = 0;
  for (const int64_t size : shape) fits = fits && array.size[dim++] == size;
  require(fits, "attention: ", name, " has the wrong dtype or shape");
}

// For what the kernels write.
void check_output(const char* name, const Array& array, DType dtype,
                  std::initializer_list<int64_t> shape) {
  check(name, array, dtype, shape);
  bool is_empty = false;
  for (const int64_t size : shape) is_empty = is_empty || size == 0;
  require(is_empty || array.size[2] == 1 || array.stride[2] == 1, "attention: the features of ",
          name, " must be adjacent");
}

DType accumulator_of(const Attention& attention) {
  return attention.q.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

int64_t paged_key_count(const Array& pages, const Attention& a) {
  check("page_table", pages, DType::kInt64, {pages.size[0]});
  require(pages.size[0] <= 1 || pages.stride[0] == 1, "attention: page_table must be contiguous");
  require(a.page_size > 0 && pages.size[0] <= INT64_MAX / a.page_size && !a.key_bias.given,
          "attention: pages need a positive size, and no key_bias");
  return pages.size[0] * a.page_size;
}

// Entries that hold no key may be anything.
const int64_t* checked_pages(const Array& pages, const Attention& a) {
  const auto* table = static_cast<const int64_t*>(pages.data);
  for (int64_t index = 0; index < a.keys.count; ++index) {
    const int64_t first = a.keys.start(index), last = first + a.keys.length(index) - 1;
    for (int64_t at = first / a.page_size; last >= first && at <= last / a.page_size; ++at) {
      require(0 <= table[at] && table[at] < a.k.size[0] / a.page_size, "attention: sequence ",
              index, " names page ", table[at], ", which is not in the pool");
    }
  }
  return table;
}

const Range* checked_key_ranges(const Array& array, const Attention& a) {
  check("key_ranges", array, DType::kInt64, {a.q.size[0], 2});
  require(
      array.size[0] == 0 || (array.stride[1] == 1 && (array.size[0] == 1 || array.stride[0] == 2)),
      "attention: key_ranges must be contiguous");
  require(a.keys.longest <= INT32_MAX, "attention: too many keys for key_ranges");
  const auto* ranges = static_cast<const Range*>(array.data);
  for (int64_t index = 0; index < a.queries.count; ++index) {
    Range before;
    for (int64_t row = a.queries.start(index); row < a.queries.start(index + 1); ++row) {
      const Range own = ranges[row];
      if (own.begin < before.begin || own.end < before.end || own.end < own.begin ||
          own.end > a.keys.length(index)) {
        refuse("attention: the key_ranges of sequence ", index, " fall, or lie outside its keys");
      }
      before = own;
    }
  }
  return ranges;
}

void check_pairs(const char* name, const Array& array, const Attention& a) {
  check(name, array, accumulator_of(a), {a.keys.count, a.heads, array.size[2], array.size[3]});
  require(array.size[2] >= a.keys.longest && array.size[3] >= a.queries.longest,
          "attention: ", name, " is too small for the longest sequence");
}

// Where each sequence's block of cells starts, followed by the end of the last.
std::vector<int64_t> cell_offsets(const Attention& a) {
  std::vector<int64_t> offsets(a.keys.count + 1);
  for (int64_t index = 0; index < a.keys.count; ++index) {
    int64_t cells;
    if (__builtin_mul_overflow(a.queries.length(index), a.keys.length(index), &cells) ||
        __builtin_add_overflow(offsets[index], cells, &offsets[index + 1])) {
      refuse("attention: too many cells for a pair_bias");
    }
  }
  return offsets;
}

void check_cells(const char* name, const Array& array, DType dtype, const Attention& a) {
  const int64_t cells = a.first_cells[a.keys.count];
  require(array.size[1] == cells, "attention: the offsets describe ", cells, " cells, but ", name,
          " has ", array.size[1]);
  check(name, array, dtype, {a.heads, cells});
  require(cells <= 1 || a.heads == 0 || array.stride[1] == 1, "attention: the cells of ", name,
          " must be adjacent");
}

// Reads the fields of `Inputs` in njt/kernels/attention/inputs.py. The result points into `cells`.
Attention read_attention(Arguments& args, std::vector<int64_t>& cells) {
  Attention a;
  a.q = args.array();
  a.k = args.array();
  a.v = args.array();
  const Array q_offsets = args.array(), k_offsets = args.array(), k_lengths = args.array();
  a.slopes = args.array();
  a.key_bias = args.array();
  const Array pages = args.array();
  a.page_size = args.integer();
  a.seed = args.integer();
  a.scale = args.real();
  a.left = args.integer();
  a.right = args.integer();
  a.bottom_right = args.flag();
  a.softcap = args.real();
  a.dropout = args.real();
  const Array key_ranges = args.array();
  const Array pairs = args.array();
  (pairs.dims == 2 ? a.cell_bias : a.pair_bias) = pairs;

  const int64_t query_rows = a.q.size[0], key_rows = a.k.size[0];
  a.heads = a.q.size[1];
  a.key_heads = a.k.size[1];
  a.group = a.key_heads ? a.heads / a.key_heads : 0;
  a.key_size = a.q.size[2];
  a.value_size = a.v.size[2];
  with_floating_type(a.q.dtype, [](auto) {});
  // Expanded tensors can claim sizes at which those of scratch memory would overflow.
  require(a.heads <= INT32_MAX && (a.key_size | a.value_size) < int64_t{1} << 45,
          "attention: too many heads or features");
  require(0 <= a.dropout && a.dropout <= 1, "attention: dropout_p must be from 0 to 1");
  check("q", a.q, a.q.dtype, {query_rows, a.key_heads * a.group, a.key_size});
  check("k", a.k, a.q.dtype, {key_rows, a.key_heads, a.key_size});
  check("v", a.v, a.q.dtype, {key_rows, a.key_heads, a.value_size});
  a.queries = checked_packed_sequences("attention's queries", q_offsets, query_rows);
  a.keys = checked_sequences("attention's keys", k_offsets, k_lengths,
                             pages.given ? paged_key_count(pages, a) : key_rows);
  if (pages.given) a.pages = checked_pages(pages, a);
  require(a.queries.count == a.keys.count, "attention: got ", a.queries.count,
          " sequences of queries and ", a.keys.count, " of keys");
  if (a.slopes.given) check("alibi_slopes", a.slopes, accumulator_of(a), {a.keys.count, a.heads});
  if (a.key_bias.given) check("key_bias", a.key_bias, accumulator_of(a), {key_rows, a.heads});
  if (a.pair_bias.given) check_pairs("pair_bias", a.pair_bias, a);
  if (a.cell_bias.given) {
    cells = cell_offsets(a);
    a.first_cells = cells.data();
    check_cells("pair_bias", pairs, pairs.dtype == a.q.dtype ? a.q.dtype : accumulator_of(a), a);
  }
  if (key_ranges.given) a.key_ranges = checked_key_ranges(key_ranges, a);
  return a;
}

void check_statistic(const char* name, const Array& array, const Attention& a) {
  check(name, array, accumulator_of(a), {a.q.size[0], a.heads});
}

}  // namespace

NJT_FUNCTION(attention_forward) {
  std::vector<int64_t> cells;
  const Attention a = read_attention(args, cells);
  AttentionResults results{args.array(), args.array(), args.array()};
  const int64_t threads = args.integer();
  results.totals = args.optional_array();
  args.finish();
  if (results.totals.given) check_statistic("totals", results.totals, a);
  check_output("out", results.out, a.q.dtype, {a.q.size[0], a.heads, a.value_size});
  if (results.lse.given) check_statistic("lse", results.lse, a);
  if (results.max_scores.given) check_statistic("max_scores", results.max_scores, a);
  without_gil([&] { run_attention_forward(a, results, threads); });
  return none();
}

NJT_FUNCTION(attention_backward) {
  std::vector<int64_t> cells;
  const Attention a = read_attention(args, cells);
  require(a.page_size == 0, "attention: paged keys have no gradient");
  AttentionGradients grads;
  grads.out = args.array();
  grads.lse = args.array();
  AttentionResults results{args.array(), args.array(), Array{}};
  grads.q = args.array();
  grads.k = args.array();
  grads.v = args.array();
  grads.key_bias = args.array();
  (a.cell_bias.given ? grads.cell_bias : grads.pair_bias) = args.array();
  const int64_t threads = args.integer();
  results.totals = args.optional_array();
  args.finish();
  if (results.totals.given) check_statistic("totals", results.totals, a);
  const int64_t query_rows = a.q.size[0], key_rows = a.k.size[0];
  check("out", results.out, a.q.dtype, {query_rows, a.heads, a.value_size});
  check("grad_out", grads.out, a.q.dtype, {query_rows, a.heads, a.value_size});
  check_statistic("lse", results.lse, a);
  if (grads.lse.given) check_statistic("grad_lse", grads.lse, a);
  check_output("grad_q", grads.q, a.q.dtype, {query_rows, a.heads, a.key_size});
  check_output("grad_k", grads.k, a.q.dtype, {key_rows, a.key_heads, a.key_size});
  check_output("grad_v", grads.v, a.q.dtype, {key_rows, a.key_heads, a.value_size});
  if (grads.key_bias.given) {
    check("grad_bias", grads.key_bias, accumulator_of(a), {key_rows, a.heads});
  }
  if (grads.pair_bias.given) check_pairs("grad_pair_bias", grads.pair_bias, a);
  if (grads.cell_bias.given) check_cells("grad_pair_bias", grads.cell_bias, accumulator_of(a), a);
  without_gil([&] { run_attention_backward(a, results, grads, threads); });
  return none();
}

}  // namespace njt
