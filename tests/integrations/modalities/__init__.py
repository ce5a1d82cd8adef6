"""Builds transformers' architectures for images, audio and both with text tiny, and tries them.

    python -m tests.integrations.modalities GROUP [--part 0/2] [model_type ...]

A group is a module of this package, with two functions. `architectures()` names its model types.
`attempts(kind)` gives functions that each build a `Case`; the first whose stock model runs is used.
A line is printed for each architecture, and `--write LOG` turns such lines into docs/models.md.
"""
