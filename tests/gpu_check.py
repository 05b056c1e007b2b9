"""Tests and measures a GPU, the most valuable first, and writes a JSON report after each stage. It installs nothing."""

import argparse
import collections
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

REPOSITORY = Path(__file__).resolve().parent.parent
SECONDS_IN_ALL, SECONDS_IF_QUICK, SECONDS_WORTH_A_START = 580, 175, 20
PASSED, FAILED, NOT_RUN, INCOMPLETE = "passed", "failed", "not run", "incomplete"
LONGEST_MESSAGE = 200  # letters, so that the report fits in a bug report
OUR_EXACT_ENGINES, LARGEST_ERROR = ("native", "replay"), 3e-2
LOOK = """import filelock, platform, psutil, pytest, torch
torch.cuda.is_available() or exit("torch finds no NVIDIA GPU")
print(torch.cuda.get_device_name(), "torch " + torch.__version__, platform.system(), sep=", ")"""


class Tests(NamedTuple):
    name: str
    selection: str  # in tests/test_gpu.py
    environment: tuple = ()
    launcher: tuple = ()  # a program that runs Python


class Race(NamedTuple):
    work: str
    contenders: tuple

    @property
    def name(self):
        return f"{self.work} on {' and '.join(self.contenders)}"


FIRST = "TestKernels or TestFastMath or TestInt8 or TestAttention"
QUICK = [Tests("kernels, modes and attention", FIRST), Race("sd15", ("native",))]
REQUIRED = [
    *QUICK,
    Tests("captures and full-size models", f"not ({FIRST} or built_engine)"),
    Tests("captures under cudaMallocAsync", "TestCaptures", (("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync"),)),
    Race("sdxl", ("native", "fast-math")),
    Race("vae", ("native",)),
    Race("flux", ("native", "int8")),
]
# These get what time is left, and only a failed test among them fails the check.
FURTHER = [
    Tests(
        "compute-sanitizer",
        "awkward",
        (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),),  # or an access beyond a tensor would stay inside a cached block
        ("compute-sanitizer", "--error-exitcode", "1"),
    ),
    Race("flux", ("compile", "int8")),
    Race("sd15", ("compile", "replay")),
    Race("sdxl", ("compile", "replay")),
    Tests("Inductor and OneFlow", "built_engine"),
]


def run(command, seconds, scratch, environment=()):
    """The finished process, or None if the time ran out."""
    paths = os.pathsep.join(filter(None, [str(REPOSITORY / "extensions"), os.environ.get("PYTHONPATH")]))
    temporary = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(scratch))  # so that a killed one leaves nothing
    environment = {**os.environ, **temporary, **dict(environment), "PYTHONPATH": paths}
    if seconds < SECONDS_WORTH_A_START:
        return None
    try:
        return subprocess.run(
            command, cwd=REPOSITORY, env=environment, timeout=seconds, stdout=subprocess.PIPE, text=True
        )
    except subprocess.TimeoutExpired:
        return None


def not_run(why):
    return {"outcome": NOT_RUN, "why": why}


def run_tests(stage, seconds, scratch):
    if stage.launcher and not shutil.which(stage.launcher[0]):
        return not_run(f"{stage.launcher[0]} is not on the PATH")
    results = scratch / f"{stage.name}.xml"
    pytest = [sys.executable, "-m", "pytest", "-q", "tests/test_gpu.py", "-k", stage.selection, f"--junitxml={results}"]
    done = run([*stage.launcher, *pytest], seconds, scratch, stage.environment)
    if done is None:
        return not_run("the time ran out")
    print(done.stdout, flush=True)
    passed, failures, skips = 0, {}, collections.Counter()
    for case in ElementTree.parse(results).iter("testcase") if results.exists() else ():
        news = next((each for each in case if each.tag in ("failure", "error", "skipped")), None)
        if news is None:
            passed += 1
        elif news.tag == "skipped":
            skips[news.get("message")] += 1
        else:
            failures[case.get("name")] = news.get("message", "")[:LONGEST_MESSAGE]
    outcome = FAILED if done.returncode else PASSED if passed else NOT_RUN
    return {"outcome": outcome, "passed": passed, "failed": failures, "skipped": skips}


def run_race(stage, seconds, scratch, flags):
    if not importlib.util.find_spec("diffusers"):
        return not_run("diffusers is not installed")
    bench = [sys.executable, "-m", "onediff_sd_webui", "bench", "--json", "--no-restart", "--work", stage.work]
    done = run([*bench, "--contenders", *stage.contenders, *flags], seconds, scratch)
    if done is None:
        return not_run("the time ran out")
    if done.returncode:
        return {"outcome": FAILED, "why": f"the benchmark ended with status {done.returncode}"}
    race = json.loads(done.stdout)["works"][0]
    lines = {name: each.get("failure") or in_a_line(each) for name, each in race["contenders"].items()}
    is_right = all(is_sound(race["contenders"][name]) for name in stage.contenders if name in OUR_EXACT_ENGINES)
    return {"outcome": PASSED if is_right else FAILED, "work": race["title"], **lines}


def is_sound(figures):
    return "failure" not in figures and figures["error"] < LARGEST_ERROR and figures.get("follows_a_lora", True)


def in_a_line(figures):
    parts = [f"{1000 * figures['seconds']['median']:.1f} ms"]
    if "speedup" in figures:
        parts += [
            "{median:.2f}x ({min:.2f} to {max:.2f})".format(**figures["speedup"]),
            f"error {figures['error']:.0e}",
        ]
    return ", ".join([*parts, f"first call {figures['first_seconds']:.1f} s", f"{figures['peak_bytes'] >> 20} MiB"])


def look_at_the_card():
    """Whether the stages can run, and the card's name or what is missing."""
    done = subprocess.run([sys.executable, "-c", LOOK], capture_output=True, text=True)
    return not done.returncode, (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the benchmark.")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--quick", action="store_true", help="three minutes instead of ten")
    parser.add_argument("--minutes", type=float, help="another limit on the time")
    parser.add_argument("--device", default="cuda")
    options, flags = parser.parse_known_args(argv)
    seconds = SECONDS_IF_QUICK if options.quick else SECONDS_IN_ALL
    deadline = time.monotonic() + (seconds if options.minutes is None else 60 * options.minutes)
    can_run, card = (True, "none") if options.device == "cpu" else look_at_the_card()
    required = QUICK if options.quick else REQUIRED
    stages = required if options.quick else (*required, *FURTHER)
    results = {stage.name: not_run("it was not reached" if can_run else card) for stage in stages}

    def write_report():
        outcomes = [each["outcome"] for each in results.values()]
        outcome = FAILED if FAILED in outcomes else INCOMPLETE if NOT_RUN in outcomes[: len(required)] else PASSED
        report = {"ok": outcome == PASSED, "outcome": outcome, "card": card, "stages": results}
        options.report.write_text(json.dumps(report, indent=1), encoding="utf-8")
        return outcome

    outcome = write_report()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for stage in stages if can_run else ():
            given, race_flags = (
                (stage, deadline - time.monotonic(), Path(scratch)),
                ["--device", options.device, *flags],
            )
            results[stage.name] = run_race(*given, race_flags) if isinstance(stage, Race) else run_tests(*given)
            print(f"{stage.name}: {json.dumps(results[stage.name])}", flush=True)
            outcome = write_report()
    print(f"{outcome.capitalize() if can_run else f'Not run: {card}'}. The report is in {options.report}.")
    return 0 if outcome == PASSED else 1


if __name__ == "__main__":
    sys.exit(main())
