"""Run by torchrun. Compiles a bound `forward`, and writes what it saw to <folder>/<rank>.json."""

import copy
import dataclasses
import json
import sys
from pathlib import Path

import torch
from torch import distributed

from helpers import Net, counting, error
from onediff_sd_webui import compile, stats


class Communicating(Net):
    def forward(self, x):
        x = self.blocks[0](self.first(x))
        distributed.all_reduce(x)
        parts = [torch.empty_like(x) for _ in range(distributed.get_world_size())]
        distributed.all_gather(parts, self.blocks[1](x * (1 + distributed.get_rank())).contiguous())
        return self.blocks[2](parts[0] - 2 * parts[1])


class Waiting(Net):
    """Its collective touches none of its tensors, so a graph could lose it and still give the right result."""

    def forward(self, x):
        distributed.barrier()
        return self.first(x)


def run(kind, rank):
    torch.manual_seed(0)
    model = kind(width=16)
    plain = copy.deepcopy(model)
    model.forward = compile(model.forward, backend="replay", options={"mode": "O3"})
    torch.manual_seed(1 + rank)
    errors = []
    for _ in range(3):
        x = torch.randn(1, 4, 8, 8)
        model.forward.job.report.engines.clear()
        with counting() as moved:
            errors.append(error(model(x), plain(x)))
    calls = [moved.graph_calls, moved.eager_calls]
    return {"error": max(errors), "calls": calls, "engines": sorted(model.forward.job.report.engines)}


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    with torch.no_grad():
        seen = {kind.__name__: run(kind, rank) for kind in (Net, Communicating, Waiting)}
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps({**seen, **dataclasses.asdict(stats())}))
    distributed.barrier()
    distributed.destroy_process_group()
