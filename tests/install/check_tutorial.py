"""The installed njt has its kernels, and runs the tutorial that is named on the command line."""

import importlib.metadata
import re
import sys
from pathlib import Path

import njt
from njt.kernels.common import native

assert njt.__file__.startswith(sys.prefix), njt.__file__
assert njt.__version__ == importlib.metadata.version("njt")
assert native.available()

samples = re.findall(r"```python\n(.*?)```", Path(sys.argv[1]).read_text(), flags=re.DOTALL)
assert samples
exec("\n".join(samples), {"__name__": "tutorial"})
print(f"njt {njt.__version__} ran the tutorial")
