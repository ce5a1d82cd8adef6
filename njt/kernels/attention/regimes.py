"""What can be said of the Triton attention kernels without importing Triton."""

MOST_TOKENS = 2**30 - 2**16  # tokens are numbered in 32 bits, with room to add a window
MOST_HEAD_SIZE = 256

_SHORT_BELOW = 128  # tokens in the mean sequence
_DECODE_ROWS = 16  # the most queries for each key head of the mean sequence


def regime_of(queries: int, keys: int, sequences: int, group: int, has_gaps: bool) -> str:
    """How tiles are laid over a batch, judged by its totals.

    - "short": a tile is a fixed block of packed rows, which spans sequences. It reads all that lies
      between their keys, so it cannot skip gaps.
    - "long": a tile is part of one sequence.
    - "decode": the same, with a group's heads in one tile and the keys split among programs.
    """
    if not has_gaps and max(queries, keys) < _SHORT_BELOW * sequences:
        return "short"
    return "decode" if queries * group <= _DECODE_ROWS * sequences else "long"
