"""Copies between runs of packed rows and lines of one width."""

from njt.kernels.runs.ops import gather_runs, scatter_runs

__all__ = ["gather_runs", "scatter_runs"]
