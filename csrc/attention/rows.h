// Copies between tensors, which have any dtype and strides, and scratch memory, where rows have
// the accumulator's type, lie side by side and are padded with zeros to whole vectors. Little
// but these copies knows a dtype, so the rest is compiled just for float and double.
#pragma once

#include "attention/tile.h"
#include "runtime/scratch.h"
#include "simd/partial.h"

namespace njt::NJT_ISA {

template <class T>
struct Rows {
  T* data;
  int64_t size, width;  // Features, without and with the padding.
  int64_t stride;

  NJT_INLINE T* operator[](int64_t row) const { return data + row * stride; }
  NJT_INLINE Rows from(int64_t row) const { return {(*this)[row], size, width, stride}; }

  NJT_INLINE void clear(int64_t count) const {
    __builtin_memset(data, 0, count * stride * sizeof(T));
  }
};

// Deals out the thread's scratch memory.
class Arena {
 public:
  // Calls claim(arena) twice: to learn how much it takes, and then with that much memory.
  template <class Claim>
  static void divide(Claim claim) {
    Arena measured;
    claim(measured);
    Arena real;
    real.next_ = reinterpret_cast<uintptr_t>(thread_scratch(measured.next_));
    claim(real);
  }

  template <class Element>
  Element* take(int64_t count) {
    const uintptr_t start = next_;
    next_ += round_up(count * sizeof(Element), kCacheLine);
    return reinterpret_cast<Element*>(start);
  }

  template <class T>
  Rows<T> take_rows(int64_t count, int64_t size) {
    const int64_t width = round_up(size, kLanes<T>);
    // A power of two would put a column of wide rows into a few sets of the cache.
    const int64_t stride =
        width + (width * sizeof(T) % (8 * kCacheLine) ? 0 : kCacheLine / sizeof(T));
    return {take<T>(count * stride), size, width, stride};
  }

 private:
  uintptr_t next_ = 0;
};

// Calls visit(feature, count) for each vector of a row. `count` is a constant for whole vectors.
template <class T, class Visit>
NJT_INLINE void for_each_vector(int64_t size, Visit visit) {
  int64_t feature = 0;
  for (; feature + kLanes<T> <= size; feature += kLanes<T>) visit(feature, kLanes<T>);
  if (feature < size) visit(feature, size - feature);
}

// Calls visit(row, vectors) for each row, where vectors(f) is for_each_vector(size, f). Short rows
// of the usual sizes get no inner loop, which would cost more than their copy.
template <class T, class Visit>
NJT_INLINE void for_each_row(int64_t count, int64_t size, Visit visit) {
  const auto loop = [&](auto vectors) NJT_INLINE_LAMBDA {
    for (int64_t row = 0; row < count; ++row) visit(row, vectors);
  };
  const auto unrolled = [](auto whole) NJT_INLINE_LAMBDA {
    return [](auto each) NJT_INLINE_LAMBDA {
      NJT_UNROLL for (int i = 0; i < decltype(whole)::value; ++i) each(i * kLanes<T>, kLanes<T>);
    };
  };
  if (size == 2 * kLanes<T>) return loop(unrolled(std::integral_constant<int, 2>{}));
  if (size == 4 * kLanes<T>) return loop(unrolled(std::integral_constant<int, 4>{}));
  loop([=](auto each) NJT_INLINE_LAMBDA { for_each_vector<T>(size, each); });
}

template <class Stored, class T = Accumulator<Stored>>
NJT_INLINE Vec<T> load_some(const Stored* from, int64_t count) {
  return count == kLanes<T> ? load(from) : load_first(from, count);
}

template <class Stored, class T = Accumulator<Stored>>
NJT_INLINE void store_some(Stored* to, Vec<Accumulator<Stored>> vector, int64_t count) {
  count == kLanes<T> ? store(to, vector) : store_first(to, vector, count);
}

// to[row] = factor * source(row), whose features lie `stride` apart.
template <class T, class Source>
NJT_INLINE void read_rows(Rows<T> to, int64_t count, Source source, int64_t stride, T factor) {
  if (stride != 1) {
    to.clear(count);
    for (int64_t row = 0; row < count; ++row) {
      const auto* from = source(row);
      for (int64_t i = 0; i < to.size; ++i) to[row][i] = load_one(from + i * stride) * factor;
    }
    return;
  }
  for_each_row<T>(count, to.size, [&](int64_t row, auto vectors) NJT_INLINE_LAMBDA {
    const auto* from = source(row);
    vectors([&](int64_t feature, int64_t lanes) NJT_INLINE_LAMBDA {
      store(to[row] + feature, load_some(from + feature, lanes) * factor);
    });
  });
}

// target(row) = factor(row) * from[row]
template <class T, class Target, class Factor>
NJT_INLINE void write_rows(Rows<T> from, int64_t count, Target target, Factor factor) {
  for_each_row<T>(count, from.size, [&](int64_t row, auto vectors) NJT_INLINE_LAMBDA {
    auto* to = target(row);
    const T scale = factor(row);
    vectors([&](int64_t feature, int64_t lanes) NJT_INLINE_LAMBDA {
      store_some(to + feature, load(from[row] + feature) * scale, lanes);
    });
  });
}

// Reads a block's rows of a (Tq, H, features) array.
template <class T>
NJT_NOINLINE NJT_FLATTEN void read_queries(Rows<T> to, const Array& array,
                                           const QueryBlock<T>& block, T factor) {
  with_stored_type<T>(array.dtype, [&](auto stored) NJT_OUTER_LAMBDA {
    read_rows(to, block.count, block.template rows_in<decltype(stored)>(array), array.stride[2],
              factor);
  });
}

// Writes them, each times its own factor.
template <class T>
NJT_NOINLINE NJT_FLATTEN void write_queries(Rows<T> from, const Array& array,
                                            const QueryBlock<T>& block, const T* factors) {
  with_stored_type<T>(array.dtype, [&](auto stored) NJT_OUTER_LAMBDA {
    write_rows(from, block.count, block.template rows_in<decltype(stored)>(array),
               [=](int64_t lane) { return factors[lane]; });
  });
}

// Reads `count` rows of one head of a (Tk, Hkv, features) array.
template <class T>
NJT_NOINLINE NJT_FLATTEN void read_keys(Rows<T> to, const Array& array, int64_t first,
                                        int64_t count, int64_t head) {
  with_stored_type<T>(array.dtype, [&](auto stored) NJT_OUTER_LAMBDA {
    const auto* start = array.at<decltype(stored)>(first, head);
    const int64_t stride = array.stride[0];
    read_rows(to, count, [&](int64_t row) { return start + row * stride; }, array.stride[2], T(1));
  });
}

template <class T>
NJT_NOINLINE NJT_FLATTEN void write_keys(Rows<T> from, const Array& array, int64_t first,
                                         int64_t count, int64_t head, T factor) {
  with_stored_type<T>(array.dtype, [&](auto stored) NJT_OUTER_LAMBDA {
    auto* start = array.at<decltype(stored)>(first, head);
    const int64_t stride = array.stride[0];
    write_rows(
        from, count, [&](int64_t row) { return start + row * stride; },
        [=](int64_t) { return factor; });
  });
}

// columns[feature][lane] = rows[lane][feature]. Spare lanes repeat the last row.
template <class T>
NJT_NOINLINE void transpose_block(T* columns, Rows<T> rows, int64_t count) {
  for (int64_t lane = 0; lane < count; lane += kLanes<T>) {
    for (int64_t feature = 0; feature < rows.width; feature += kLanes<T>) {
      Vec<T> square[kLanes<T>];
      const T *from = rows[lane] + feature, *last = rows[count - 1] + feature;
      NJT_UNROLL for (int i = 0; i < kLanes<T>; ++i, from += rows.stride) {
        square[i] = load(from < last ? from : last);
      }
      transpose<T>(square);
      NJT_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
        store(columns + (feature + i) * kBlockRows<T> + lane, square[i]);
      }
    }
  }
}

}  // namespace njt::NJT_ISA
