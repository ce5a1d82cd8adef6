// Backward: a task keeps some keys and their gradients in scratch memory, and passes the queries by
// them a block at a time. Each tile's weights are computed again, from the log-sum-exp:
//
//   weights      = e^(scores - lse)
//   grad_weights = grad_out . v
//   grad_scores  = weights * (grad_weights - mean),  where mean = grad_out . out - grad_lse
//   grad_v += weights * grad_out,  grad_k += grad_scores * q,  grad_q += grad_scores * k

#include "attention/attention.h"
#include "attention/direct.h"
#include "attention/products.h"
#include "attention/scores.h"

namespace njt::NJT_ISA {
namespace {

template <class T>
class Backward {
  static constexpr int kRows = kBlockRows<T>;

 public:
  Backward(const Attention& a, const AttentionResults& results, const AttentionGradients& grads)
      : a_(a), results_(results), grads_(grads) {
    for (int lane = 0; lane < kRows; ++lane)
      ones_[lane] = shares_[lane] = 1, scales_[lane] = a.scale;
    const int64_t keys = smaller(a.most_part_keys(), a.keys.longest);
    Arena::divide([&](Arena& arena) {
      weights_ = arena.take<T>(kBlockKeys * kRows);
      grad_scores_ = arena.take<T>(kBlockKeys * kRows);
      cap_slopes_ = arena.take<T>(a.softcap > 0 ? kBlockKeys * kRows : 0);
      queries_ = Operand<T>::take(arena, kRows, a.key_size);
      grad_queries_ = arena.take_rows<T>(kRows, a.key_size);
      outputs_ = Operand<T>::take(arena, kRows, a.value_size);
      grad_outputs_ = Operand<T>::take(arena, kRows, a.value_size);
      query_columns_ = arena.take<T>(kRows * queries_.rows.width);
      grad_output_columns_ = arena.take<T>(kRows * outputs_.rows.width);
      keys_ = Operand<T>::take(arena, keys, a.key_size);
      values_ = Operand<T>::take(arena, keys, a.value_size);
      grad_keys_ = arena.take_rows<T>(keys, a.key_size);
      grad_values_ = arena.take_rows<T>(keys, a.value_size);
    });
  }

  void run(const AttentionTask& task) {
    for (int64_t index = task.sequences.begin; index < task.sequences.end; ++index) {
      const AttentionSequence sequence = a_.sequence(index);
      const Range keys = task.part.within({0, sequence.keys});
      if (grads_.key_bias.given) clear_bias_gradient(sequence, task.key_heads, keys);
      if (a_.is_direct(sequence)) {
        if constexpr (!kInPairs) {
          for_each_head_block<T>(sequence, task.key_heads,
                                 [&](Range heads) { direct(sequence, heads); });
        }
      } else {
        for (int64_t head = task.key_heads.begin; head < task.key_heads.end; ++head) {
          tiled(sequence, head, keys, task);
        }
      }
    }
  }

 private:
  void tiled(const AttentionSequence& sequence, int64_t head, Range part,
             const AttentionTask& task) {
    const int64_t first_key = sequence.first_key + part.begin;
    keys_.read(a_.k, first_key, part.size(), head);
    values_.read(a_.v, first_key, part.size(), head);
    keys_.prepare_sums_over_rows(part.size());
    grad_keys_.clear(part.size());
    grad_values_.clear(part.size());

    // Last rows first: under a causal mask every part has those, so none waits long to start.
    const Range rows = rows_for(sequence, part);
    const int64_t earlier_parts_end = part.begin > 0 ? rows_for(sequence, {0, part.begin}).end : 0;
    const int64_t later_parts_begin =
        part.end < sequence.keys ? rows_for(sequence, {part.end, sequence.keys}).begin : rows.end;
    const Unit unit{sequence, head};
    prefetch_for_later(unit, part, unit_after(a_, task, unit));
    for (int64_t row = rows.end - kRows; row >= rows.begin; row -= kRows) {
      const Range own{row, smaller(row + kRows, sequence.rows)};
      prefetcher_.soon.clear();
      prefetcher_.soon.add_queries(grads_.q, unit, own, a_.group);
      if (row > rows.begin) prefetch_queries(prefetcher_.soon, unit, {row - kRows, row});
      start(sequence, {head, head + 1}, own);
      transpose_block(query_columns_, queries_.rows, block_.count);
      transpose_block(grad_output_columns_, grad_outputs_.rows, block_.count);
      queries_.prepare_sums_over_rows(block_.count);
      grad_outputs_.prepare_sums_over_rows(block_.count);
      for_each_key_block(block_.keys().within(part), [&](Range keys) {
        const Tile tile(block_, keys);
        const int64_t key = keys.begin - part.begin;
        pair_up(weights_, tile, keys_.from(key), query_columns_, T(a_.scale), prefetcher_);
        pair_up(grad_scores_, tile, values_.from(key), grad_output_columns_, T(1), prefetcher_);
        differentiate_softmax(sequence, tile);
        sum_over_queries(grad_values_.from(key), weights_, weights_, tile, block_, grad_outputs_,
                         prefetcher_);
        sum_over_queries(grad_keys_.from(key), grad_scores_, weights_, tile, block_, queries_,
                         prefetcher_);
        sum_over_keys(grad_queries_, ones_, grad_scores_, tile, block_, keys_.from(key),
                      prefetcher_);
      });
      if (row < earlier_parts_end) {
        wait_until_passed(*task.previous, row);
        add_partial_query_gradient();
      }
      if (row < later_parts_begin) {
        write_queries(grad_queries_, grads_.q, block_, scales_);
      } else {
        write_queries(grad_queries_, grads_.partial_q, block_, ones_);
        report_passed(*task.progress, row);
      }
    }
    write_keys(grad_keys_, grads_.k, first_key, part.size(), head, T(kInPairs ? a_.scale : 1));
    write_keys(grad_values_, grads_.v, first_key, part.size(), head, T(1));
  }

  void direct(const AttentionSequence& sequence, Range heads) {
    const int64_t rows = sequence.rows;
    const auto in = [&](const Array& array, Range keys) {
      return KeyBlock{array, sequence, keys, heads};
    };
    // A sum over no rows writes zeros.
    const auto write_key_gradients = [&](Range keys, int64_t summed_rows) {
      if (keys.empty()) return;
      sum_over_queries_direct(in(grads_.v, keys), weights_, grad_outputs_.rows, summed_rows);
      sum_over_queries_direct(in(grads_.k, keys), grad_scores_, queries_.rows, summed_rows);
    };
    start(sequence, heads, {0, rows});
    prefetch_following(a_.q, block_);
    prefetch_following(results_.out, block_);
    prefetch_following(grads_.out, block_);
    prefetch_following(grads_.q, block_);
    write_key_gradients({0, block_.keys().begin}, 0);
    for_each_key_block(block_.keys(), [&](Range keys) {
      pair_up_direct(weights_, in(a_.k, keys), queries_.rows, rows);
      pair_up_direct(grad_scores_, in(a_.v, keys), grad_outputs_.rows, rows);
      differentiate_softmax(sequence, Tile(block_, keys));
      write_key_gradients(keys, rows);
      sum_over_keys_direct(grad_queries_, grad_scores_, in(a_.k, keys), rows);
    });
    write_key_gradients({block_.keys().end, sequence.keys}, 0);
    write_queries(grad_queries_, grads_.q, block_, scales_);
  }

  // The rows, in whole blocks, that see some keys. Those that see no key at all need a gradient
  // too, so they go with the first or the last keys.
  Range rows_for(const AttentionSequence& sequence, Range keys) const {
    const Range positions = sequence.queries_that_see(keys);
    const int64_t begin = keys.begin == 0 ? 0 : positions.begin * a_.group;
    const int64_t end = keys.end == sequence.keys ? sequence.rows : positions.end * a_.group;
    return {begin / kRows * kRows, round_up(end, kRows)};
  }

  void prefetch_for_later(const Unit& unit, Range part, const Unit& next) {
    PrefetchQueue& queue = prefetcher_.later;
    queue.clear();
    queue.add_keys(grads_.k, unit, part);
    queue.add_keys(grads_.v, unit, part);
    if (a_.is_direct(next.sequence)) return;
    queue.add_keys(a_.k, next, {0, next.sequence.keys});
    queue.add_keys(a_.v, next, {0, next.sequence.keys});
    prefetch_queries(queue, next, {(next.sequence.rows - 1) / kRows * kRows, next.sequence.rows});
  }

  void prefetch_queries(PrefetchQueue& queue, const Unit& unit, Range rows) {
    queue.add_queries(a_.q, unit, rows, a_.group);
    queue.add_queries(grads_.out, unit, rows, a_.group);
    queue.add_queries(results_.out, unit, rows, a_.group);
  }

  void start(const AttentionSequence& sequence, Range heads, Range rows) {
    block_.reset(a_, sequence, heads, rows);
    queries_.read(a_.q, block_, T(a_.scale));
    grad_outputs_.read(grads_.out, block_, T(1));
    outputs_.read(results_.out, block_, T(1));
    grad_queries_.clear(block_.count);
    store(lse_ + (block_.vectors - 1) * kLanes<T>, Vec<T>{});  // Spare lanes.
    store(mean_ + (block_.vectors - 1) * kLanes<T>, Vec<T>{});
    const auto lse = block_.template rows_in<T>(results_.lse);
    const Rows<T> outputs = outputs_.rows, grad_outputs = grad_outputs_.rows;
    for_each_row<T>(block_.count, outputs.width, [&](int64_t lane, auto vectors) NJT_INLINE_LAMBDA {
      Vec<T> sum{};
      vectors([&](int64_t feature, int64_t) NJT_INLINE_LAMBDA {
        sum = Left<T>::multiply_add(sum, load(outputs[lane] + feature),
                                    load(grad_outputs[lane] + feature));
      });
      mean_[lane] = sum_lanes(sum);
      lse_[lane] = *lse(lane);
    });
    if (results_.totals.given) {
      const auto totals = block_.template rows_in<T>(results_.totals);
      for (int64_t lane = 0; lane < block_.count; ++lane) {
        shares_[lane] = *totals(lane) == 0 ? 0 : 1 / *totals(lane);
      }
    }
    if (!grads_.lse.given) return;
    const auto grad_lse = block_.template rows_in<T>(grads_.lse);
    for (int64_t lane = 0; lane < block_.count; ++lane) {
      if (lse_[lane] != -kInfinity<T>) mean_[lane] -= *grad_lse(lane);
    }
  }

  // Turns the two tiles of products into the weights (after dropout) and the gradient of the
  // scaled products.
  NJT_NOINLINE void differentiate_softmax(const AttentionSequence& sequence, const Tile& tile) {
    T *const weights = weights_, *const grad_scores = grad_scores_;
    for (int64_t vector = 0; vector < tile.vectors; ++vector) {
      const Column<T> column(a_, sequence, block_, tile, vector);
      column.modify(weights, cap_slopes_);
      const Vec<T> shift = softmax_shift(load(lse_ + column.lane));
      const Vec<T> mean = load(mean_ + column.lane), share = load(shares_ + column.lane);
      const auto drop = [&](T* tile) NJT_INLINE_LAMBDA {
        column.for_each_dropout([&](int64_t key, Vec<T> factors) NJT_INLINE_LAMBDA {
          store(column.at(tile, key), load(column.at(tile, key)) * factors);
        });
      };
      if (a_.dropout > 0) drop(grad_scores);
      column.for_each_weight(weights, shift, [&](int64_t key, Vec<T> weight) NJT_INLINE_LAMBDA {
        weight *= share;
        store(column.at(weights, key), weight);
        store(column.at(grad_scores, key), weight * (load(column.at(grad_scores, key)) - mean));
      });
      if (a_.dropout > 0) drop(weights);
      if (grads_.key_bias.given) add_bias_gradient(column, sequence, tile);
      if (grads_.pair_bias.given) column.write_pairs(grad_scores, grads_.pair_bias);
      if (grads_.cell_bias.given) column.write_cells(grad_scores, grads_.cell_bias);
      if (a_.softcap > 0) {
        for (int64_t key = column.keys.begin; key < column.keys.end; ++key) {
          T* grad = column.at(grad_scores, key);
          store(grad, load(grad) * load(column.at(cap_slopes_, key)));
        }
      }
    }
  }

  void clear_bias_gradient(const AttentionSequence& sequence, Range key_heads, Range keys) {
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      for (int64_t head = key_heads.begin * a_.group; head < key_heads.end * a_.group; ++head) {
        *grads_.key_bias.at<T>(sequence.first_key + key, head) = 0;
      }
    }
  }

  void add_bias_gradient(const Column<T>& column, const AttentionSequence& sequence,
                         const Tile& tile) {
    const int64_t first_key = sequence.first_key + tile.first_key;
    const bool is_one_head = a_.group == 1 && !a_.is_direct(sequence);
    const int64_t lanes = smaller(kLanes<T>, block_.count - column.lane);
    for (int64_t key = column.keys.begin; key < column.keys.end; ++key) {
      const T* grads = column.at(grad_scores_, key);
      const auto sum_for = [&](int64_t lane) -> T& {
        return *grads_.key_bias.at<T>(first_key + key, block_.head[column.lane + lane]);
      };
      if (is_one_head) {
        sum_for(0) += sum_lanes(first_lanes<T>(lanes) ? load(grads) : Vec<T>{});
      } else {
        for (int64_t lane = 0; lane < lanes; ++lane) sum_for(lane) += grads[lane];
      }
    }
  }

  void add_partial_query_gradient() {
    for (int64_t lane = 0; lane < block_.count; ++lane) {
      const T* partial = block_.template rows_in<T>(grads_.partial_q)(lane);
      T* sums = grad_queries_[lane];
      for_each_vector<T>(a_.key_size, [&](int64_t feature, int64_t lanes) NJT_INLINE_LAMBDA {
        store(sums + feature, load(sums + feature) + load_some(partial + feature, lanes));
      });
    }
  }

  const Attention& a_;
  const AttentionResults& results_;
  const AttentionGradients& grads_;
  Prefetcher prefetcher_;
  // For one tile.
  T *weights_, *grad_scores_, *cap_slopes_;
  // For one block of queries.
  QueryBlock<T> block_;
  alignas(kVectorBytes) T lse_[kRows], mean_[kRows], shares_[kRows];
  T ones_[kRows], scales_[kRows];  // Constant factors for its rows.
  Operand<T> queries_, outputs_, grad_outputs_;
  Rows<T> grad_queries_;
  T *query_columns_, *grad_output_columns_;
  // For all the task's keys.
  Operand<T> keys_, values_;
  Rows<T> grad_keys_, grad_values_;
};

}  // namespace

void attention_backward(const Attention& a, const AttentionResults& results,
                        const AttentionGradients& grads, const AttentionTask& task) {
#if !defined(NJT_BFLOAT16_PAIRS)
  if (a.q.dtype == DType::kFloat64) return Backward<double>(a, results, grads).run(task);
#endif
  Backward<float>(a, results, grads).run(task);
}

}  // namespace njt::NJT_ISA
