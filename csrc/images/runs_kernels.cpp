// Copies between runs of packed rows and lines of one width.
#include "images/runs.h"
#include "runtime/parallel.h"
#include "segments/plan.h"
#include "simd/partial.h"

namespace njt::NJT_ISA {
namespace {

constexpr int64_t kRunTaskBytes = 1 << 17;  // Stays in the cache between a fill and the sums.
constexpr int64_t kMostRunTasks = 1024;
constexpr int64_t kRunsPerBlock = 64;

struct RowRange {
  int64_t begin, end;
};

template <class Stored>
NJT_INLINE void add_elements(Stored* to, const Stored* from, int64_t count) {
  constexpr int64_t kCount = kLanes<Number<Stored>>;
  int64_t at = 0;
  for (; at + kCount <= count; at += kCount) store(to + at, load(to + at) + load(from + at));
  if (const int64_t rest = count - at) {
    store_first(to + at, load_first(to + at, rest) + load_first(from + at, rest), rest);
  }
}

// Sums what belongs in the rows `own`. `reach` has the rows that each block of runs touches.
template <class Stored>
void sum_into_rows(const Array& lines, const Run* runs, const RowRange* reach, const Array& values,
                   RowRange own, bool clamp) {
  const int64_t count = lines.size[0], width = lines.size[1], features = lines.size[2];
  Stored* out = static_cast<Stored*>(values.data);
  // Adding to -0 changes no bit, so rows that only one run holds are exact copies.
  Stored nothing;
  store_one(&nothing, -0.0f);
  for (int64_t at = own.begin * features; at < own.end * features; ++at) out[at] = nothing;

  for (int64_t block = 0; block * kRunsPerBlock < count; ++block) {
    if (reach[block].end <= own.begin || own.end <= reach[block].begin) continue;
    for (int64_t line = block * kRunsPerBlock; line < smaller(count, (block + 1) * kRunsPerBlock);
         ++line) {
      const Run run = runs[line];
      const int64_t begin = larger(run.first, own.begin);
      const int64_t end = smaller(run.first + run.count, own.end);
      if (begin >= end) continue;
      const Stored* from = static_cast<const Stored*>(lines.data) + line * width * features;
      // One call for the run, and with `clamp` one for each position outside it.
      for (int64_t at = clamp ? 0 : run.shift; at < (clamp ? width : run.shift + 1);) {
        const bool is_run = at == run.shift;
        const int64_t row = is_run ? begin : run.first + (at < run.shift ? 0 : run.count - 1);
        if (begin <= row && row < end) {
          add_elements(out + row * features, from + (at + is_run * (row - run.first)) * features,
                       (is_run ? end - begin : 1) * features);
        }
        at += is_run ? run.count : 1;
      }
    }
  }
}

}  // namespace

void gather_runs(const Array& values, const Run* runs, const Array& lines, bool clamp,
                 int64_t item_bytes) {
  const int64_t count = lines.size[0], width = lines.size[1], bytes = lines.size[2] * item_bytes;
  if (width == 0 || bytes == 0) return;
  const int64_t share = divide_up(kRunTaskBytes, width * bytes);
  parallel_for(divide_up(count, share), [&](int64_t task) {
    for (int64_t line = task * share; line < smaller(count, (task + 1) * share); ++line) {
      const Run run = runs[line];
      char* to = static_cast<char*>(lines.data) + line * width * bytes;
      if (run.count == 0) {
        __builtin_memset(to, 0, width * bytes);
        continue;
      }
      const char* from = static_cast<const char*>(values.data) + run.first * bytes;
      const auto fill = [&](int64_t begin, int64_t end, const char* edge) {
        if (!clamp && begin < end) __builtin_memset(to + begin * bytes, 0, (end - begin) * bytes);
        for (; clamp && begin < end; ++begin) __builtin_memcpy(to + begin * bytes, edge, bytes);
      };
      fill(0, run.shift, from);
      __builtin_memcpy(to + run.shift * bytes, from, run.count * bytes);
      fill(run.shift + run.count, width, from + (run.count - 1) * bytes);
    }
  });
}

// Runs overlap, so each task owns some rows of the result, and looks for the runs that touch them.
void scatter_runs(const Array& lines, const Run* runs, const Array& values, bool clamp) {
  const int64_t count = lines.size[0], rows = values.size[0];
  if (rows == 0 || values.size[1] == 0) return;
  const Buffer buffer(divide_up(count, kRunsPerBlock), sizeof(RowRange));
  RowRange* reach = buffer.as<RowRange>();
  for (int64_t line = 0; line < count; ++line) {
    RowRange& range = reach[line / kRunsPerBlock];
    if (line % kRunsPerBlock == 0) range = {rows, 0};
    const Run run = runs[line];
    if (run.count == 0) continue;
    range = {smaller(range.begin, run.first), larger(range.end, run.first + run.count)};
  }
  const int64_t bytes = values.size[1] * floating_bytes(values.dtype);
  const int64_t share = larger(divide_up(kRunTaskBytes, bytes), divide_up(rows, kMostRunTasks));
  with_floating_type(values.dtype, [&](auto stored) {
    parallel_for(divide_up(rows, share), [&](int64_t task) {
      const RowRange own{task * share, smaller(rows, (task + 1) * share)};
      sum_into_rows<decltype(stored)>(lines, runs, reach, values, own, clamp);
    });
  });
}

}  // namespace njt::NJT_ISA
