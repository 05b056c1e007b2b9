"""Prints the doctor's report."""

import json
from pathlib import Path

from ..doctor.checks import examine, verdict, works


def run(folder: Path, device: str | None, as_json: bool) -> int:
    checks = []
    for check in examine(folder, device):
        checks.append(check)
        if not as_json:
            print(f"{check.name:<10} {'ok' if check.ok else 'NO'}  {check.detail}", flush=True)
            if check.cure:
                print(f"{'':<14} Cure: {check.cure}", flush=True)
    report = {"ok": works(checks), "verdict": verdict(checks), "checks": [check._asdict() for check in checks]}
    print(json.dumps(report, indent=2) if as_json else f"\n{report['verdict']}")
    return 0 if report["ok"] else 1
