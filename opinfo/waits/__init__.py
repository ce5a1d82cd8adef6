"""Runs the op database on a simulated device, and finds each wait that dense PyTorch has not.

python -m opinfo.waits [--op NAME] [--family FAMILY] [--quick] [-v]
"""
