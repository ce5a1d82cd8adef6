"""Copies of evenly spaced rows, which need no index for each row."""

from njt.kernels.moves.ops import moved, moves_of, suits_moves

__all__ = ["moved", "moves_of", "suits_moves"]
