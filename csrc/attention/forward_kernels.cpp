// Forward: a task keeps some queries and their running sums in scratch memory, and passes the keys
// by them a block at a time. No more than one tile of scores ever exists.

#include "attention/attention.h"
#include "attention/direct.h"
#include "attention/products.h"
#include "attention/scores.h"

namespace njt::NJT_ISA {
namespace {

template <class T>
class Forward {
  static constexpr int kRows = kBlockRows<T>;

 public:
  Forward(const Attention& a, const AttentionResults& results) : a_(a), results_(results) {
    const int64_t rows =
        smaller(a.most_part_rows(), round_up(a.queries.longest * a.group + 1, kRows));
    Arena::divide([&](Arena& arena) {
      blocks_ = arena.take<QueryBlock<T>>(rows / kRows);
      softmaxes_ = arena.take<RunningSoftmax<T>>(rows / kRows);
      scores_ = arena.take<T>(kBlockKeys * kRows);
      queries_ = Operand<T>::take(arena, kRows, a.key_size);
      keys_ = Operand<T>::take(arena, kBlockKeys, a.key_size);
      values_ = Operand<T>::take(arena, kBlockKeys, a.value_size);
      columns_ = arena.take<T>(rows * queries_.rows.width);
      sums_ = arena.take_rows<T>(rows, a.value_size);
    });
  }

  void run(const AttentionTask& task) {
    for (int64_t index = task.sequences.begin; index < task.sequences.end; ++index) {
      const AttentionSequence sequence = a_.sequence(index);
      if (a_.is_direct(sequence)) {
        if constexpr (!kInPairs) {
          for_each_head_block<T>(sequence, task.key_heads,
                                 [&](Range heads) { direct(sequence, heads); });
        }
      } else if (sequence.rows > 0) {
        for (int64_t head = task.key_heads.begin; head < task.key_heads.end; ++head) {
          const Unit unit{sequence, head};
          tiled(unit, task.part.within({0, sequence.rows}), unit_after(a_, task, unit));
        }
      }
    }
  }

 private:
  void tiled(const Unit& unit, Range rows, const Unit& next) {
    const AttentionSequence& sequence = unit.sequence;
    const int64_t head = unit.head;
    const int64_t count = divide_up(rows.size(), kRows);
    for (int64_t index = 0; index < count; ++index) {
      const int64_t row = rows.begin + index * kRows;
      start(index, sequence, {head, head + 1}, {row, smaller(row + kRows, rows.end)});
      transpose_block(columns(index), queries_.rows, blocks_[index].count);
    }
    const Range seen{blocks_[0].keys().begin, blocks_[count - 1].keys().end};
    prefetch_for_later(unit, rows, next);
    for_each_key_block(seen, [&](Range keys) {
      prefetcher_.soon.clear();
      prefetch_keys(prefetcher_.soon, unit, {keys.end, seen.end});
      a_.for_each_run(sequence, keys, [&](int64_t done, int64_t row, int64_t count) {
        keys_.from(done).read(a_.k, row, count, head);
        values_.from(done).read(a_.v, row, count, head);
      });
      values_.prepare_sums_over_rows(keys.size());
      for (int64_t index = 0; index < count; ++index) {
        const QueryBlock<T>& block = blocks_[index];
        const Tile tile(block, keys);
        if (tile.empty()) continue;
        pair_up(scores_, tile, keys_, columns(index), T(a_.scale), prefetcher_);
        softmaxes_[index].absorb(scores_, a_, sequence, block, tile);
        sum_over_keys(sums(index), softmaxes_[index].rescale, scores_, tile, block, values_,
                      prefetcher_);
      }
    });
    for (int64_t index = 0; index < count; ++index) finish(index);
  }

  void direct(const AttentionSequence& sequence, Range heads) {
    start(0, sequence, heads, {0, sequence.rows});
    const QueryBlock<T>& block = blocks_[0];
    RunningSoftmax<T>& softmax = softmaxes_[0];
    prefetch_following(a_.q, block);
    prefetch_following(results_.out, block);
    for_each_key_block(block.keys(), [&](Range keys) {
      for_each_direct_run(a_.k, sequence, keys, heads, [&](T* scores, const KeyBlock& run) {
        pair_up_direct(scores, run, queries_.rows, sequence.rows);
      });
      softmax.absorb(scores_, a_, sequence, block, Tile(block, keys));
      if (keys.begin > block.keys().begin) {
        write_rows(
            sums_, block.count, [&](int64_t lane) { return sums_[lane]; },
            [&](int64_t lane) { return softmax.rescale[lane]; });
      }
      for_each_direct_run(a_.v, sequence, keys, heads, [&](T* weights, const KeyBlock& run) {
        sum_over_keys_direct(sums_, weights, run, sequence.rows);
      });
    });
    finish(0);
  }

  // Calls visit(scores, keys) for each run of adjacent keys, with its part of the tile.
  template <class Visit>
  NJT_INLINE void for_each_direct_run(const Array& array, const AttentionSequence& sequence,
                                      Range keys, Range heads, Visit visit) {
    a_.for_each_run(sequence, keys, [&](int64_t done, int64_t row, int64_t count) {
      const Range stored = Range{row, row + count}.relative_to(sequence.first_key);
      visit(scores_ + done * kRows, KeyBlock{array, sequence, stored, heads});
    });
  }

  void prefetch_for_later(const Unit& unit, Range rows, const Unit& next) {
    PrefetchQueue& queue = prefetcher_.later;
    queue.clear();
    queue.add_queries(results_.out, unit, rows, a_.group);
    queue.add_queries(a_.q, next, {0, next.sequence.rows}, a_.group);
    prefetch_keys(queue, next, next.sequence.keys_seen_by({0, next.sequence.queries}));
  }

  // Only the first block of them.
  void prefetch_keys(PrefetchQueue& queue, const Unit& unit, Range keys) {
    if (a_.pages) return;
    keys.end = smaller(keys.end, keys.begin + kBlockKeys);
    queue.add_keys(a_.k, unit, keys);
    queue.add_keys(a_.v, unit, keys);
  }

  void start(int64_t index, const AttentionSequence& sequence, Range heads, Range rows) {
    QueryBlock<T>& block = blocks_[index];
    block.reset(a_, sequence, heads, rows);
    softmaxes_[index].reset();
    sums(index).clear(block.count);
    queries_.read(a_.q, block, T(a_.scale));
  }

  void finish(int64_t index) {
    const QueryBlock<T>& block = blocks_[index];
    const RunningSoftmax<T>& softmax = softmaxes_[index];
    alignas(kVectorBytes) T inverse[kRows] = {};
    for (int64_t lane = 0; lane < block.count; lane += kLanes<T>) {
      const Vec<T> total = load(softmax.total + lane);
      store(inverse + lane, total == 0 ? Vec<T>{} : 1 / total);
    }
    write_queries(sums(index), results_.out, block, inverse);

    // A score of +inf also makes the total NaN, but is the true maximum and log-sum-exp.
    if (results_.lse.given) {
      write_statistic(results_.lse, index, [](Vec<T> highest, Vec<T> total) {
        return highest == kInfinity<T> ? highest : highest + log_at_least_one(total);
      });
    }
    if (results_.max_scores.given) {
      write_statistic(results_.max_scores, index, [](Vec<T> highest, Vec<T> total) {
        return highest == kInfinity<T> || total == total ? highest : total;
      });
    }
    if (results_.totals.given) {
      write_statistic(results_.totals, index, [](Vec<T>, Vec<T> total) { return total; });
    }
  }

  template <class Compute>
  NJT_INLINE void write_statistic(const Array& array, int64_t index, Compute compute) {
    const QueryBlock<T>& block = blocks_[index];
    const RunningSoftmax<T>& softmax = softmaxes_[index];
    alignas(kVectorBytes) T values[kRows];
    for (int64_t lane = 0; lane < block.count; lane += kLanes<T>) {
      store(values + lane, compute(load(softmax.highest + lane), load(softmax.total + lane)));
    }
    const auto place = block.template rows_in<T>(array);
    for (int64_t lane = 0; lane < block.count; ++lane) *place(lane) = values[lane];
  }

  T* columns(int64_t block) const { return columns_ + block * kRows * queries_.rows.width; }
  Rows<T> sums(int64_t block) const { return sums_.from(block * kRows); }

  const Attention& a_;
  const AttentionResults& results_;
  Prefetcher prefetcher_;
  T* scores_;                           // One tile.
  Operand<T> queries_, keys_, values_;  // One block of each.
  QueryBlock<T>* blocks_;               // From here on, for all the task's rows.
  RunningSoftmax<T>* softmaxes_;
  T* columns_;    // The queries, transposed.
  Rows<T> sums_;  // The weighted values.
};

}  // namespace

void attention_forward(const Attention& a, const AttentionResults& results,
                       const AttentionTask& task) {
#if !defined(NJT_BFLOAT16_PAIRS)
  if (a.q.dtype == DType::kFloat64) return Forward<double>(a, results).run(task);
#endif
  Forward<float>(a, results).run(task);
}

}  // namespace njt::NJT_ISA
