"""Makes one video on several cards with xDiT, which calls OneDiff through the package in compat/.

torchrun --standalone --nproc-per-node 2 xdit_cogvideox.py --model MODEL --prompt "a fox"
    --ulysses_degree 2 --use_onediff
"""

import torch
from diffusers.utils import export_to_gif
from xfuser import xFuserArgs, xFuserCogVideoXPipeline
from xfuser.config import FlexibleArgumentParser
from xfuser.core.distributed import get_runtime_state, get_world_group

import onediff_sd_webui as od


def main() -> None:
    parser = xFuserArgs.add_cli_args(FlexibleArgumentParser(description=__doc__))
    engine, job = xFuserArgs.from_cli_args(parser.parse_args()).create_config()
    world, device, dtype = get_world_group(), "cpu", torch.float32
    if torch.cuda.is_available():
        device, dtype = f"cuda:{world.local_rank}", torch.bfloat16

    pipe = xFuserCogVideoXPipeline.from_pretrained(engine.model_config.model, engine, torch_dtype=dtype).to(device)
    result = pipe(
        prompt=job.prompt,
        height=job.height,
        width=job.width,
        num_frames=job.num_frames,
        num_inference_steps=job.num_inference_steps,
        max_sequence_length=pipe.transformer.config.max_text_seq_length,
        generator=torch.Generator().manual_seed(job.seed),
    )
    if world.is_last_rank:
        export_to_gif(result.frames[0], "video.gif")
    print(f"rank {world.rank}: {od.stats().graph_calls} graph calls\n", end="")
    get_runtime_state().destroy_distributed_env()


if __name__ == "__main__":
    main()
