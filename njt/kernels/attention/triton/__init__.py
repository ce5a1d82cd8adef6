"""Attention in Triton, with every option. Start with `tiles`, then `forward`.

A program owns a block of rows and loops over the columns that they see. It finds its sequences by
a search of the offsets, so nothing is read back and the grid follows from the shapes alone.
"""
