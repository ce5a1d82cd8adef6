// Group norm on float32 rows of channels. A thread takes a whole sequence, so that the passes after
// the first find it in the cache.
#include "runtime/parallel.h"
#include "runtime/scratch.h"
#include "segments/segments.h"
#include "simd/partial.h"

namespace njt::NJT_ISA {
namespace {

// One sequence's channels, and some numbers for each. They are padded to whole vectors.
class Channels {
 public:
  Channels(const Sequences& sequences, int64_t sequence, const Array& values, int64_t groups,
           double eps)
      : begin(sequences.start(sequence)),
        end(begin + sequences.length(sequence)),
        count(values.size[1]),
        members(count / groups) {
    const int64_t room = round_up(count, kLanes<float>);
    const size_t bytes = room * (2 * sizeof(double) + 5 * sizeof(float));
    first = static_cast<double*>(__builtin_memset(thread_scratch(bytes), 0, bytes));
    second = first + room;
    mean = reinterpret_cast<float*>(second + room);
    scale = mean + room, a = scale + room, b = a + room, c = b + room;

    // Centring on a rough mean first keeps a large one from swamping the variance.
    sum([&](auto at) NJT_INLINE_LAMBDA { return Pair{at.read(values), {}}; });
    for_each_group([&](int64_t channel, double total, double) { mean[channel] = total; });
    sum([&](auto at) NJT_INLINE_LAMBDA {
      const Vec<float> centred = at.read(values) - at.of(mean);
      return Pair{centred, centred * centred};
    });
    for_each_group([&](int64_t channel, double error, double squares) {
      const double variance = squares - error * error;
      mean[channel] += error;
      scale[channel] = 1 / __builtin_sqrt((variance < 0 ? 0 : variance) + eps);
    });
  }

  struct Pair {
    Vec<float> first, second;
  };
  struct Place {
    int64_t row, channel, lanes;

    NJT_INLINE Vec<float> read(const Array& from) const {
      return load_first(from.at<float>(row) + channel, lanes);
    }
    NJT_INLINE Vec<float> of(const float* numbers) const { return load(numbers + channel); }
  };

  // Sets `first` and `second` to each channel's sums of terms(place). Short runs add up in float.
  template <class Terms>
  NJT_INLINE void sum(Terms terms) {
    for (int64_t channel = 0; channel < count; ++channel) first[channel] = second[channel] = 0;
    for_each_run([&](Place at, int64_t stop) NJT_INLINE_LAMBDA {
      Pair run{};
      for (; at.row < stop; ++at.row) {
        const Pair own = terms(at);
        run = {run.first + own.first, run.second + own.second};
      }
      add_lanes(first + at.channel, run.first);
      add_lanes(second + at.channel, run.second);
    });
  }
  template <class Result>
  NJT_INLINE void write(const Array& out, Result result) const {
    for_each_run([&](Place at, int64_t stop) NJT_INLINE_LAMBDA {
      for (; at.row < stop; ++at.row) {
        store_first(out.at<float>(at.row) + at.channel, result(at), at.lanes);
      }
    });
  }
  // Calls visit(channel, first, second) with the means of those over the channel's group.
  template <class Visit>
  NJT_INLINE void for_each_group(Visit visit) const {
    const double elements = double(end - begin) * members;
    for (int64_t from = 0; from < count; from += members) {
      double sums[2] = {};
      for (int64_t at = from; at < from + members; ++at)
        sums[0] += first[at], sums[1] += second[at];
      for (int64_t at = from; at < from + members; ++at)
        visit(at, sums[0] / elements, sums[1] / elements);
    }
  }

  const int64_t begin, end, count, members;
  double *first, *second;
  float *mean, *scale, *a, *b, *c;

 private:
  static constexpr int64_t kRunRows = 32;

  template <class Visit>
  NJT_INLINE void for_each_run(Visit visit) const {
    for (int64_t row = begin; row < end; row += kRunRows) {
      for (int64_t channel = 0; channel < count; channel += kLanes<float>) {
        visit(Place{row, channel, smaller(count - channel, kLanes<float>)},
              smaller(row + kRunRows, end));
      }
    }
  }
  NJT_INLINE static void add_lanes(double* sums, Vec<float> terms) {
    using Doubles = VectorOf<double, kLanes<float>>::type;
    Doubles wide;
    __builtin_memcpy(&wide, sums, sizeof(wide));
    wide += __builtin_convertvector(terms, Doubles);
    __builtin_memcpy(sums, &wide, sizeof(wide));
  }
};

template <class Work>
NJT_INLINE void for_each_filled_sequence(const Plan& plan, Work work) {
  parallel_for(plan.task_count, [&](int64_t index) {
    const Task task = plan.tasks[index];
    if (task.is_piece() && index != task.first_piece) return;
    for (int64_t sequence = task.first; sequence < task.last; ++sequence) {
      if (plan.sequences.length(sequence) > 0) work(sequence);
    }
  });
}

}  // namespace

void segment_group_norm(const Plan& plan, const Array& values, const Array& parameters,
                        const Array& out, int64_t groups, double eps) {
  for_each_filled_sequence(plan, [&](int64_t sequence) {
    const Channels own(plan.sequences, sequence, values, groups, eps);
    for (int64_t channel = 0; channel < own.count; ++channel) {
      own.a[channel] = own.scale[channel] * parameters.at<float>(0)[channel];
      own.b[channel] = parameters.at<float>(1)[channel];
    }
    own.write(out, [&](auto at) NJT_INLINE_LAMBDA {
      return (at.read(values) - at.of(own.mean)) * at.of(own.a) + at.of(own.b);
    });
  });
}

void segment_group_norm_backward(const Plan& plan, const Array& grad, const Array& values,
                                 const Array& weight, const Array& out, const Array& sums,
                                 int64_t groups, double eps) {
  for_each_filled_sequence(plan, [&](int64_t sequence) {
    Channels own(plan.sequences, sequence, values, groups, eps);
    own.sum([&](auto at) NJT_INLINE_LAMBDA {
      return Channels::Pair{at.read(grad) * (at.read(values) - at.of(own.mean)), at.read(grad)};
    });
    float* for_parameters = sums.at<float>(sequence);
    for (int64_t channel = 0; channel < own.count; ++channel) {
      for_parameters[channel] = own.first[channel] *= own.scale[channel];
      for_parameters[own.count + channel] = own.second[channel];
      own.first[channel] *= weight.at<float>()[channel];
      own.second[channel] *= weight.at<float>()[channel];
    }
    own.for_each_group([&](int64_t channel, double along_result, double along_ones) {
      const double scale = own.scale[channel];
      own.a[channel] = scale * weight.at<float>()[channel];
      own.b[channel] = -scale * scale * along_result;
      own.c[channel] = -scale * along_ones;
    });
    own.write(out, [&](auto at) NJT_INLINE_LAMBDA {
      const Vec<float> centred = at.read(values) - at.of(own.mean);
      return at.read(grad) * at.of(own.a) + (centred * at.of(own.b) + at.of(own.c));
    });
  });
}

}  // namespace njt::NJT_ISA
