"""`install compiler` on stand-ins for its wheel, and the kernels that the real one builds."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import filelock
import psutil
import pytest
import torch

from helpers import Net, error, net_input
from onediff_sd_webui.cache import cpuid, machine
from onediff_sd_webui.cache.graphs import Graphs
from onediff_sd_webui.capture.host import Host
from onediff_sd_webui.cli.main import main
from onediff_sd_webui.doctor import checks
from onediff_sd_webui.engines import installs, private_compiler, toolchain
from onediff_sd_webui.engines.libraries import open_library
from onediff_sd_webui.engines.native import engine as native
from onediff_sd_webui.engines.native.cpu_builder import compile_library
from onediff_sd_webui.engines.registry import ENGINES
from onediff_sd_webui.kernels import registry
from onediff_sd_webui.kernels.cpp.launches import Cpp, CppLaunches
from onediff_sd_webui.runtime import verdicts
from onediff_sd_webui.runtime.job import Settings
from onediff_sd_webui.runtime.model import CompiledModel

pytestmark = pytest.mark.skipif(not private_compiler.is_offered(), reason="it needs x86-64")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's scripts and links")
CPU = torch.device("cpu")
REAL = private_compiler.program()  # before any test moves the folder
INSTALL = ["install", "compiler"]
VERSION = private_compiler.PACKAGE.partition("==")[2]


def write_wheel(folder, script="exit 0"):
    with zipfile.ZipFile(wheel := folder / f"ziglang-{VERSION}-py3-none-any.whl", "w") as archive:
        archive.writestr("ziglang/zig", f"#!/bin/sh\n{script}\n")
        archive.writestr("ziglang/lib/std/unused.zig", "")
        archive.writestr(
            f"ziglang-{VERSION}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: ziglang\nVersion: {VERSION}"
        )
        archive.writestr(f"ziglang-{VERSION}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any")
    return wheel


@pytest.fixture
def index(no_compiler, tmp_path, monkeypatch):
    """The only place where pip looks."""
    (folder := tmp_path / "index").mkdir()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    return folder


@on_linux
def test_it_installs_once_into_its_own_folder_and_only_native_takes_it(index, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PIP_TARGET", str(tmp_path / "host"))
    write_wheel(index)
    assert "install compiler" in native.Native("native").obstacle_on(CPU).cure
    assert main(INSTALL) == 0 and "from the next image on" in capsys.readouterr().out
    files = {each.name for each in private_compiler.folder().rglob("*") if each.is_file()}
    assert files == {"zig", installs.FINISHED} and not (tmp_path / "host").exists()
    assert toolchain.kernel_compiler() == str(private_compiler.program())
    assert native.Native("native").obstacle_on(CPU) is None
    assert "Install g++" in ENGINES["inductor"].obstacle_on(CPU).cure
    assert f"C++: ziglang {VERSION} (for native)" in checks._compilers()
    assert main(INSTALL) == 0 and "installed already" in capsys.readouterr().out

    monkeypatch.setenv("CXX", sys.executable)
    assert (toolchain.kernel_compiler(), toolchain.private_install_in_use()) == (sys.executable, None)


def interrupt(_folder):
    raise KeyboardInterrupt


def damaged_wheel(folder):
    (wheel := write_wheel(folder)).write_bytes(wheel.read_bytes().replace(b"exit 0", b"exit 1"))
    return wheel


@on_linux
@pytest.mark.parametrize(
    ("download", "message"),
    [
        (private_compiler._download, "No matching distribution found for ziglang"),
        (lambda folder: write_wheel(folder, "echo error: no luck >&2; exit 1"), "cannot compile here: error: no luck"),
        (damaged_wheel, "Bad CRC"),
        (mock.Mock(side_effect=OSError(28, "No space left on device")), "the disk is full"),
        (interrupt, "interrupted"),
    ],
)
def test_a_failed_install_says_why_and_leaves_nothing(download, message, index, capsys, monkeypatch):
    monkeypatch.setattr(private_compiler, "_download", download)
    assert main(INSTALL) == 1
    said = capsys.readouterr().err
    assert message in said and "doctor" not in said
    assert toolchain.kernel_compiler() is None and not private_compiler.folder().exists()


@on_linux
@pytest.mark.parametrize("fault", ["killed", "another release", "damaged"])
def test_installing_again_mends_it(fault, no_compiler, monkeypatch):
    monkeypatch.setattr(private_compiler, "_download", write_wheel)
    private_compiler.install()
    mark = private_compiler.folder() / installs.FINISHED
    if fault == "damaged":
        private_compiler.program().write_bytes(b"\0")
    else:
        mark.unlink() if fault == "killed" else mark.write_text("ziglang==0.1.0")
        assert toolchain.kernel_compiler() is None
    assert private_compiler.install()
    assert subprocess.run(toolchain.kernel_compiler()).returncode == 0


def test_a_second_install_at_once_is_refused(index, capsys):
    private_compiler.folder().mkdir(parents=True)
    with filelock.FileLock(private_compiler.folder().with_suffix(".lock")):
        assert main(INSTALL) == 1
    assert "another install" in capsys.readouterr().err and private_compiler.folder().exists()


def test_oneflows_flags_are_refused(index, capsys):
    with pytest.raises(SystemExit):
        main([*INSTALL, "--folder", "elsewhere"])
    assert "only for install oneflow" in capsys.readouterr().err


@on_linux
@pytest.mark.compiler
def test_auto_names_the_cure_and_takes_native_in_the_job_after_it(no_compiler, cache_dir, monkeypatch, caplog):
    monkeypatch.setattr(ENGINES, "loaded", {})
    monkeypatch.setattr(native, "SMALLEST_MODEL_FOR_AUTO", 0)
    net, x, settings = Net(), net_input(), Settings(Graphs(cache_dir))
    expected, model = net(x), CompiledModel(net, Host())

    def engines_of_a_job():
        with model.job(settings) as report:
            assert error(net(x), expected) < 1e-4
        return report.engines, verdicts.key_for(net, model.host, x)

    with mock.patch.dict(registry.LOADED, clear=True):
        before, first_verdict = engines_of_a_job()
        assert "auto does without native" in caplog.text and "install compiler" in caplog.text
        monkeypatch.setattr(private_compiler, "_download", lambda _work: None)
        monkeypatch.setattr(
            private_compiler, "_unpack", lambda _: private_compiler.program().parent.symlink_to(REAL.parent)
        )
        private_compiler.install()
        after, second_verdict = engines_of_a_job()
        assert not any(each.left_out for each in registry.LOADED.values())
    assert (before, after) == ({"replay"}, {"native"}) and first_verdict != second_verdict


@on_linux
@pytest.mark.compiler
@pytest.mark.parametrize("target", ["x86-64", "cooperlake"])
def test_the_kernels_link_for_windows(target, tmp_path):
    """It fails if one needs a header or a function that the DLL does not get."""
    library = compile_library(str(REAL), tmp_path, target, "win32")
    entries = [entry for code in registry.codes_in(Cpp) for entry in code.structs]
    assert library.startswith(b"MZ") and all(f"\0{entry}\0".encode() in library for entry in entries)


MEETING = """
#include "team.h"

struct Meeting {
  Size* found;  // the number that arrived; then for each task, the number that it saw, and a place on its stack
};

extern "C" Size meeting(const Team& team, const Meeting& job) {
  return team.run(2, 0, [&](Size task, float*) {
    alignas(64) volatile char frame[100000];
    frame[0] = 0;
    Size seen = __atomic_add_fetch(job.found, 1, __ATOMIC_SEQ_CST);
    for (Size spins = 0; seen < 2 && spins < 5000000000; spins++) seen = __atomic_load_n(job.found, __ATOMIC_SEQ_CST);
    const volatile char* volatile place = frame;
    job.found[1 + task] = seen, job.found[3 + task] = Size(place);
  });
}
"""


@pytest.mark.compiler
def test_two_of_torchs_threads_work_at_once_on_aligned_stacks(tmp_path, monkeypatch):
    (source := tmp_path / "meeting.h").write_text(MEETING)
    code, found, threads = Cpp(source, None), torch.zeros(5, dtype=torch.int64), torch.get_num_threads()
    monkeypatch.setattr(registry, "codes_in", lambda _language: [code])
    launch = CppLaunches(open_library(compile_library(str(REAL), tmp_path)), code, found.device, found.dtype)
    try:
        torch.set_num_threads(2)
        torch.ones(1 << 20).sin()
        torchs = {each.id for each in psutil.Process().threads()}
        launch("meeting", found=found)
        assert {each.id for each in psutil.Process().threads()} <= torchs
    finally:
        torch.set_num_threads(threads)
    *met, first_stack, second_stack = found.tolist()
    assert met == [2, 2, 2] and first_stack != second_stack and first_stack % 64 == second_stack % 64 == 0


def test_a_hidden_instruction_set_shows_and_a_missing_leaf_is_not_read():
    def processor(last_leaf, ebx):
        return lambda leaf, _subleaf: {0: [last_leaf, 0, 0, 0], 7: [0, ebx, 0, 0]}.get(leaf, [0] * 4)

    found = [cpuid.instruction_sets(processor(*each)) for each in ((7, 0x10020), (7, 0x20), (6, 0x10020))]
    assert found == [["avx2", "avx512f"], ["avx2"], []]


@pytest.mark.skipif(sys.platform != "win32" or not os.path.exists("Z:/proc/cpuinfo"), reason="it needs Wine")
def test_windows_finds_the_instruction_sets_that_linux_does():
    listed = Path("Z:/proc/cpuinfo").read_text().replace(" pni ", " sse3 ").split()
    named = {each.partition(":")[2] for bits in cpuid._BITS.values() for each in bits.split()}
    assert named & set(machine.cpu_features().split()) == named & set(listed)
