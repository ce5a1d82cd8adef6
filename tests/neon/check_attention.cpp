// Attention, forward and backward, against scalar loops over one query.
#include "attention/attention.h"
#include "harness.h"

namespace njt::test {
namespace {

struct Options {
  int64_t key_heads, group, key_size, value_size, left, right;
  double softcap;
  bool has_biases;
};

struct Operands {
  Tensor q, k, v, slopes, key_bias, cell_bias;
};

// The scalar results. Gradients are sums, so they start at zero.
struct Expected {
  Tensor out, q, k, v, cell_bias;
};

Tensor zeros(DType dtype, const Lengths& shape) {
  Tensor tensor(dtype, shape);
  std::memset(tensor.array.data, 0, shape[0] * tensor.array.stride[0] * floating_bytes(dtype));
  return tensor;
}

Tensor zeros_like(const Array& like) {
  return zeros(DType::kFloat64, Lengths(like.size, like.size + like.dims));
}

void add(Tensor& tensor, double term, int64_t i, int64_t j, int64_t k) {
  tensor.set(tensor.get(i, j, k) + term, i, j, k);
}

void attend_one(const Attention& a, const Operands& x, const Tensor& out, const Tensor& grad,
                int64_t sequence, int64_t position, int64_t head, Expected& expected) {
  struct Key {
    int64_t row, cell;
    double weight, slope;  // e^score, and the score's derivative by q . k.
  };
  const int64_t row = a.queries.start(sequence) + position, key_head = head / a.group;
  std::vector<Key> keys;
  double total = 0, centre = 0;
  for (int64_t j = 0; j < a.keys.length(sequence); ++j) {
    if ((a.left >= 0 && j < position - a.left) || (a.right >= 0 && j > position + a.right))
      continue;
    const int64_t key = a.keys.start(sequence) + j;
    const int64_t cell = a.first_cells[sequence] + position * a.keys.length(sequence) + j;
    double score = 0, slope = a.scale;
    for (int64_t d = 0; d < a.key_size; ++d) {
      score += a.scale * x.q.get(row, head, d) * x.k.get(key, key_head, d);
    }
    if (a.softcap != 0) {
      slope /= std::pow(std::cosh(score / a.softcap), 2);
      score = a.softcap * std::tanh(score / a.softcap);
    }
    if (a.slopes.given) {
      score += x.key_bias.get(key, head) - x.slopes.get(sequence, head) * std::abs(j - position);
      score += x.cell_bias.get(head, cell);
    }
    keys.push_back({key, cell, std::exp(score), slope});
    total += keys.back().weight;
  }
  // From the rounded output, as backward gets it.
  for (int64_t d = 0; d < a.value_size; ++d)
    centre += grad.get(row, head, d) * out.get(row, head, d);
  for (const Key& key : keys) {
    const double weight = key.weight / total;
    double for_weight = 0;
    for (int64_t d = 0; d < a.value_size; ++d) {
      add(expected.out, weight * x.v.get(key.row, key_head, d), row, head, d);
      add(expected.v, weight * grad.get(row, head, d), key.row, key_head, d);
      for_weight += grad.get(row, head, d) * x.v.get(key.row, key_head, d);
    }
    const double for_product = weight * (for_weight - centre) * key.slope;
    expected.cell_bias.set(weight * (for_weight - centre), head, key.cell);
    for (int64_t d = 0; d < a.key_size; ++d) {
      add(expected.q, for_product * x.k.get(key.row, key_head, d), row, head, d);
      add(expected.k, for_product * x.q.get(row, head, d), key.row, key_head, d);
    }
  }
}

void expect_all(const char* what, const Tensor& actual, const Tensor& expected) {
  const Array& array = actual.array;
  for (int64_t i = 0; i < array.size[0]; ++i) {
    for (int64_t j = 0; j < array.size[1]; ++j) {
      for (int64_t k = 0; k < (array.dims == 3 ? array.size[2] : 1); ++k) {
        expect(what, array.dtype, actual.get(i, j, k), expected.get(i, j, k));
      }
    }
  }
}

void check_case(DType dtype, const Options& o) {
  const DType wide = dtype == DType::kFloat64 ? dtype : DType::kFloat32;
  const Batch queries({1, 0, 7, 3, 70, 9}), keys({37, 4, 7, 0, 70, 530});
  const int64_t rows = queries.sequences.total, key_rows = keys.sequences.total;
  const int64_t count = keys.sequences.count, heads = o.key_heads * o.group;
  const Lengths q_shape{rows, heads, o.key_size}, out_shape{rows, heads, o.value_size};
  const Lengths k_shape{key_rows, o.key_heads, o.key_size};
  const Lengths v_shape{key_rows, o.key_heads, o.value_size};
  std::vector<int64_t> first_cells{0};
  for (int64_t i = 0; i < count; ++i) {
    first_cells.push_back(first_cells[i] + queries.sequences.length(i) * keys.sequences.length(i));
  }
  const Lengths cells_shape{heads, first_cells.back()};
  Operands x{Tensor::random(dtype, q_shape),          Tensor::random(dtype, k_shape),
             Tensor::random(dtype, v_shape),          Tensor(wide, {count, heads}),
             Tensor::random(wide, {key_rows, heads}), Tensor::random(dtype, cells_shape)};
  for (int64_t i = 0; i < count * heads; ++i) x.slopes.set(i / 128.0, i / heads, i % heads);

  Attention a{};
  a.q = x.q, a.k = x.k, a.v = x.v;
  a.queries = queries.sequences, a.keys = keys.sequences;
  if (o.has_biases) a.slopes = x.slopes, a.key_bias = x.key_bias, a.cell_bias = x.cell_bias;
  a.first_cells = first_cells.data();
  a.scale = 0.25, a.softcap = o.softcap, a.left = o.left, a.right = o.right;
  a.heads = heads, a.key_heads = o.key_heads, a.group = o.group;
  a.key_size = o.key_size, a.value_size = o.value_size;

  const Tensor out(dtype, out_shape), lse(wide, {rows, heads});
  const Tensor grad = Tensor::random(dtype, out_shape);
  const Tensor for_q(dtype, q_shape), for_k(dtype, k_shape), for_v(dtype, v_shape);
  const AttentionResults results{out, lse, Array{}};
  AttentionGradients gradients;
  gradients.out = grad, gradients.q = for_q, gradients.k = for_k, gradients.v = for_v;
  const Tensor for_cells = zeros(wide, cells_shape);
  if (o.has_biases) gradients.cell_bias = for_cells;
  run_attention_forward(a, results, 1);
  run_attention_backward(a, results, gradients, 1);

  Expected expected{zeros_like(out), zeros_like(x.q), zeros_like(x.k), zeros_like(x.v),
                    zeros_like(x.cell_bias)};
  for (int64_t sequence = 0; sequence < count; ++sequence) {
    for (int64_t i = 0; i < a.queries.length(sequence) * heads; ++i) {
      attend_one(a, x, out, grad, sequence, i / heads, i % heads, expected);
    }
  }
  expect_all("attention", out, expected.out);
  expect_all("attention's gradient of q", for_q, expected.q);
  expect_all("attention's gradient of k", for_k, expected.k);
  expect_all("attention's gradient of v", for_v, expected.v);
  if (o.has_biases) expect_all("attention's gradient of the bias", for_cells, expected.cell_bias);
}

}  // namespace

void check_attention(DType dtype) {
  check_case(dtype, {2, 1, 16, 16, -1, -1, 0, false});
  check_case(dtype, {1, 3, 32, 32, -1, 0, 0, false});
  check_case(dtype, {2, 2, 7, 21, 9, 5, 2, true});
}

}  // namespace njt::test
