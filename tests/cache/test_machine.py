"""Which edits of the source, and which facts of the machine, give a cache other keys."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

import onediff_sd_webui as od
from helpers import python
from onediff_sd_webui.cache import machine

PACKAGE = Path(od.__file__).parent
CUSTOMER = """
    import sys; sys.path.insert(0, sys.argv[1])
    import torch, onediff_sd_webui as od
    assert od.__file__.startswith(sys.argv[1])
    od.compile(torch.sin)(torch.ones(2))
    print(od.stats().compiles, od.stats().cache_hits, od.stats().extra_calls)
"""


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(PACKAGE, tmp_path / "copy" / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))


def edit(file):
    file.write_bytes(file.read_bytes() + b"\n")


def test_a_cache_outlives_an_edit_of_the_command_line_but_not_of_a_pass(package):
    def start():
        return python(CUSTOMER, package.parent).communicate()[0].split()

    assert start() == ["1", "0", "1"]
    edit(package / "cli/main.py")
    assert start() == ["0", "1", "0"]
    edit(package / "passes/__init__.py")
    assert start() == ["1", "0", "1"]


@pytest.mark.parametrize(
    ("files", "counts"),
    [
        *((f"{name}/*.py", False) for name in ("cli", "cli/benchmark", "doctor", "samples")),
        *((f"hosts/{name}/*.py", False) for name in ("webui", "webui/ui", "webui/api")),
        ("hosts/comfyui/nodes.py", False),
        *((f"{name}/*.py", True) for name in ("graph", "capture", "passes", "weights", "cache", "engines", "runtime")),
        *((f"hosts/{name}/*.py", True) for name in ("patchers", "python", "webui/forks")),
        *((name, True) for name in ("modes/*/*.py", "kernels/cpp/*.h", "kernels/cuda/*.cu", "hosts/attention.py")),
    ],
)
def test_only_code_that_can_change_a_result_counts(files, counts, package):
    before, found = machine.digest_of_package(package), sorted(package.glob(files))
    for file in found[-1:] if counts else found:
        edit(file)
    assert found and (machine.digest_of_package(package) != before) == counts


def test_a_new_folder_counts(package):
    before = machine.digest_of_package(package)
    (package / "client").mkdir()
    (package / "client/new.py").write_text("pass")
    assert machine.digest_of_package(package) != before


def test_a_gpu_is_asked_about_itself_once(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: f"card {device.index} [ZLUDA]")
    monkeypatch.setattr(torch.cuda, "get_device_capability", asked := mock.Mock(return_value=(8, 6)))
    identities = {machine.identity(torch.device("cuda", index)) for index in (100, 101) * 5}
    assert (len(identities), asked.call_count) == (2, 2)
