"""The doctor, on this install and on broken ones."""

import json
import os
import subprocess
import sys

import pytest

import onediff_sd_webui as od
from onediff_sd_webui.engines.diagnosis import NO_ONEFLOW_WHEEL, diagnose
from onediff_sd_webui.engines.workers.process import how_it_ended

ON_WINDOWS = sys.platform == "win32"
CRASH = "import faulthandler; faulthandler._read_null()"
NVJITLINK = (
    "/venv/nvidia/cusparse/lib/libcusparse.so.12: undefined symbol: __nvJitLinkAddData_12_1, version libnvJitLink.so.12"
)


def doctor(**variables):
    command = [sys.executable, od.__file__.replace("__init__", "__main__"), "doctor", "--json", "--device", "cpu"]
    done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (0 if report["ok"] else 1, "")
    return {check["name"]: check for check in report["checks"]}


@pytest.mark.inductor
@pytest.mark.oneflow
def test_a_whole_install(cache_dir):
    report = doctor()
    assert [check for check in report.values() if not check["ok"]] == []
    assert list(report) == [
        "system",
        "packages",
        "compilers",
        "cache",
        "device",
        "replay",
        "native",
        "inductor",
        "oneflow",
    ]
    assert "torch 2." in report["packages"]["detail"]
    assert not cache_dir.exists()


def test_missing_engines_and_an_unusable_cache_leave_replay(tmp_path, no_compiler):
    report = doctor(ONEDIFF_ONEFLOW_PYTHON=str(tmp_path), ONEDIFF_CACHE_DIR=__file__)
    assert [name for name, check in report.items() if not check["ok"]] == ["cache", "native", "inductor", "oneflow"]
    assert "Install g++" in report["inductor"]["cure"] and "install compiler" in report["native"]["cure"]
    assert "ONEDIFF_ONEFLOW_PYTHON" in report["oneflow"]["detail"]


def test_the_oneflow_installer_is_offered_only_where_it_can_work():
    assert ("install oneflow" in NO_ONEFLOW_WHEEL.cure) == (sys.platform == "linux")


@pytest.mark.parametrize(
    ("package", "code", "cause"),
    [
        ("torch", f"raise ImportError({NVJITLINK!r})", "CUDA libraries clash: libcusparse.so.12"),
        ("torch", "import os; os.abort()", "died of an abort" if ON_WINDOWS else "died of SIGABRT"),
        ("torch", CRASH, "died of an access violation (status 0xC0000005)" if ON_WINDOWS else "died of SIGSEGV"),
        ("torch", "import os; os._exit(7)", "ended with status 7"),
        ("psutil", "raise ModuleNotFoundError(\"No module named 'psutil'\")", "the package psutil is not installed"),
        ("filelock", "raise SyntaxError('half a file')", "half a file"),
    ],
)
def test_a_broken_package_is_a_finding_and_no_crash(package, code, cause, tmp_path):
    (tmp_path / f"{package}.py").write_text(code)
    report = doctor(PYTHONPATH=str(tmp_path))
    assert cause in report["device"]["detail"]
    assert (report["device"]["cure"] != "", report["replay"]["ok"]) == (True, False)


@pytest.mark.parametrize(
    ("system", "status", "words"),
    [
        ("win32", 3, "died of an abort (status 3)"),
        ("win32", 0xC0000409, "died of an abort (status 0xC0000409)"),
        ("win32", 0xC00000FD, "died of a stack overflow (status 0xC00000FD)"),
        ("win32", 0xC0001234, "ended with status 0xC0001234"),
        ("win32", 1, "ended with status 1"),
        ("linux", 3, "ended with status 3"),
    ],
)
def test_an_exit_status_is_read_as_its_system_means_it(system, status, words, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        said = how_it_ended(status)
    assert said == words


@pytest.mark.parametrize(
    ("output", "cause", "cure"),
    [
        (f"ImportError: {NVJITLINK}", "libnvJitLink", "LD_LIBRARY_PATH"),
        ("CUDA error: no kernel image is available for execution on the device", "this GPU", "supports your card"),
        ("RuntimeError: Cannot find a working triton installation.", "Triton is not", "triton-windows"),
        ("InvalidCxxCompiler: No working C++ compiler found", "no C++ compiler", "g++"),
        ("main.cpp:3:10: fatal error: Python.h: No such file or directory", "Python.h", "python3-dev"),
        ("fatal error C1083: Cannot open include file: 'omp.h': No such file or directory", "omp.h", "Install"),
        ("ERROR: No matching distribution found for oneflow==0.9.0", "no wheel", "Python 3.10"),
        ("ImportError: libcudnn.so.8: cannot open shared object file", "libcudnn.so.8", "install oneflow"),
        ("ModuleNotFoundError: No module named 'pkg_resources'", "older setuptools", "setuptools==69.5.1"),
        ("OSError: [WinError 112] Es steht nicht genug Speicherplatz zur Verfügung", "disk is full", "Free"),
        ("OSError: [WinError 1455] The paging file is too small for this operation", "memory", "paging file"),
        (r'OSError: [WinError 126] Not found. Error loading "C:\venv\torch\lib\c10.dll"', "DLL", "Redistributable"),
        ("Traceback\nKeyError: 'new'\nexiting", "KeyError: 'new'", "doctor"),
    ],
)
def test_known_failures_get_a_cause_and_a_cure(output, cause, cure):
    finding = diagnose(output)
    assert (cause in finding.cause, cure in finding.cure) == (True, True), finding
