"""Batches on the simulated device. Importing this installs it for the whole process."""

import contextlib
import re

import torch
from torch.testing import assert_close

import njt
from opinfo.waits.allowed import IN_A_SCOPE
from opinfo.waits.device import DEVICE, install, watching
from tests.support import offsets_of

install()

ORIGINS = ("known", "vouched", "unread")


def parts_of(lengths, *tail):
    return [torch.randn(n, *tail, dtype=torch.float64) for n in lengths]


def batch(parts, origin="known"):
    """The host knows its lengths, only a bound on them, or nothing, as after a compiled graph."""
    if origin == "known":
        return njt.nested_tensor(parts).to(DEVICE)
    lengths = [len(part) for part in parts]
    values, offsets = torch.cat(parts).to(DEVICE), offsets_of(lengths).to(DEVICE)
    x = njt.nested_tensor_from_jagged(values, offsets, max_seqlen=max(lengths) + 2)
    if origin == "unread":
        ragged = type(x._layout.ragged)(offsets, len(values))
        return njt.core.construction.trusted.from_rows(values, ragged)
    return x


@contextlib.contextmanager
def waits(count):
    with watching() as found:
        yield
    assert len(found) == count, found


def unlisted(found):
    """The waits that docs/waits.md does not list for `vectorize`."""
    return [wait for wait in found if not any(re.search(row.place, wait) for row in IN_A_SCOPE)]


def assert_holds(got, expected):
    assert_close([part.cpu() for part in got.unbind()], list(expected))
