// Python's entries to the kernels of images/images.h. They trust no size.
#include "images/images.h"

#include <algorithm>
#include <vector>

#include "runtime/binding.h"
#include "segments/plan.h"

namespace njt {
namespace {

// Small enough that no product of them with a side or a number of channels overflows.
constexpr int64_t kMostWindow = 1 << 10, kMostSide = int64_t{1} << 31, kMostChannels = 1 << 16;
constexpr int64_t kBandElements = 48 << 10;  // A band's inputs stay in the second cache.

// The arguments that every entry ends with.
struct Geometry {
  Array shapes;
  Window y, x;
  bool transposed;
};

Geometry read_geometry(const char* name, Arguments& args) {
  Geometry geometry{args.array(), {}, {}, false};
  for (Window* window : {&geometry.y, &geometry.x}) {
    *window = {args.integer(), args.integer(), args.integer(), args.integer()};
    const auto [size, stride, before, dilation] = *window;
    require(std::min({size, stride, dilation}) >= 1 && before >= 0 &&
                std::max({size, stride, before, dilation}) <= kMostWindow &&
                size * dilation <= kMostWindow,
            name, ": a window's options must be positive, and its span and stride at most ",
            kMostWindow);
  }
  geometry.transposed = args.flag();
  args.finish();
  check_matrix(name, geometry.shapes, geometry.shapes.size[0], 4, DType::kInt64);
  return geometry;
}

void check_cells(const char* name, const Array& cells, int64_t rows, int64_t channels) {
  check_matrix(name, cells, rows, channels, DType::kFloat32);
  check_contiguous(name, cells);
  require(channels <= kMostChannels, name, ": too many channels");
}

// Cuts the images of `to` into bands. `period` lines of it cost `cost` elements for each column.
std::vector<Band> bands_of(const char* name, const Geometry& geometry, const Array& from,
                           const Array& to, int64_t period, int64_t cost) {
  std::vector<Band> bands;
  int64_t used[2] = {};
  const int64_t rows[2] = {from.size[0], to.size[0]};
  for (int64_t index = 0; index < geometry.shapes.size[0]; ++index) {
    Image images[2];
    for (int side = 0; side < 2; ++side) {
      const int64_t* sides = geometry.shapes.at<int64_t>(index, 2 * (side ^ geometry.transposed));
      require(std::min(sides[0], sides[1]) >= 0 && std::max(sides[0], sides[1]) < kMostSide &&
                  sides[0] * sides[1] <= rows[side] - used[side],
              name, ": image ", index, " does not fit the ", rows[side], " cells");
      images[side] = {used[side], sides[0], sides[1]};
      used[side] += sides[0] * sides[1];
    }
    if (images[1].width == 0) continue;
    const int64_t periods = (images[1].height + period - 1) / period;
    const int64_t share = std::max<int64_t>(kBandElements / images[1].width / (cost + 1), 4);
    for (int64_t begin = 0; begin < periods; begin += share) {
      bands.push_back({images[0], images[1], begin, std::min(begin + share, periods)});
    }
  }
  require(used[0] == rows[0] && used[1] == rows[1], name, ": the images must cover the cells");
  return bands;
}

// Owns what a Convolution points to.
class ConvolutionPlan : public Convolution {
 public:
  ConvolutionPlan(const char* name, const Geometry& geometry, const Array& from, const Array& to) {
    const bool transposed = geometry.transposed;
    const int64_t channels = from.size[1];
    y = axis_of(geometry.y, transposed), x = axis_of(geometry.x, transposed);
    // Each tap belongs to one phase, so this never grows, and the pointers into it stay good.
    taps_.reserve(geometry.y.size * geometry.x.size);
    for (int64_t phase = 0; phase < y.period * x.period; ++phase) {
      const int64_t phase_y = phase / x.period, phase_x = phase % x.period;
      const size_t first = taps_.size();
      for_each_tap(geometry.y, transposed, phase_y, [&](int64_t tap_y, int64_t at_y) {
        for_each_tap(geometry.x, transposed, phase_x, [&](int64_t tap_x, int64_t at_x) {
          const Tap tap{at_y, at_x, (tap_y * geometry.x.size + tap_x) * channels, channels};
          if (taps_.size() > first && continues(taps_.back(), tap)) {
            taps_.back().length += channels;
          } else {
            taps_.push_back(tap);
          }
        });
      });
      phases_.push_back({phase_y, phase_x, taps_.data() + first, taps_.data() + taps_.size()});
    }
    const int64_t cost = std::max(channels * y.step * x.step, to.size[1] * y.period);
    bands_ = bands_of(name, geometry, from, to, y.period, cost);
    bands = bands_.data(), band_count = bands_.size(), phases = phases_.data();
  }

 private:
  // Calls visit(tap, its input's distance from that of the period) for the taps of a phase.
  template <class Visit>
  static void for_each_tap(Window window, bool transposed, int64_t phase, Visit visit) {
    for (int64_t tap = 0; tap < window.size; ++tap) {
      const int64_t at = tap * window.dilation - window.before;
      if (!transposed) {
        visit(tap, at);
      } else if ((phase - at) % window.stride == 0) {
        visit(tap, (phase - at) / window.stride);
      }
    }
  }
  static Axis axis_of(Window window, bool transposed) {
    Axis axis{transposed ? window.stride : 1, transposed ? 1 : window.stride, kMostSide,
              -kMostSide};
    for (int64_t phase = 0; phase < axis.period; ++phase) {
      for_each_tap(window, transposed, phase, [&](int64_t, int64_t at) {
        axis.low = std::min(axis.low, at), axis.high = std::max(axis.high, at);
      });
    }
    return axis;
  }
  static bool continues(Tap last, Tap next) {
    return last.y == next.y && last.row + last.length == next.row &&
           last.x * next.length + last.length == next.x * next.length;
  }

  std::vector<Band> bands_;
  std::vector<Tap> taps_;
  std::vector<Phase> phases_;
};

int64_t padded_columns(const Array& out) {
  return (out.size[1] + kWeightColumns - 1) / kWeightColumns * kWeightColumns;
}

}  // namespace

NJT_FUNCTION(image_conv) {
  const char* name = "image_conv";
  const Array values = args.array(), weights = args.array(), bias = args.array();
  const Array out = args.array();
  const Geometry geometry = read_geometry(name, args);
  for (const Array& cells : {values, out}) check_cells(name, cells, cells.size[0], cells.size[1]);
  const int64_t depth = geometry.y.size * geometry.x.size * values.size[1];
  check_cells(name, weights, depth, padded_columns(out));
  check_cells(name, bias, 1, padded_columns(out));
  const ConvolutionPlan plan(name, geometry, values, out);
  without_gil([&] { NJT_CURRENT_ISA(image_conv)(plan, values, weights, bias, out); });
  return none();
}

NJT_FUNCTION(image_conv_weight) {
  const char* name = "image_conv_weight";
  const Array values = args.array(), grad = args.array(), sums = args.array();
  const Geometry geometry = read_geometry(name, args);
  for (const Array& cells : {values, grad}) check_cells(name, cells, cells.size[0], cells.size[1]);
  require(!geometry.transposed && sums.dims == 3 && sums.dtype == DType::kFloat32 &&
              sums.size[1] == geometry.y.size * geometry.x.size * values.size[1] &&
              sums.size[2] == padded_columns(grad),
          name, ": the sums do not fit the weights");
  check_contiguous(name, sums);
  const ConvolutionPlan plan(name, geometry, values, grad);
  without_gil([&] { NJT_CURRENT_ISA(image_conv_weight)(plan, values, grad, sums); });
  return none();
}

NJT_FUNCTION(image_max_pool) {
  const char* name = "image_max_pool";
  const Array values = args.array(), keys = args.array(), out = args.array();
  const Geometry geometry = read_geometry(name, args);
  const int64_t channels = values.size[1];
  for (const Array& cells : {values, out}) check_cells(name, cells, cells.size[0], channels);
  check_cells(name, keys, (geometry.transposed ? out : values).size[0], channels);
  // Whole strides, so that few windows lie in two bands.
  const int64_t period = geometry.transposed ? geometry.y.stride : 1;
  const std::vector<Band> bands = bands_of(name, geometry, values, out, period, channels * period);
  without_gil([&] {
    NJT_CURRENT_ISA(image_max_pool)
    (bands.data(), bands.size(), geometry.y, geometry.x, values, keys, out, geometry.transposed);
  });
  return none();
}

}  // namespace njt
