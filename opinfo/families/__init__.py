"""The entries, in files named as those of `njt/ops/` that hold their rules.

`attention.py` stands for all of `njt/attention/`. Each file has a
table `OPS`, and imports no other family: what they share is in `opinfo/common/`.
"""
