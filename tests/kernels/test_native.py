"""Loading the C++ kernels, choosing their instruction set, and doing without them."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import njt
from njt.kernels.attention import attention
from njt.kernels.common import extension, native
from tests.kernels.attention_cases import assert_close, dense, offsets_of


def run_python(code, **environment):
    root = Path(njt.__file__).parent.parent
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, cwd=root, env=os.environ | environment, capture_output=True, text=True
    )


def test_the_extension_is_built():
    assert native.available()
    assert native.instruction_sets()[0] == "baseline"


def test_use_selects_a_backend_and_restores_the_last():
    before = native.C.instruction_set()
    for name in native.instruction_sets():
        with native.use(name):
            assert native.C.instruction_set() == name
            with native.use("reference"):
                assert not native.available()
            assert native.available()
    assert native.C.instruction_set() == before


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match="'sve'; it can run baseline"), native.use("sve"):
        pass


def test_the_environment_chooses_the_instruction_set():
    code = "from njt.kernels.common import native; print(native.C.instruction_set())"
    assert run_python(code, NJT_ISA="baseline").stdout.strip() == "baseline"


def test_without_the_extension_njt_warns_once_and_works():
    result = run_python(
        "import sys, torch, warnings; sys.modules['njt._C'] = None\n"
        "from njt.kernels.attention import attention\n"
        "warnings.simplefilter('always')\n"
        "x, offsets = torch.ones(3, 1, 2), torch.tensor([0, 3])\n"
        "print([attention(x, x, x, offsets, offsets)[0].sum().item() for _ in range(2)])"
    )
    assert result.stdout.strip() == "[6.0, 6.0]"
    assert result.stderr.count("could not load its CPU kernels") == 1
    assert "install GCC or Clang" in result.stderr


def test_free_threaded_python_is_not_told_to_install_a_compiler(monkeypatch):
    monkeypatch.setattr(native, "_unreported_failure", ModuleNotFoundError("njt._C"))
    monkeypatch.setattr("sysconfig.get_config_var", {"Py_GIL_DISABLED": 1}.get)
    with pytest.warns(RuntimeWarning, match=r"code\. They need a Python that is not free-threaded"):
        native.available()


def test_windows_is_not_told_to_install_a_compiler(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    assert "do not build on Windows" in extension.remedy(ModuleNotFoundError("njt._C"))


def test_a_clone_uses_an_installed_extension_only_if_the_source_is_the_same(tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site"
    for root in clone, site:
        (root / "njt/kernels/common").mkdir(parents=True)
        (root / "njt/__init__.py").touch()
        shutil.copy(extension.__file__, root / "njt/kernels/common")
    shutil.copy(native.C.__file__, site / "njt")
    (site / "njt-1.dist-info").mkdir()

    def load_in_the_clone():
        code = (
            "from njt.kernels.common import extension; print(extension.load().instruction_sets())"
        )
        command, environment = [sys.executable, "-S", "-c", code], {"PYTHONPATH": str(site)}
        return subprocess.run(
            command, cwd=clone, env=os.environ | environment, capture_output=True, text=True
        )

    assert load_in_the_clone().stdout.strip() == str(native.instruction_sets())
    (clone / "njt/kernels/cpu.py").write_text("# a caller that the installed copy lacks")
    assert "were not built from" in load_in_the_clone().stderr


def test_python_s_singletons_are_returned_with_a_reference():
    # Newer headers take them for immortal. A build for this Python cannot show that; see test-abi3.
    sources = sorted((Path(__file__).parents[2] / "csrc").glob("*/*"))
    code = re.sub(r"//.*|#undef .*", "", "".join(path.read_text() for path in sources))
    singleton = r"Py_(?:None|True|False|NotImplemented|Ellipsis)\b"
    assert "new_reference(Py_None)" in code
    unsafe = re.sub(rf"(?:new_reference\(|[=!]= ){singleton}", "", code)
    assert re.findall(rf"Py_RETURN_\w+|{singleton}", unsafe) == []


def test_calls_leave_the_references_to_none_alone():
    calls, name = 10_000, native.C.instruction_set()
    before = sys.getrefcount(None)
    for _ in range(calls):
        native.C.select_instruction_set(name)
    assert abs(sys.getrefcount(None) - before) < calls / 2  # Other threads may use None too.


@pytest.mark.parametrize("name", native.instruction_sets())
def test_integer_extrema_compare_all_64_bits(name):
    halves = [-(2**31), -1, 0, 1, 2**31 - 1]
    numbers = torch.tensor([(high << 32) + low % 2**32 for high in halves for low in halves])
    pairs = torch.cartesian_prod(numbers, numbers).T.contiguous()
    offsets, out = offsets_of([2]), torch.empty_like(pairs[:1])
    with native.use(name):
        for largest, expected in (True, pairs.amax(0)), (False, pairs.amin(0)):
            native.C.segment_extremum(*map(native.array, (pairs, offsets, out)), largest)
            assert torch.equal(out[0], expected)


def test_only_cpu_tensors_reach_the_kernels():
    with pytest.raises(ValueError, match="tensor on meta"):
        native.array(torch.empty(3, device="meta"))


def test_a_failed_allocation_raises():
    wide, offsets = torch.zeros(()).expand(9, 1, 1 << 44), offsets_of([9])
    with pytest.raises(MemoryError, match="working memory"):
        attention(wide, wide, torch.zeros(9, 1, 2), offsets, offsets)


def test_python_threads_do_not_share_scratch_memory():
    torch.manual_seed(0)
    offsets, inputs = offsets_of([300, 2, 77]), torch.randn(8, 379, 2, 16)
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda x: attention(x, x, x, offsets, offsets)[0], inputs))
    for x, out in zip(inputs.double(), outs):
        assert_close(out, dense(x, x, x, offsets, offsets)[0], torch.float32)
