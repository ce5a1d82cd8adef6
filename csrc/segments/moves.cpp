// Python's entries to the kernels of segments/moves.h. They trust no size and no move.
#include "segments/moves.h"

#include "runtime/binding.h"
#include "segments/plan.h"

namespace njt {
namespace {

bool reads_within(const Move& move, int64_t rows) {
  if (move.count == 0) return true;
  if (move.source < 0 || move.source >= rows) return false;
  if (move.count == 1 || move.step == 0) return true;
  int64_t reach;
  return !__builtin_mul_overflow(move.step, move.count - 1, &reach) && reach >= -move.source &&
         reach < rows - move.source;
}

const Move* checked_moves(const char* name, const Array& input, const Array& table,
                          const Array& out, bool is_undone) {
  require(input.dims == 3 && out.dims == 3 && input.size[0] == out.size[0] &&
              input.size[2] == out.size[2] && input.dtype == out.dtype,
          name, ": both sides must have the same planes, features and dtype");
  require(input.size[2] <= 1 || input.stride[2] == 1, name, ": the features must be contiguous");
  check_matrix(name, table, table.size[0], 4, DType::kInt64);
  for (const Array& array : {table, out}) check_contiguous(name, array);
  const Move* moves = static_cast<const Move*>(table.data);
  const int64_t sources = (is_undone ? out : input).size[1];
  const int64_t targets = (is_undone ? input : out).size[1];
  int64_t end = 0;
  for (int64_t at = 0; at < table.size[0]; ++at) {
    const Move move = moves[at];
    const bool fits = move.count >= 0 && move.target >= end && move.count <= targets - move.target;
    if (!fits || !reads_within(move, sources)) {
      require(false, name, ": move ", at, " must read within ", sources, " rows, and write within ",
              targets, " after the moves before it");
    }
    end = move.target + move.count;
  }
  return moves;
}

}  // namespace

NJT_FUNCTION(copy_moves) {
  const Array values = args.array(), table = args.array(), out = args.array(), fill = args.array();
  const int64_t item_bytes = args.item_bytes();
  args.finish();
  const Move* moves = checked_moves("copy_moves", values, table, out, false);
  require(fill.given && fill.dims == 0 && fill.dtype == out.dtype,
          "copy_moves: the filler must be one element of the same dtype");
  without_gil([&] {
    NJT_CURRENT_ISA(copy_moves)(values, moves, table.size[0], out, fill.data, item_bytes);
  });
  return none();
}

NJT_FUNCTION(undo_moves) {
  const Array moved = args.array(), table = args.array(), out = args.array();
  args.finish();
  const Move* moves = checked_moves("undo_moves", moved, table, out, true);
  without_gil([&] { NJT_CURRENT_ISA(undo_moves)(moved, moves, table.size[0], out); });
  return none();
}

}  // namespace njt
