"""Waits for a device. The simulated one cannot be removed, so it runs in processes of its own."""

import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration

from opinfo import FAMILIES, OPS
from opinfo.waits.allowed import ALWAYS, IN_A_SCOPE, WITH_MAX_SEQLEN

ROOT = Path(__file__).parents[2]

needs_python_backend = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot define a device in Python",
)


def run(*args):
    done = subprocess.run([sys.executable, "-m", *args], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
    return done.stdout


@needs_python_backend
def test_a_few_samples_of_each_op():
    assert " passed" in run("opinfo.waits", "--quick")


@needs_python_backend
def test_programs_streams_and_capture():
    files = map(str, sorted(Path(__file__).parent.glob("on_device_*.py")))
    assert " passed" in run("pytest", "-q", "-p", "no:cacheprovider", *files)


def test_the_page_lists_the_allowed_waits():
    page = (ROOT / "docs" / "waits.md").read_text()
    tables = [block.splitlines()[2:] for block in page.split("\n\n") if block.startswith("| Call")]
    listed = ALWAYS, WITH_MAX_SEQLEN, IN_A_SCOPE
    assert tables == [[allowed.row for allowed in table] for table in listed]


def test_the_allowed_waits_name_entries():
    names = {name for allowed in ALWAYS + WITH_MAX_SEQLEN for name in allowed.names}
    assert names <= {*FAMILIES, *(op.name for op in OPS)}
