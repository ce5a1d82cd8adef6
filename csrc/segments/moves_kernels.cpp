// Copies of evenly spaced rows, and their adjoint.
#include "runtime/parallel.h"
#include "segments/moves.h"
#include "segments/plan.h"
#include "simd/partial.h"

namespace njt::NJT_ISA {
namespace {

constexpr int64_t kMoveTaskBytes = 1 << 17;

// Whole vectors of elements that lie `kStep` apart. Gives how many elements that was.
template <class Element, int kStep>
int64_t copy_by_shuffling(char* to, const char* from, int64_t count) {
  typedef Element Eight __attribute__((vector_size(8 * sizeof(Element))));
  constexpr int64_t kBytes = sizeof(Element);
  int64_t at = 0;
  for (; at + 8 < count; at += 8) {  // With a step of 2, a load goes one element past its last.
    Eight a, b, out;
    if constexpr (kStep == -1) {
      __builtin_memcpy(&a, from - (at + 7) * kBytes, sizeof(a));
      out = Eight{a[7], a[6], a[5], a[4], a[3], a[2], a[1], a[0]};
    } else {
      __builtin_memcpy(&a, from + 2 * at * kBytes, sizeof(a));
      __builtin_memcpy(&b, from + (2 * at + 8) * kBytes, sizeof(b));
      out = Eight{a[0], a[2], a[4], a[6], b[0], b[2], b[4], b[6]};
    }
    __builtin_memcpy(to + at * kBytes, &out, sizeof(out));
  }
  return at;
}

template <class Element>
void copy_spaced_as(char* to, const char* from, int64_t count, int64_t apart) {
  constexpr int64_t kBytes = sizeof(Element);
  int64_t at = 0;
  if constexpr (kBytes == 2 || kBytes == 4) {
    if (apart == -kBytes) at = copy_by_shuffling<Element, -1>(to, from, count);
    if (apart == 2 * kBytes) at = copy_by_shuffling<Element, 2>(to, from, count);
  }
  for (; at < count; ++at) __builtin_memcpy(to + at * kBytes, from + at * apart, kBytes);
}

// `count` pieces of `bytes` each, which lie `apart` bytes from one another.
void copy_spaced(char* to, const char* from, int64_t count, int64_t apart, int64_t bytes) {
  if (count <= 0) return;
  if (apart == bytes) return static_cast<void>(__builtin_memcpy(to, from, count * bytes));
  if (bytes == 1) return copy_spaced_as<uint8_t>(to, from, count, apart);
  if (bytes == 2) return copy_spaced_as<uint16_t>(to, from, count, apart);
  if (bytes == 4) return copy_spaced_as<uint32_t>(to, from, count, apart);
  if (bytes == 8) return copy_spaced_as<uint64_t>(to, from, count, apart);
  for (int64_t at = 0; at < count; ++at)
    __builtin_memcpy(to + at * bytes, from + at * apart, bytes);
}

// The first move that writes at or after `row`.
int64_t first_move_past(const Move* moves, int64_t count, int64_t row) {
  int64_t low = 0;
  while (low < count) {
    const int64_t middle = low + (count - low) / 2;
    if (moves[middle].target + moves[middle].count > row) {
      count = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

template <class Stored>
NJT_INLINE void add_moved(Stored* to, const Stored* from, int64_t count) {
  constexpr int64_t kCount = kLanes<Number<Stored>>;
  int64_t at = 0;
  for (; at + kCount <= count; at += kCount) store(to + at, load(to + at) + load(from + at));
  if (const int64_t rest = count - at) {
    store_first(to + at, load_first(to + at, rest) + load_first(from + at, rest), rest);
  }
}

template <class Stored>
void undo_in_plane(const Array& moved, const Move* moves, int64_t count, const Array& out,
                   int64_t plane) {
  const int64_t features = out.size[2], apart = moved.stride[1];
  Stored* sums = static_cast<Stored*>(out.data) + plane * out.size[1] * features;
  __builtin_memset(sums, 0, out.size[1] * features * sizeof(Stored));
  for (const Move* move = moves; move < moves + count; ++move) {
    if (move->count == 0) continue;
    Stored* to = sums + move->source * features;
    const Stored* from = moved.at<Stored>(plane, move->target);
    if (move->step == 1 && apart == features) {
      add_moved(to, from, move->count * features);
    } else if (features == 1) {
      for (int64_t at = 0; at < move->count; ++at) {
        Stored* sum = to + at * move->step;
        store_one(sum, load_one(sum) + load_one(from + at * apart));
      }
    } else {
      for (int64_t at = 0; at < move->count; ++at) {
        add_moved(to + at * move->step * features, from + at * apart, features);
      }
    }
  }
}

}  // namespace

void copy_moves(const Array& values, const Move* moves, int64_t count, const Array& out,
                const void* fill, int64_t item_bytes) {
  const int64_t planes = out.size[0], rows = out.size[1], features = out.size[2];
  const int64_t bytes = features * item_bytes, apart = values.stride[1] * item_bytes;
  if (planes == 0 || rows == 0 || bytes == 0) return;
  const int64_t share = divide_up(kMoveTaskBytes, bytes);
  // A task has `share` rows, which may belong to several planes.
  parallel_for(divide_up(planes * rows, share), [&](int64_t task) {
    const int64_t first = task * share, last = smaller(planes * rows, first + share);
    for (int64_t plane = first / rows; plane * rows < last; ++plane) {
      const char* from =
          static_cast<const char*>(values.data) + plane * values.stride[0] * item_bytes;
      char* to = static_cast<char*>(out.data) + plane * rows * bytes;
      int64_t row = larger(first - plane * rows, int64_t{0});
      const int64_t end = smaller(last - plane * rows, rows);
      const auto fill_up_to = [&](int64_t stop) {
        if (stop <= row) return;
        copy_spaced(to + row * bytes, static_cast<const char*>(fill), (stop - row) * features, 0,
                    item_bytes);
        row = stop;
      };
      for (int64_t at = first_move_past(moves, count, row); at < count && row < end; ++at) {
        const Move move = moves[at];
        fill_up_to(smaller(move.target, end));
        const int64_t length = smaller(move.target + move.count, end) - row;
        if (length <= 0) continue;
        const int64_t step = move.count > 1 ? move.step : 1;
        const int64_t source = move.source + (row - move.target) * step;
        copy_spaced(to + row * bytes, from + source * apart, length, step * apart, bytes);
        row += length;
      }
      fill_up_to(end);
    }
  });
}

// Several moves may read one row, so a plane is one task's.
void undo_moves(const Array& moved, const Move* moves, int64_t count, const Array& out) {
  const int64_t planes = out.size[0], elements = out.size[1] * out.size[2];
  with_floating_type(out.dtype, [&](auto stored) {
    if (elements == 0) return;
    const int64_t share = divide_up(kMoveTaskBytes, elements * int64_t{sizeof(stored)});
    parallel_for(divide_up(planes, share), [&](int64_t task) {
      for (int64_t plane = task * share; plane < smaller(planes, (task + 1) * share); ++plane) {
        undo_in_plane<decltype(stored)>(moved, moves, count, out, plane);
      }
    });
  });
}

}  // namespace njt::NJT_ISA
