"""Reads the command line."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="onediff-webui", description="OneDiff for Stable Diffusion WebUI.")
    commands = parser.add_subparsers(dest="command", required=True)
    demo_parser = commands.add_parser("demo", help="draw pictures eagerly and compiled, and compare them")
    demo_parser.add_argument("--output", type=Path, default=Path("demo-output"), help="folder for the picture")
    bench_parser = commands.add_parser("bench", help="time a full-size SD1.5 step against eager")
    bench_parser.add_argument("--device", type=_device, default="cpu", help="cpu (fp32, the default) or cuda (fp16)")
    bench_parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    arguments = parser.parse_args(argv)

    try:
        from . import bench, demo
    except ModuleNotFoundError as error:
        print(
            f"onediff-webui {arguments.command} needs the package {error.name}. "
            "Run pip install \".[demo]\" in the extension's folder, in a venv other than the WebUI's.",
            file=sys.stderr,
        )
        return 1
    if arguments.command == "bench":
        return bench.run(arguments.device, arguments.json)
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {arguments.output}: {error.strerror}")
    return demo.run(arguments.output)


def _device(text: str) -> torch.device:
    kind, _, index = text.partition(":")
    if text != "cpu" and (kind != "cuda" or not (index or "0").isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:N")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(f"torch {torch.__version__} finds no such GPU")
    return torch.device(kind, int(index or 0)) if kind == "cuda" else torch.device("cpu")
