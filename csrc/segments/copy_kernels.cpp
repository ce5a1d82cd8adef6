// Broadcast and padding. They only move bytes, so one version serves every dtype.
#include "runtime/parallel.h"
#include "segments/segments.h"
#include "simd/simd.h"

namespace njt::NJT_ISA {
namespace {

constexpr int64_t kLeastTaskBytes = 1 << 17;
constexpr int64_t kWantedCopyTasks = 64;

// Inline, because a call to memcpy costs more than the copy of a short row.
NJT_INLINE void copy(char* to, const char* from, int64_t bytes) {
  int64_t done = 0;
  for (; done + kVectorBytes <= bytes; done += kVectorBytes) {
    __builtin_memcpy(to + done, from + done, kVectorBytes);
  }
  if (done == bytes) return;
#if defined(__AVX512F__)
  const uint64_t mask = (uint64_t{1} << (bytes - done)) - 1;
  _mm512_mask_storeu_epi8(to + done, mask, _mm512_maskz_loadu_epi8(mask, from + done));
#else
  __builtin_memcpy(to + done, from + done, bytes - done);
#endif
}

// Writes `count` rows of `bytes` bytes, one after another. In `from` they lie `stride` apart.
NJT_INLINE void copy_rows(char* to, const char* from, int64_t stride, int64_t bytes,
                          int64_t count) {
  if (stride == bytes) return copy(to, from, count * bytes);
  for (int64_t row = 0; row < count; ++row) copy(to + row * bytes, from + row * stride, bytes);
}

template <class Word>
NJT_INLINE void repeat_word(char* to, const char* from, int64_t count) {
  Word word;
  __builtin_memcpy(&word, from, sizeof(word));
  const Vec<Word> words = broadcast(word);
  int64_t bytes = count * sizeof(Word);
  for (; bytes >= kVectorBytes; bytes -= kVectorBytes, to += kVectorBytes) {
    __builtin_memcpy(to, &words, kVectorBytes);
  }
  copy(to, reinterpret_cast<const char*>(&words), bytes);
}

// Writes the `bytes` bytes at `from`, `count` times.
NJT_INLINE void repeat(char* to, const char* from, int64_t bytes, int64_t count) {
  switch (bytes) {
    case 1:
      return repeat_word<uint8_t>(to, from, count);
    case 2:
      return repeat_word<uint16_t>(to, from, count);
    case 4:
      return repeat_word<uint32_t>(to, from, count);
    case 8:
      return repeat_word<uint64_t>(to, from, count);
    default:
      return copy_rows(to, from, 0, bytes, count);
  }
}

NJT_INLINE char* address(const Array& array, int64_t item_bytes, int64_t i, int64_t j = 0) {
  return static_cast<char*>(array.data) + (i * array.stride[0] + j * array.stride[1]) * item_bytes;
}

// Calls work(sequence, position, to, count) for `count` rows from `position` of a sequence, whose
// place in the packed `out` is `to`. Together the calls cover `out`.
template <class Work>
void for_each_span(const Plan& plan, const Array& out, int64_t item_bytes, Work work) {
  parallel_for(plan.task_count, [&](int64_t index) {
    const Task task = plan.tasks[index];
    for (int64_t sequence = task.first; sequence < task.last; ++sequence) {
      const int64_t start = plan.sequences.start(sequence), begin = larger(start, task.begin);
      const int64_t end = smaller(plan.sequences.start(sequence + 1), task.end);
      if (begin < end) work(sequence, begin - start, address(out, item_bytes, begin), end - begin);
    }
  });
}

}  // namespace

void segment_broadcast(const Plan& plan, const Array& rows, const Array& out, int64_t item_bytes) {
  for_each_span(plan, out, item_bytes, [&](int64_t sequence, int64_t, char* to, int64_t count) {
    repeat(to, address(rows, item_bytes, sequence), plan.width * item_bytes, count);
  });
}

void from_padded(const Plan& plan, const Array& padded, const Array& out, int64_t item_bytes) {
  const int64_t bytes = plan.width * item_bytes;
  for_each_span(plan, out, item_bytes,
                [&](int64_t sequence, int64_t position, char* to, int64_t count) {
                  const int64_t real = larger(0, smaller(count, padded.size[1] - position));
                  if (real > 0) {
                    copy_rows(to, address(padded, item_bytes, sequence, position),
                              padded.stride[1] * item_bytes, bytes, real);
                  }
                  if (real < count) __builtin_memset(to + real * bytes, 0, (count - real) * bytes);
                });
}

void to_padded(const Sequences& sequences, const Array& values, const void* fill,
               const Array& padded, int64_t item_bytes) {
  const int64_t length = padded.size[1], width = padded.size[2], bytes = width * item_bytes;
  if (length == 0 || width == 0) return;
  // Every padded row costs about the same, so tasks are equal ranges of them.
  const int64_t rows = sequences.count * length;
  const int64_t share =
      larger(divide_up(kLeastTaskBytes, bytes), divide_up(rows, kWantedCopyTasks));
  parallel_for(divide_up(rows, share), [&](int64_t task) {
    const int64_t end = smaller(rows, (task + 1) * share);
    for (int64_t row = task * share, sequence = row / length; row < end; ++sequence) {
      const int64_t position = row - sequence * length;
      const int64_t count = smaller(length - position, end - row);
      const int64_t real = larger(0, smaller(count, sequences.length(sequence) - position));
      char* to = static_cast<char*>(padded.data) + row * bytes;
      if (real > 0) {
        copy_rows(to, address(values, item_bytes, sequences.start(sequence) + position),
                  values.stride[0] * item_bytes, bytes, real);
      }
      repeat(to + real * bytes, static_cast<const char*>(fill), item_bytes, (count - real) * width);
      row += count;
    }
  });
}

}  // namespace njt::NJT_ISA
