"""Spreads prompts over several processes, which share one cache, so each graph is built once.

torchrun --standalone --nproc-per-node 2 prompts_over_ranks.py MODEL FOLDER "a lighthouse" "a red fox"
"""

import argparse
import os
from pathlib import Path

import torch
from diffusers import DiffusionPipeline

import onediff_sd_webui as od


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a diffusers folder, or a name on the hub")
    parser.add_argument("folder", type=Path, help="for the images")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device, dtype = "cpu", torch.float32
    if torch.cuda.is_available():
        device, dtype = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}", torch.float16

    pipe = od.compile_pipe(DiffusionPipeline.from_pretrained(arguments.model).to(device, dtype))
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for number in range(rank, len(arguments.prompts), ranks):
        generator = torch.Generator().manual_seed(number)  # so that an image does not depend on the number of ranks
        result = pipe(arguments.prompts[number], num_inference_steps=arguments.steps, generator=generator)
        result.images[0].save(arguments.folder / f"{number}.png")
    counted = od.stats()
    print(f"rank {rank}: {counted.graph_calls} graph calls, {counted.compiles} compiles\n", end="")


if __name__ == "__main__":
    main()
