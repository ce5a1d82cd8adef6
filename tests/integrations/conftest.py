import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import njt


@pytest.fixture(scope="session")
def pretrained():
    """Calls a loader with a model's name. A user who is offline skips the test; CI may not."""

    def load(loader, name, **options):
        try:
            return loader(name, **options)
        except OSError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"cannot download {name}: {error}")

    return load


@pytest.fixture(scope="session")
def torchrun():
    """Runs a script on two ranks, which meet on loopback, and returns what they print."""

    def run(script, *args):
        paths = [str(Path(njt.__file__).parents[1]), os.environ.get("PYTHONPATH")]
        environment = {
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        }
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        with subprocess.Popen(
            [*command, str(script), *map(str, args)],
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as launcher:
            try:
                printed = launcher.communicate(timeout=400)[0]
            except subprocess.TimeoutExpired:
                launcher.send_signal(signal.SIGTERM)  # on which it stops its ranks
                printed = launcher.communicate()[0]
        assert launcher.returncode == 0, printed
        return printed

    return run
