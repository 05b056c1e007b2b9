"""Run by torchrun: two ranks share each step, under diffusers and then xDiT. Writes <folder>/<rank>.json."""

import contextlib
import functools
import itertools
import json
import os
import runpy
import sys
from pathlib import Path
from unittest.mock import MagicMock, patch

import diffusers
import torch
from torch import distributed, nn
from torch.distributed import _functional_collectives as functional

import onediff_sd_webui as od
import small_pipelines
import transformer_pipelines
from arithmetic import outside_graphs
from helpers import counting, error, restart, seed_parameters
from onediff_sd_webui.capture.collectives import collectives_so_far
from onediff_sd_webui.modes.step_cache.mode import PACES
from onediff_sd_webui.runtime.executable import Executable
from onediff_sd_webui.runtime.model import CompiledModel

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
REPOSITORY = Path(__file__).parents[3]


def watched(work):
    before = sum(collectives_so_far())
    with counting() as moved:
        result, outside = outside_graphs(work)
    return result, {"outside": outside, "collectives": sum(collectives_so_far()) - before, **vars(moved)}


@contextlib.contextmanager
def failing(at):
    """The second rank's graph runs out of memory once."""
    calls, outputs = itertools.count(), Executable.outputs

    def or_not(*args):
        if next(calls) == at and RANK:
            raise torch.cuda.OutOfMemoryError("as from a matmul")
        return outputs(*args)

    with patch.object(Executable, "outputs", or_not):
        yield


def beside_plain(name, make):
    """`make` gives a function that draws, with or without OneDiff. After the first start, only rank 1 has a cache."""
    expected, plain = watched(make(False))
    seen = {}

    def compare(case, draw):
        result, facts = watched(draw)
        seen[case] = {**facts, "error": error(result, expected), "outside": facts["outside"] / plain["outside"]}
        seen[case]["collectives"] /= plain["collectives"]

    for start in range(2):
        os.environ["ONEDIFF_CACHE_DIR"] = str(FOLDER / f"{name} {RANK} {RANK or start}")
        restart()
        compare(f"start {start}", draw := make(True))
    compare("warm", draw)
    with failing(at=4):
        compare("one fails", draw)
    compare("one is eager", make(RANK == 0))
    return seen


class Exchanging(nn.Module):
    """It waits without asking, leaves one result for torch to wait for, and never reads another."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        for _ in range(3):
            x = functional.all_to_all_single(self.first(x), None, None, distributed.group.WORLD).view(4, 16).wait()
            functional.all_reduce(x, "sum", distributed.group.WORLD).wait()
            x = self.second(functional.all_reduce(x.tanh(), "sum", distributed.group.WORLD))
        return x


def exchanging(is_compiled):
    torch.manual_seed(0)
    model, x = seed_parameters(Exchanging()), torch.randn(4, 16) + RANK
    model = od.compile(model) if is_compiled else model
    return lambda: model(functional.all_reduce(x, "sum", distributed.group.WORLD))  # which is not finished yet


def flux_under_ulysses():
    torch.manual_seed(0)
    pipe, arguments = transformer_pipelines.flux()
    with (
        patch("torch._C._get_accelerator", lambda: torch.device("cpu")),
        patch("torch.accelerator.device_count", lambda: 1),
    ):
        pipe.transformer.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2))
    return pipe, lambda **changes: transformer_pipelines.draw(pipe, arguments(8), output_type="latent", **changes)


def flux(is_compiled):
    pipe, draw = flux_under_ulysses()
    if is_compiled:
        od.compile(pipe.transformer)
    return draw


def step_cache(case):
    """Ranks that share each step, or only meet after each, or only after each image."""
    if case == "Ulysses":
        pipe, draw = flux_under_ulysses()
    else:
        pipe, arguments = transformer_pipelines.flux(transformer_pipelines.flux_transformer(single=3))
        meet = {"callback_on_step_end": lambda *_: distributed.barrier() or {}} if case == "each step" else {}
        draw = functools.partial(transformer_pipelines.draw, pipe, arguments(8), output_type="latent", **meet)
    PACES["strong"] = PACES["strong"]._replace(most_movement=9.0)  # so that only the ranks can keep it off
    od.compile(pipe.transformer, options={"step_cache": "strong"})
    for _ in range(2):
        draw(num_inference_steps=20)
        distributed.barrier()
    report = CompiledModel.of(pipe.transformer).latest.report
    return {"modes": list(report.modes), "notices": [each for each in report.notices.values() if "step cache" in each]}


def let_xdit_run_on_a_cpu():
    sys.modules["triton"] = sys.modules["triton.language"] = MagicMock()  # for kernels that do not run here
    with patch("torch.version.cuda", "12.0"):
        import xfuser
        import yunchang.globals
    del sys.modules["triton"], sys.modules["triton.language"]
    xfuser.envs.PACKAGES_CHECKER.packages_info["has_long_ctx_attn"] = True
    changes = {"_is_cuda": bool, "get_torch_distributed_backend": lambda: "gloo", "HAS_LONG_CTX_ATTN": True}
    changes["PROCESS_GROUP"] = yunchang.globals.PROCESS_GROUP
    for module in [vars(each) for name, each in sys.modules.items() if name.startswith("xfuser")]:
        module.update({name: changes[name] for name in changes.keys() & module.keys()})
    xfuser.core.distributed.init_distributed_environment(local_rank=RANK)  # which it leaves out if torch has ranks


XDIT = ["--model", str(FOLDER / "model"), "--ulysses_degree", "2", "--attention_backend", "sdpa"]


def cogvideox(is_compiled):
    import xfuser

    parser = xfuser.xFuserArgs.add_cli_args(xfuser.config.FlexibleArgumentParser())
    engine, _ = xfuser.xFuserArgs.from_cli_args(
        parser.parse_args(XDIT + ["--use_onediff"] * is_compiled)
    ).create_config()
    torch.manual_seed(0)
    pipe = xfuser.xFuserCogVideoXPipeline(small_pipelines.cogvideox(), engine)
    texts = {
        name: transformer_pipelines.text(16, seed, 32)
        for seed, name in enumerate(("prompt_embeds", "negative_prompt_embeds"))
    }
    sizes = {"height": 32, "width": 32, "num_frames": 9, "num_inference_steps": 4, "output_type": "latent"}

    def draw():
        """This rank's share of the latents, since only one gets the video."""
        last, generator = {}, torch.Generator().manual_seed(0)
        pipe(**texts, **sizes, generator=generator, callback_on_step_end=lambda *given: last.update(given[-1]) or {})
        return last["latents"]

    return draw


def example():
    os.chdir(FOLDER)
    sizes = ["--height", "32", "--width", "32", "--num_frames", "9", "--num_inference_steps", "4"]
    sys.argv[1:] = [*XDIT, *sizes, "--prompt", "a fox", "--use_onediff"]
    with counting() as moved:
        runpy.run_path(str(REPOSITORY / "examples/xdit_cogvideox.py"), run_name="__main__")
    return vars(moved)


if __name__ == "__main__":
    sys.path.append(str(REPOSITORY / "compat"))
    distributed.init_process_group("gloo")
    with torch.no_grad():
        seen = {each.__name__: beside_plain(each.__name__, each) for each in (exchanging, flux)}
        seen["step cache"] = {case: step_cache(case) for case in ("Ulysses", "each step", "each image")}
        let_xdit_run_on_a_cpu()
        seen.update(cogvideox=beside_plain("cogvideox", cogvideox), example=example())
    (FOLDER / f"{RANK}.json").write_text(json.dumps(seen))
