// A stable sort of each column of each sequence. Short runs are sorted by counting, for each key,
// the keys that come before it, which needs no branch; longer sequences then merge their runs.
#include "runtime/scratch.h"
#include "segments/segments.h"
#include "segments/strips.h"

namespace njt::NJT_ISA {
namespace {

constexpr int64_t kRun = 8 * kLanes<float>;
constexpr int64_t kMostScratchRows = 1 << 14;

// An integer that sorts as the element should: both zeros alike, and every NaN last.
template <class Stored, class Key = IntLike<Number<Stored>>>
NJT_INLINE Key key_of(const Stored* element) {
  if constexpr (std::is_integral_v<Stored>) {
    return *element;
  } else {
    constexpr Key kLargest = static_cast<std::make_unsigned_t<Key>>(-1) >> 1;
    const auto value = load_one(element);
    const Key bits = bit_cast<Key>(value), sign = bits >> (8 * sizeof(Key) - 1);
    return value != value ? kLargest : ((bits & kLargest) ^ sign) - sign;
  }
}

template <class Key>
struct SortEntry {
  Key key;
  int64_t position;
};

// Writes entries [begin, end) of the merge of each two neighbouring runs of `from`.
template <class Key>
NJT_NOINLINE void merge_runs(const SortEntry<Key>* from, SortEntry<Key>* to, int64_t length,
                             int64_t run, int64_t begin, int64_t end) {
  for (int64_t pair = begin - begin % (2 * run); pair < end; pair += 2 * run) {
    const int64_t middle = smaller(pair + run, length), stop = smaller(pair + 2 * run, length);
    // Find how many of the entries before `next` come from the left run.
    int64_t next = larger(begin, pair);
    int64_t left = larger(pair, next - (stop - middle)), high = smaller(next, middle);
    while (left < high) {
      const int64_t probe = (left + high) / 2;
      if (from[probe].key <= from[middle + (next - probe) - 1].key) {
        left = probe + 1;
      } else {
        high = probe;
      }
    }
    int64_t right = middle + (next - left);
    const int64_t last = smaller(stop, end);
    for (; next < last && left < middle && right < stop; ++next) {
      const int64_t takes_right = from[right].key < from[left].key;
      to[next] = from[left + ((right - left) & -takes_right)];
      right += takes_right;
      left += 1 - takes_right;
    }
    for (int64_t rest = left < middle ? left : right; next < last;) to[next++] = from[rest++];
  }
}

// One column of one sequence.
template <class Stored>
struct SortedColumn {
  using Key = IntLike<Number<Stored>>;
  using Entry = SortEntry<Key>;
  const Stored* values;
  int64_t* out;
  int64_t value_stride, out_stride, length;
  bool descending;

  // Calls put(rank, entry) for each of the `count` <= kRun rows from `begin`.
  template <class Put>
  NJT_INLINE void rank_run(int64_t begin, int64_t count, Put put) const {
    Key keys[kRun], ranks[kRun];
    for (int64_t i = 0; i < count; ++i) {
      keys[i] = key_of(values + (begin + i) * value_stride) ^ -Key{descending};
    }
    for (int64_t i = 0; i < count; i += kLanes<Key>) {
      const int64_t stop = smaller(i + kLanes<Key>, count);
      const Vec<Key> own = load_first(keys + i, stop - i);
      // Equal keys count only if they stand earlier. A true comparison is -1.
      Vec<Key> rank{}, index = lane_indices<Key>();
      for (int64_t j = 0; j < i; ++j) rank -= keys[j] <= own;
      for (int64_t j = i; j < stop; ++j, index -= 1) {
        rank -= (keys[j] < own) | ((keys[j] == own) & (index > 0));
      }
      for (int64_t j = stop; j < count; ++j) rank -= keys[j] < own;
      store(ranks + i, rank);
    }
    for (int64_t i = 0; i < count; ++i) put(ranks[i], Entry{keys[i], begin + i});
  }

  // Sorts each run of the rows [begin, end) into `to`.
  NJT_NOINLINE void sort_runs(Entry* to, int64_t begin, int64_t end) const {
    for (; begin < end; begin += kRun) {
      rank_run(begin, smaller(kRun, end - begin),
               [&](int64_t rank, Entry entry) { to[begin + rank] = entry; });
    }
  }

  // `entries` has room for 2 * length. for_parts(work) calls work(begin, end) on ranges that cover
  // the rows and begin at multiples of kRun.
  template <class ForParts>
  void merge_sort(Entry* entries, ForParts for_parts) const {
    Entry *from = entries, *to = entries + length;
    for_parts([&](int64_t begin, int64_t end) { sort_runs(from, begin, end); });
    for (int64_t run = kRun; run < length; run *= 2) {
      for_parts([&](int64_t begin, int64_t end) { merge_runs(from, to, length, run, begin, end); });
      Entry* merged = to;
      to = from;
      from = merged;
    }
    for_parts([&](int64_t begin, int64_t end) {
      for (; begin < end; ++begin) out[begin * out_stride] = from[begin].position;
    });
  }

  void sort() const {
    if (length <= kRun) {
      return rank_run(0, length,
                      [&](int64_t rank, Entry entry) { out[rank * out_stride] = entry.position; });
    }
    // A thread keeps its scratch memory for good, so a long sequence brings its own.
    const bool is_long = length > kMostScratchRows;
    const Buffer own(is_long ? length : 0, 2 * sizeof(Entry));
    void* entries = is_long ? own.as<void>() : thread_scratch(2 * length * sizeof(Entry));
    merge_sort(static_cast<Entry*>(entries), [&](auto work) { work(0, length); });
  }

  void sort_on_all_threads(int64_t parts) const {
    const Buffer entries(length, 2 * sizeof(Entry));
    const int64_t rows = round_up(divide_up(length, parts), kRun);
    merge_sort(entries.as<Entry>(), [&](auto work) {
      parallel_for(divide_up(length, rows),
                   [&](int64_t part) { work(part * rows, smaller((part + 1) * rows, length)); });
    });
  }
};

template <class Stored>
void argsort(const Plan& plan, Matrix<Stored> values, Matrix<int64_t> out, bool descending) {
  const auto column_of = [&](int64_t sequence, int64_t column) {
    const int64_t start = plan.sequences.start(sequence);
    return SortedColumn<Stored>{values.at(start, column),
                                out.at(start, column),
                                values.stride,
                                out.stride,
                                plan.sequences.length(sequence),
                                descending};
  };
  // The pieces of a split sequence take a share of its columns each, if there are enough.
  const bool shares_columns = plan.width >= 8;
  parallel_for(plan.task_count * plan.block_count, [&](int64_t item) {
    const int64_t index = item / plan.block_count;
    const Task& task = plan.tasks[index];
    int64_t from = item % plan.block_count * plan.block_width;
    int64_t to = smaller(from + plan.block_width, plan.width);
    if (task.is_piece()) {
      if (!shares_columns) return;
      const int64_t share = divide_up(to - from, task.last_piece - task.first_piece);
      from += (index - task.first_piece) * share;
      to = smaller(to, from + share);
    }
    for (int64_t sequence = task.first; sequence < task.last; ++sequence) {
      for (int64_t column = from; column < to; ++column) column_of(sequence, column).sort();
    }
  });
  for (int64_t index = 0; index < plan.task_count && !shares_columns; ++index) {
    const Task& task = plan.tasks[index];
    if (!task.is_piece() || index != task.first_piece) continue;
    for (int64_t column = 0; column < plan.width; ++column) {
      column_of(task.first, column).sort_on_all_threads(4 * (task.last_piece - index));
    }
  }
}

}  // namespace

void segment_argsort(const Plan& plan, const Array& values, const Array& out, bool descending) {
  with_number_type<int64_t>(values.dtype, [&](auto stored) {
    argsort(plan, Matrix<decltype(stored)>(values), Matrix<int64_t>(out), descending);
  });
}

}  // namespace njt::NJT_ISA
