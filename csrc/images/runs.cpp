// Python's entries to the kernels of images/runs.h. They trust no size and no run.
#include "images/runs.h"

#include "runtime/binding.h"
#include "segments/plan.h"

namespace njt {
namespace {

const Run* checked_runs(const char* name, const Array& values, const Array& table,
                        const Array& lines) {
  require(lines.dims == 3 && values.dims == 2 && values.size[1] == lines.size[2] &&
              values.dtype == lines.dtype,
          name, ": the lines and the values must have the same features and dtype");
  check_matrix(name, table, lines.size[0], 3, DType::kInt64);
  for (const Array& array : {values, table, lines}) check_contiguous(name, array);
  const Run* runs = static_cast<const Run*>(table.data);
  const int64_t rows = values.size[0], width = lines.size[1];
  for (int64_t line = 0; line < lines.size[0]; ++line) {
    const Run run = runs[line];
    require(run.first >= 0 && run.count >= 0 && run.shift >= 0 && run.count <= rows - run.first &&
                run.count <= width - run.shift,
            name, ": run ", line, " must lie within the ", rows, " rows and a line of ", width);
  }
  return runs;
}

}  // namespace

NJT_FUNCTION(gather_runs) {
  const Array values = args.array(), table = args.array(), lines = args.array();
  const bool clamp = args.flag();
  const int64_t item_bytes = args.item_bytes();
  args.finish();
  const Run* runs = checked_runs("gather_runs", values, table, lines);
  without_gil([&] { NJT_CURRENT_ISA(gather_runs)(values, runs, lines, clamp, item_bytes); });
  return none();
}

NJT_FUNCTION(scatter_runs) {
  const Array lines = args.array(), table = args.array(), values = args.array();
  const bool clamp = args.flag();
  args.finish();
  const Run* runs = checked_runs("scatter_runs", values, table, lines);
  without_gil([&] { NJT_CURRENT_ISA(scatter_runs)(lines, runs, values, clamp); });
  return none();
}

}  // namespace njt
