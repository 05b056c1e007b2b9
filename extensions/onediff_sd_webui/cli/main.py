"""Reads the command line. Each command imports what it needs, so that the doctor starts on a broken install."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..cache.folder import cache_folder, typed_path
from ..engines import private_compiler, toolchain
from ..engines.diagnosis import EngineFailure
from ..engines.oneflow import environment
from ..modes.registry import MODES
from ..samples import TRAINED_MODEL
from . import arguments as kinds
from . import doctor, drawing
from .benchmark import command as benchmark
from .folders import chosen_cache

_FOLDER_HELP = "the cache; by default that of the WebUI whose extension this is, or else the library's"


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a folder's name may hold letters that the console lacks
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except argparse.ArgumentTypeError as error:
        parser.error(str(error))
    except ModuleNotFoundError as error:
        extra = "generate" if arguments.run is _draw else "demo"
        print(
            f"onediff-webui {arguments.command} needs the package {error.name}. "
            f"Run pip install \".[{extra}]\" in the extension's folder, in a venv other than the WebUI's.",
            file=sys.stderr,
        )
        return 1
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="onediff-webui", description="OneDiff for Stable Diffusion WebUI.")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="draw pictures eagerly and compiled, and compare them")
    demo.add_argument("--output", type=Path, default=Path("demo-output"), help="folder for the picture")
    demo.set_defaults(run=_demo)

    generate = commands.add_parser("generate", help="make one image from a checkpoint, without a WebUI")
    drawing.add_flags(generate)
    generate.add_argument("--seed", type=kinds.seed, default=0, help="by default %(default)s")
    for name, mode in MODES.items():
        how: Any = {"action": "store_true"} if mode.is_switch else {"choices": mode.levels, "default": mode.levels[0]}
        generate.add_argument(f"--{name.replace('_', '-')}", **how, help="approximate, and off by default")
    output = "by default %(default)s; it is replaced"
    generate.add_argument("--output", type=kinds.picture_file, default="image.png", metavar="FILE", help=output)
    generate.set_defaults(run=_draw)

    quality = commands.add_parser("quality", help="measure what the approximate modes do to a model's pictures")
    drawing.add_flags(quality, usual_model=TRAINED_MODEL)
    quality.add_argument("--seeds", type=kinds.multiple_of(1), default=64, help="how many; by default %(default)s")
    quality.add_argument("--ancestral", action="store_true", help="sample with Euler a")
    quality.add_argument("--sheet", type=kinds.picture_file, metavar="FILE", help="write a sheet of the first twelve")
    quality.add_argument("--json", action="store_true", help="print the figures as JSON")
    quality.set_defaults(run=_draw)

    bench = commands.add_parser("bench", help="race the engines against eager and other compilers")
    bench.add_argument("--device", type=kinds.device, default="cpu", help="cpu (fp32, the default) or cuda (fp16)")
    bench.add_argument("--builds", action="store_true", help="time Inductor's builds against torch.compile instead")
    bench.add_argument("--json", action="store_true", help="print the figures as JSON, with each race under works")
    benchmark.add_flags(bench)
    bench.set_defaults(run=_bench)

    cache = commands.add_parser("cache", help="list, verify or clear the cache")
    cache.add_argument("action", choices=("list", "verify", "clear"))
    cache.add_argument("--folder", help=_FOLDER_HELP)
    cache.set_defaults(run=_cache)

    examine = commands.add_parser("doctor", help="check this install, and try each engine")
    examine.add_argument("--device", type=kinds.device, help="cpu, cuda or cuda:N; by default the first GPU, if any")
    examine.add_argument("--folder", help=_FOLDER_HELP)
    examine.add_argument("--json", action="store_true", help="print the report as JSON")
    examine.set_defaults(run=_doctor)

    install = commands.add_parser("install", help="install OneFlow, or a compiler for native, in a folder of its own")
    install.add_argument("engine", choices=("oneflow", "compiler"))
    install.add_argument("--python", help="for OneFlow: a Python 3.10, if this one is not")
    where = f"for OneFlow: where; by default {environment.usual_folder()}"
    install.add_argument("--folder", help=where.replace("%", "%%"))
    install.set_defaults(run=_install)
    return parser


def _demo(arguments: argparse.Namespace) -> int:
    from . import demo

    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot make the folder {arguments.output}: {error.strerror}") from None
    return demo.run(arguments.output)


def _draw(arguments: argparse.Namespace) -> int:
    for library in ("DIFFUSERS", "TRANSFORMERS"):
        os.environ.setdefault(f"{library}_VERBOSITY", "error")
    from ..hosts.diffusers.loading import CannotLoad

    command = importlib.import_module(f".{arguments.command}", __package__)
    try:
        return int(command.run(arguments))
    except CannotLoad as error:
        print(f"onediff-webui {arguments.command}: {error}", file=sys.stderr)
        return 1


def _bench(arguments: argparse.Namespace) -> int:
    import torch

    from .benchmark import builds, gpu_plan

    if arguments.gpu_plan is not None:
        return gpu_plan.run(arguments)
    if arguments.overhead is not None:
        from .benchmark import overhead

        return overhead.run(arguments)
    device = torch.device("cuda:0" if arguments.device == "cuda" else arguments.device)
    if device.type == "cuda" and device.index >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(f"torch {torch.__version__} finds no such GPU")
    if arguments.builds:
        return builds.run(str(device), arguments.json, arguments.narrow)
    return benchmark.run(arguments, str(device))


def _cache(arguments: argparse.Namespace) -> int:
    from . import cache

    try:
        folder = chosen_cache(arguments.folder)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return cache.run(arguments.action, folder)


def _doctor(arguments: argparse.Namespace) -> int:
    try:
        folder = chosen_cache(arguments.folder)
    except ValueError as error:
        print(error, file=sys.stderr)
        folder = cache_folder(None)
    return doctor.run(folder, arguments.device, arguments.json)


def _install(arguments: argparse.Namespace) -> int:
    return _install_oneflow(arguments) if arguments.engine == "oneflow" else _install_compiler(arguments)


def _install_compiler(arguments: argparse.Namespace) -> int:
    if arguments.python is not None or arguments.folder is not None:
        raise argparse.ArgumentTypeError("--python and --folder are only for install oneflow")
    folder, size = private_compiler.folder(), private_compiler.MEGABYTES
    print(f"Installing a compiler in {folder}. It takes about {size} MB.", flush=True)
    try:
        print(toolchain.install_compiler())
    except (EngineFailure, KeyboardInterrupt) as error:
        print(f"The compiler was not installed because {str(error) or 'the install was interrupted'}", file=sys.stderr)
        return 1
    return 0


def _install_oneflow(arguments: argparse.Namespace) -> int:
    folder = typed_path(arguments.folder) or environment.usual_folder()
    print(f"Installing OneFlow in {folder}. It takes about 4.3 GB.", flush=True)
    try:
        python = environment.install(folder, arguments.python)
    except EngineFailure as error:
        print(f"OneFlow was not installed because {error}", file=sys.stderr)
        return 1
    if python == environment.python():
        print("Done. Choose the engine oneflow.")
    else:
        print(f"Done. Set {environment.PYTHON_VARIABLE} to {python}, and choose the engine oneflow.")
    return 0
