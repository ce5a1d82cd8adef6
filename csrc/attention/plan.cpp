// Cuts a batch into tasks of similar cost and runs them, costliest first. No result depends on
// where the cuts fall, so they may follow the thread count.

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#include "attention/attention.h"
#include "runtime/parallel.h"
#include "runtime/scratch.h"

namespace njt {

class alignas(kCacheLine) Progress {
 public:
  std::atomic<int64_t> lowest_finished_row{INT64_MAX};
};

// The queue hands out tasks in order, so the awaited one is already running.
void wait_until_passed(const Progress& progress, int64_t row) {
  while (progress.lowest_finished_row.load(std::memory_order_acquire) > row) {
    std::this_thread::yield();
  }
}

void report_passed(Progress& progress, int64_t row) {
  progress.lowest_finished_row.store(row, std::memory_order_release);
}

namespace {

// Costs count the multiply-adds of the forward pass.
constexpr double kLeastTaskCost = 1e6;  // Some ten microseconds.
constexpr double kTasksPerThread = 48;
constexpr int64_t kLeastPartRows = 128;  // A multiple of every block of queries.
constexpr Range kWhole = {0, INT64_MAX};

struct PlannedTask {
  AttentionTask task;
  double priority;
};

// The cost of some positions of a sequence, for one key head.
double cost_of(const Attention& a, const AttentionSequence& sequence, Range positions) {
  constexpr double kCopyCost = 16;  // Fetching a row takes about as long as this many scores.
  const int64_t middle = positions.begin + positions.size() / 2;
  const double rows = positions.size() * a.group;
  const double scores = rows * sequence.keys_seen_by({middle, middle + 1}).size();
  const double copies = rows + sequence.keys_seen_by(positions).size() + 1;
  return (scores + kCopyCost * copies) * (a.key_size + a.value_size + 16);
}

double cost_of(const Attention& a, const AttentionSequence& sequence) {
  return cost_of(a, sequence, {0, sequence.queries});
}

// Joins cheap sequences into runs, and splits costly ones by head. A sequence for which
// `split(sequence, grain, tasks)` returns true has added its own tasks.
template <class Split>
std::vector<PlannedTask> plan(const Attention& a, int64_t threads, Split split) {
  double total = 0;
  for (int64_t index = 0; index < a.queries.count; ++index) total += cost_of(a, a.sequence(index));
  const double share = total * a.key_heads / (kTasksPerThread * std::max<int64_t>(threads, 1));
  const double grain = std::max(kLeastTaskCost, share);

  std::vector<PlannedTask> tasks;
  double run_cost = grain;  // Of the last task, or `grain` if no sequence may join it.
  for (int64_t index = 0; index < a.queries.count; ++index) {
    const AttentionSequence sequence = a.sequence(index);
    const double head_cost = cost_of(a, sequence), cost = head_cost * a.key_heads;
    if (split(sequence, grain, tasks)) {
      run_cost = grain;
    } else if (cost > 2 * grain) {
      const int64_t pieces = std::min<double>(a.key_heads, cost / grain);
      for (int64_t piece = 0; piece < pieces; ++piece) {
        const Range heads{a.key_heads * piece / pieces, a.key_heads * (piece + 1) / pieces};
        tasks.push_back({{{index, index + 1}, heads, kWhole}, head_cost * heads.size()});
      }
      run_cost = grain;
    } else if (run_cost < grain) {
      ++tasks.back().task.sequences.end;
      run_cost += cost;
    } else {
      // Runs come last, in the order of memory.
      tasks.push_back({{{index, index + 1}, {0, a.key_heads}, kWhole}, 0});
      run_cost = cost;
    }
  }
  std::stable_sort(tasks.begin(), tasks.end(),
                   [](const auto& x, const auto& y) { return x.priority > y.priority; });
  return tasks;
}

// Zeros the rows that belong to no sequence.
template <class Stored>
void clear_gaps(const Array& grad, const Sequences& keys, int64_t features) {
  for (int64_t index = 0, row = 0; index <= keys.count; ++index) {
    for (; row < (index < keys.count ? keys.start(index) : grad.size[0]); ++row) {
      for (int64_t head = 0; head < grad.size[1] && features > 0; ++head) {
        std::memset(grad.at<Stored>(row, head), 0, features * sizeof(Stored));
      }
    }
    if (index < keys.count) row += keys.length(index);
  }
}

// Calls run(some, in_pairs) for runs of the task's sequences that suit one unit.
template <class Run>
void split_by_unit(const Attention& a, const AttentionTask& task, Run run) {
  if (!NJT_BFLOAT16_IS_CURRENT || a.q.dtype != DType::kBFloat16) return run(task, false);
  const auto in_pairs = [&](int64_t index) { return !a.is_direct(a.sequence(index)); };
  AttentionTask some = task;
  for (Range& own = some.sequences; own.begin < task.sequences.end; own.begin = own.end) {
    const bool kind = in_pairs(own.begin);
    own.end = own.begin + 1;
    while (own.end < task.sequences.end && in_pairs(own.end) == kind) ++own.end;
    run(some, kind);
  }
}

}  // namespace

void run_attention_forward(const Attention& a, const AttentionResults& results, int64_t threads) {
  if (a.heads == 0) return;
  const auto split_rows = [&](const AttentionSequence& sequence, double grain, auto& tasks) {
    if (sequence.rows <= kLeastPartRows) return false;
    // Each part copies the keys again, so parts shrink only where the threads need them to.
    int64_t size = a.most_part_rows();
    const double row_cost = cost_of(a, sequence) / sequence.rows;
    while (size > kLeastPartRows && row_cost * std::min(size, sequence.rows) > 4 * grain) size /= 2;
    if (sequence.rows <= size) return false;
    for (int64_t row = 0; row < sequence.rows; row += size) {
      const Range rows{row, std::min(row + size, sequence.rows)};
      const double cost = cost_of(a, sequence, {rows.begin / a.group, rows.end / a.group});
      for (int64_t head = 0; head < a.key_heads; ++head) {
        tasks.push_back({{{sequence.index, sequence.index + 1}, {head, head + 1}, rows}, cost});
      }
    }
    return true;
  };
  const std::vector<PlannedTask> tasks = plan(a, threads, split_rows);
  parallel_for(tasks.size(), [&](int64_t index) {
    split_by_unit(a, tasks[index].task, [&](const AttentionTask& some, bool in_pairs) {
      (in_pairs ? NJT_FOR_BFLOAT16(attention_forward) : NJT_CURRENT_ISA(attention_forward))(
          a, results, some);
    });
  });
}

void run_attention_backward(const Attention& a, const AttentionResults& results,
                            AttentionGradients grads, int64_t threads) {
  if (a.keys.total < a.k.size[0]) {
    with_floating_type(a.q.dtype, [&](auto stored) {
      using Stored = decltype(stored);
      clear_gaps<Stored>(grads.k, a.keys, a.key_size);
      clear_gaps<Stored>(grads.v, a.keys, a.value_size);
      if (grads.key_bias.given) clear_gaps<Accumulator<Stored>>(grads.key_bias, a.keys, 1);
    });
  }

  std::vector<std::unique_ptr<Progress[]>> progress;
  const auto split_keys = [&](const AttentionSequence& sequence, double, auto& tasks) {
    const int64_t size = a.most_part_keys();
    if (sequence.keys <= size || a.is_direct(sequence)) return false;
    const int64_t parts = (sequence.keys + size - 1) / size;
    Progress* next = progress.emplace_back(new Progress[parts * a.key_heads]).get();
    // One priority keeps the parts in order. Other heads lie between, so a thread seldom waits.
    const double priority = cost_of(a, sequence);
    for (int64_t key = 0; key < sequence.keys; key += size) {
      for (int64_t head = 0; head < a.key_heads; ++head, ++next) {
        const Range one{sequence.index, sequence.index + 1};
        const Progress* previous = key ? next - a.key_heads : nullptr;
        tasks.push_back({{one, {head, head + 1}, {key, key + size}, previous, next}, priority});
      }
    }
    return true;
  };
  const std::vector<PlannedTask> tasks = plan(a, threads, split_keys);

  grads.partial_q = grads.q;
  std::unique_ptr<float[]> unrounded;
  if (!progress.empty() && (a.q.dtype == DType::kBFloat16 || a.q.dtype == DType::kFloat16)) {
    unrounded.reset(new float[a.q.size[0] * a.heads * a.key_size]);
    grads.partial_q.data = unrounded.get();
    grads.partial_q.dtype = DType::kFloat32;
    grads.partial_q.stride[0] = a.key_size;
    grads.partial_q.stride[1] = a.q.size[0] * a.key_size;
  }

  parallel_for(tasks.size(), [&](int64_t index) {
    const AttentionTask& task = tasks[index].task;
    // Also when the kernel throws, so that no other task waits for ever.
    struct Finish {
      Progress* progress;
      ~Finish() {
        if (progress) report_passed(*progress, 0);
      }
    } finish{task.progress};
    split_by_unit(a, task, [&](const AttentionTask& some, bool in_pairs) {
      (in_pairs ? NJT_FOR_BFLOAT16(attention_backward) : NJT_CURRENT_ISA(attention_backward))(
          a, results, grads, some);
    });
  });
}

}  // namespace njt
