"""Runs the GPU tests and the benchmark within ten minutes, and writes one JSON report. It installs nothing."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

REPOSITORY = Path(__file__).resolve().parent.parent
SECONDS_IN_ALL, SECONDS_FOR_TESTS, SECONDS_WORTH_A_START = 580, 240, 20
# The slow builds come last, since they may use up the time.
REQUIRED_RACES = [(work, ["replay", "native"]) for work in ("sd15", "sdxl", "vae")]
FURTHER_RACES = [("sd15", ["compile"]), ("sd15", ["inductor"]), ("sdxl", ["compile"]), ("sdxl", ["inductor"])]


def run(arguments, seconds, scratch):
    """The finished process, or None if the time ran out."""
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY / "extensions")}
    environment.update(dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(scratch)))  # so that a killed one leaves nothing
    command = [sys.executable, "-m", *arguments]
    try:
        return subprocess.run(
            command, cwd=REPOSITORY, env=environment, timeout=seconds, stdout=subprocess.PIPE, text=True
        )
    except subprocess.TimeoutExpired:
        return None


def run_tests(scratch):
    results = scratch / "tests.xml"
    done = run(["pytest", "-q", "tests/test_gpu.py", f"--junitxml={results}"], SECONDS_FOR_TESTS, scratch)
    print(done.stdout if done else "The tests ran out of time.")
    outcomes = {}
    for case in ElementTree.parse(results).iter("testcase") if results.exists() else ():
        news = next((each for each in case if each.tag in ("failure", "error", "skipped")), None)
        outcomes[case.get("name")] = "passed" if news is None else f"{news.tag}: {news.get('message')}"
    return {"ok": bool(done) and done.returncode == 0 and "passed" in outcomes.values(), "outcomes": outcomes}


def run_race(work, contenders, flags, seconds, scratch):
    arguments = ["onediff_sd_webui", "bench", "--json", "--no-restart", "--work", work, "--contenders", *contenders]
    done = run([*arguments, *flags], seconds, scratch) if seconds > SECONDS_WORTH_A_START else None
    if done is None or done.returncode:
        failure = "the time ran out" if done is None else f"the benchmark ended with status {done.returncode}"
        print(f"{work}, {' and '.join(contenders)}: {failure}")
        return {"work": work, "contenders": {name: {"failure": failure} for name in contenders}}
    figures = json.loads(done.stdout)
    return {"torch": figures["torch"], **figures["works"][0]}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the benchmark.")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--device", default="cuda")
    options, flags = parser.parse_known_args(argv)
    deadline, report = time.monotonic() + SECONDS_IN_ALL, {"ok": False, "races": []}
    if options.device != "cpu":
        look = (
            "import diffusers, psutil, pytest, torch; torch.cuda.is_available() or exit('torch finds no NVIDIA GPU.')"
        )
        if subprocess.run([sys.executable, "-c", look]).returncode:
            return 1
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        report["tests"] = run_tests(Path(scratch))
        for race in (*REQUIRED_RACES, *FURTHER_RACES):
            left = deadline - time.monotonic()
            report["races"].append(run_race(*race, ["--device", options.device, *flags], left, Path(scratch)))
            required = [each["contenders"]["replay"] for each in report["races"][: len(REQUIRED_RACES)]]
            are_measured = len(required) == len(REQUIRED_RACES) and not any("failure" in each for each in required)
            report["ok"] = report["tests"]["ok"] and are_measured
            options.report.write_text(json.dumps(report, indent=2), encoding="utf-8")
    print(f"{'Passed' if report['ok'] else 'Failed'}. The report is in {options.report}.")
    return 0 if report["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
