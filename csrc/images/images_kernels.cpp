// Convolution and max pooling on packed images, with the channels in the lanes.
#include <new>

#include "images/images.h"
#include "runtime/parallel.h"
#include "runtime/scratch.h"
#include "simd/matmul_tile.h"
#include "simd/partial.h"

namespace njt::NJT_ISA {
namespace {

constexpr int64_t kFloatLanes = kLanes<float>;

NJT_INLINE float* cell_at(const Array& cells, Image image, int64_t y, int64_t x) {
  return static_cast<float*>(cells.data) + (image.first + y * image.width + x) * cells.size[1];
}

// A band's inputs, between zeros, so that no loop over them need check a bound.
struct PaddedBand {
  const float* corner;  // The lowest taps of the band's first output.
  int64_t pitch, channels;
  float* spare;  // `spare_floats` more.

  NJT_INLINE int64_t offset(const Convolution& plan, const Tap& tap) const {
    return (tap.y - plan.y.low) * pitch + (tap.x - plan.x.low) * channels;
  }
};

PaddedBand pad_band(const Convolution& plan, const Band& band, const Array& values,
                    int64_t spare_floats) {
  const int64_t channels = values.size[1];
  const int64_t lines = (band.end - band.begin - 1) * plan.y.step + plan.y.high - plan.y.low + 1;
  // The last tile of a line may overhang it.
  const int64_t periods = divide_up(band.to.width, plan.x.period) + kTileRows<1>;
  const int64_t columns = periods * plan.x.step + plan.x.high - plan.x.low;
  const int64_t pitch = columns * channels;
  int64_t floats;
  if (__builtin_mul_overflow(lines, pitch, &floats) || floats > int64_t{1} << 58) {
    throw std::bad_alloc();
  }
  floats = round_up(floats, kWeightColumns);
  float* scratch = static_cast<float*>(thread_scratch((floats + spare_floats + 1) * sizeof(float)));
  const int64_t begin = larger(plan.x.low, 0), end = smaller(plan.x.low + columns, band.from.width);
  for (int64_t line = 0; line < lines; ++line) {
    const int64_t y = band.begin * plan.y.step + plan.y.low + line;
    const bool is_real = 0 <= y && y < band.from.height && begin < end && channels > 0;
    const int64_t before = is_real ? (begin - plan.x.low) * channels : 0;
    const int64_t count = is_real ? (end - begin) * channels : 0;
    float* to = scratch + line * pitch;
    __builtin_memset(to, 0, before * sizeof(float));
    if (is_real)
      __builtin_memcpy(to + before, cell_at(values, band.from, y, begin), count * sizeof(float));
    __builtin_memset(to + before + count, 0, (pitch - before - count) * sizeof(float));
  }
  return {scratch, pitch, channels, scratch + floats};
}

// One phase of one line of outputs, for `Vectors` vectors of channels from `column` on.
template <int Vectors>
NJT_NOINLINE void convolve_line(const Convolution& plan, const Phase& phase, PaddedBand inputs,
                                const Array& weights, const float* bias, int64_t column, float* out,
                                int64_t count, int64_t width) {
  constexpr int kRows = kTileRows<Vectors>;
  const int64_t step = plan.x.step * inputs.channels, weight_pitch = weights.size[1];
  const int64_t last_lanes = smaller(width - column - (Vectors - 1) * kFloatLanes, kFloatLanes);
  for (int64_t first = 0; first < count; first += kRows) {
    Vec<float> sums[kRows][Vectors];
    NJT_UNROLL for (int r = 0; r < kRows; ++r) {
      NJT_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] =
          load(bias + column + v * kFloatLanes);
    }
    for (const Tap* tap = phase.begin; tap != phase.end; ++tap) {
      const float* left = inputs.corner + inputs.offset(plan, *tap) + first * step;
      const float* right = static_cast<const float*>(weights.data) + tap->row * weight_pitch;
      for (const float* end = left + tap->length; left != end; ++left, right += weight_pitch) {
        Vec<float> rights[Vectors];
        NJT_UNROLL for (int v = 0; v < Vectors; ++v) rights[v] =
            load(right + column + v * kFloatLanes);
        NJT_UNROLL for (int r = 0; r < kRows; ++r) {
          const Vec<float> factor = broadcast(left[r * step]);
          NJT_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += factor * rights[v];
        }
      }
    }
    NJT_UNROLL for (int r = 0; r < kRows; ++r) {
      if (first + r >= count) break;
      float* to = out + (first + r) * plan.x.period * width + column;
      NJT_UNROLL for (int v = 0; v + 1 < Vectors; ++v) store(to + v * kFloatLanes, sums[r][v]);
      store_first(to + (Vectors - 1) * kFloatLanes, sums[r][Vectors - 1], last_lanes);
    }
  }
}

// Adds a band's share of the weights' gradient to `sums`, for `Vectors` vectors of its columns.
template <int Vectors>
NJT_NOINLINE void sum_band(const Convolution& plan, const Band& band, PaddedBand inputs,
                           const float* grad, float* sums, int64_t depth, int64_t pitch) {
  constexpr int kRows = kTileRows<Vectors>;
  const int64_t step = plan.x.step * inputs.channels, width = band.to.width;
  const Tap* tap = plan.phases[0].begin;
  for (int64_t first = 0; first < depth; first += kRows) {
    int64_t offsets[kRows];
    for (int r = 0; r < kRows; ++r) {
      const int64_t row = smaller(first + r, depth - 1);
      if (row == tap->row + tap->length) ++tap;
      offsets[r] = inputs.offset(plan, *tap) + row - tap->row;
    }
    Vec<float> own[kRows][Vectors] = {};
    for (int64_t line = 0; line < band.end - band.begin; ++line) {
      const float* left = inputs.corner + line * plan.y.step * inputs.pitch;
      for (int64_t x = 0; x < width; ++x, left += step) {
        const float* right = grad + (line * width + x) * pitch;
        Vec<float> rights[Vectors];
        NJT_UNROLL for (int v = 0; v < Vectors; ++v) rights[v] = load(right + v * kFloatLanes);
        NJT_UNROLL for (int r = 0; r < kRows; ++r) {
          const Vec<float> factor = broadcast(left[offsets[r]]);
          NJT_UNROLL for (int v = 0; v < Vectors; ++v) own[r][v] += factor * rights[v];
        }
      }
    }
    NJT_UNROLL for (int r = 0; r < kRows; ++r) {
      if (first + r >= depth) break;
      NJT_UNROLL for (int v = 0; v < Vectors; ++v) {
        float* to = sums + (first + r) * pitch + v * kFloatLanes;
        store(to, load(to) + own[r][v]);
      }
    }
  }
}

// Calls visit(column, vectors) for panels that cover `width` columns. Three vectors go as two and
// one, which spares the build a shape of tile.
template <class Visit>
NJT_INLINE void for_each_panel(int64_t width, Visit visit) {
  for (int64_t column = 0; column < width;) {
    const int64_t left = divide_up(width - column, kFloatLanes);
    const auto take = [&](auto vectors) NJT_INLINE_LAMBDA {
      visit(column, vectors);
      column += vectors * kFloatLanes;
    };
    if (left >= kTileVectors) {
      take(std::integral_constant<int, kTileVectors>{});
    } else if (left >= 2) {
      take(std::integral_constant<int, 2>{});
    } else {
      take(std::integral_constant<int, 1>{});
    }
  }
}

// The taps of a window that lie within a side: begin, begin + dilation, ..., up to `end`.
struct RealTaps {
  int64_t begin, end;

  NJT_INLINE RealTaps(Window window, int64_t index, int64_t side)
      : begin(index * window.stride - window.before),
        end(smaller(begin + (window.size - 1) * window.dilation + 1, side)) {
    while (begin < 0) begin += window.dilation;
  }
};

// As in dense, the first of equal keys wins, and the last NaN. Gives what(y, x) of the winner.
template <class What>
NJT_INLINE Vec<float> at_maximum(const Array& keys, Image image, RealTaps rows, RealTaps columns,
                                 Window y, Window x, int64_t channel, int64_t lanes, What what) {
  Vec<float> best = broadcast(-kInfinity<float>);
  if (rows.begin >= rows.end || columns.begin >= columns.end) return best;
  Vec<float> picked = what(rows.begin, columns.begin);
  for (int64_t row = rows.begin; row < rows.end; row += y.dilation) {
    for (int64_t column = columns.begin; column < columns.end; column += x.dilation) {
      const Vec<float> key = load_first(cell_at(keys, image, row, column) + channel, lanes);
      const Vec<float> own = what(row, column);
      picked = key != key ? own : key > best ? own : picked;
      best = maximum(key, best);
    }
  }
  return picked;
}

void pool_band(const Band band, Window y, Window x, const Array values, const Array keys,
               const Array out) {
  const int64_t channels = out.size[1];
  for (int64_t line = band.begin; line < band.end; ++line) {
    const RealTaps rows(y, line, band.from.height);
    for (int64_t index = 0; index < band.to.width; ++index) {
      const RealTaps columns(x, index, band.from.width);
      for (int64_t channel = 0; channel < channels; channel += kFloatLanes) {
        const int64_t lanes = smaller(channels - channel, kFloatLanes);
        const auto value = [&](int64_t row, int64_t column) NJT_INLINE_LAMBDA {
          return load_first(cell_at(values, band.from, row, column) + channel, lanes);
        };
        store_first(cell_at(out, band.to, line, index) + channel,
                    at_maximum(keys, band.from, rows, columns, y, x, channel, lanes, value), lanes);
      }
    }
  }
}

// A task owns lines of the large image, and visits every window that reaches into them.
void unpool_band(const Band band, Window y, Window x, const Array values, const Array keys,
                 const Array out) {
  const int64_t channels = out.size[1], span = (y.size - 1) * y.dilation + 1;
  const int64_t begin = band.begin * y.stride, end = smaller(band.end * y.stride, band.to.height);
  __builtin_memset(cell_at(out, band.to, begin, 0), 0,
                   (end - begin) * band.to.width * channels * sizeof(float));
  const int64_t stop = smaller(divide_up(end + y.before, y.stride), band.from.height);
  for (int64_t line = divide_up(larger(begin + y.before - span + 1, 0), y.stride); line < stop;
       ++line) {
    const RealTaps rows(y, line, band.to.height);
    for (int64_t index = 0; index < band.from.width; ++index) {
      const RealTaps columns(x, index, band.to.width);
      for (int64_t channel = 0; channel < channels; channel += kFloatLanes) {
        const int64_t lanes = smaller(channels - channel, kFloatLanes);
        // Taps are numbered in floats, which are exact for every window that is accepted.
        const float pitch = columns.end - columns.begin;
        const auto number = [&](int64_t row, int64_t column) NJT_INLINE_LAMBDA {
          return broadcast((row - rows.begin) * pitch + (column - columns.begin));
        };
        const auto winner = at_maximum(keys, band.to, rows, columns, y, x, channel, lanes, number);
        const auto value = load_first(cell_at(values, band.from, line, index) + channel, lanes);
        for (int64_t row = rows.begin; row < rows.end; row += y.dilation) {
          for (int64_t column = columns.begin; column < columns.end; column += x.dilation) {
            if (row < begin || row >= end) continue;
            float* to = cell_at(out, band.to, row, column) + channel;
            store_first(
                to, load_first(to, lanes) + (winner == number(row, column) ? value : Vec<float>{}),
                lanes);
          }
        }
      }
    }
  }
}

}  // namespace

void image_conv(const Convolution& plan, const Array& values, const Array& weights,
                const Array& bias, const Array& out) {
  const int64_t width = out.size[1];
  parallel_for(plan.band_count, [&](int64_t index) {
    const Band& band = plan.bands[index];
    const PaddedBand inputs = pad_band(plan, band, values, 0);
    for_each_panel(width, [&](int64_t column, auto vectors) {
      for (int64_t line = band.begin; line < band.end; ++line) {
        PaddedBand own = inputs;
        own.corner += (line - band.begin) * plan.y.step * inputs.pitch;
        for (int64_t at = 0; at < plan.y.period * plan.x.period; ++at) {
          const Phase& phase = plan.phases[at];
          const int64_t y = line * plan.y.period + phase.y;
          if (y >= band.to.height || phase.x >= band.to.width) continue;
          convolve_line<decltype(vectors)::value>(
              plan, phase, own, weights, static_cast<const float*>(bias.data), column,
              cell_at(out, band.to, y, phase.x), divide_up(band.to.width - phase.x, plan.x.period),
              width);
        }
      }
    });
  });
}

void image_conv_weight(const Convolution& plan, const Array& values, const Array& grad,
                       const Array& sums) {
  const int64_t parts = sums.size[0], depth = sums.size[1], pitch = sums.size[2];
  const int64_t width = grad.size[1];
  parallel_for(parts, [&](int64_t part) {
    for (int64_t index = part; index < plan.band_count; index += parts) {
      const Band& band = plan.bands[index];
      const int64_t cells = (band.end - band.begin) * band.to.width;
      const PaddedBand inputs = pad_band(plan, band, values, width == pitch ? 0 : cells * pitch);
      const float* rows = cell_at(grad, band.to, band.begin, 0);
      if (width != pitch) {
        __builtin_memset(inputs.spare, 0, cells * pitch * sizeof(float));
        for (int64_t cell = 0; cell < cells; ++cell) {
          __builtin_memcpy(inputs.spare + cell * pitch, rows + cell * width, width * sizeof(float));
        }
        rows = inputs.spare;
      }
      for_each_panel(width, [&](int64_t column, auto vectors) {
        sum_band<decltype(vectors)::value>(plan, band, inputs, rows + column,
                                           sums.at<float>(part) + column, depth, pitch);
      });
    }
  });
}

void image_max_pool(const Band* bands, int64_t count, Window y, Window x, const Array& values,
                    const Array& keys, const Array& out, bool transposed) {
  if (out.size[1] == 0) return;
  parallel_for(count, [&](int64_t index) {
    (transposed ? unpool_band : pool_band)(bands[index], y, x, values, keys, out);
  });
}

}  // namespace njt::NJT_ISA
