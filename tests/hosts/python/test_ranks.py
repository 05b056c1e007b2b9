"""Two processes under torchrun, on loopback, with one cache folder."""

import json
import re
import socket
import sys
from pathlib import Path

import numpy
import pytest
import torch
from PIL import Image

import small_pipelines as small
from helpers import graph_entries, python

HERE = Path(__file__).parent


def torchrun(script, *arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    launcher = python("from torch.distributed.run import main; main()", *flags, script, *arguments, env=loopback)
    try:
        output, _ = launcher.communicate(timeout=600)
    finally:
        launcher.terminate()
    assert launcher.returncode == 0
    return output


@pytest.mark.inductor
def test_xdits_call_works_on_every_rank_and_builds_each_graph_once(tmp_path, cache_dir):
    torchrun(HERE / "two_ranks.py", tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for seen in ranks:
        assert max(seen[kind]["error"] for kind in ("Net", "Communicating", "Waiting")) < 1e-5
        assert (seen["Net"]["calls"], seen["Net"]["engines"]) == ([1, 0], ["inductor"])
        assert (seen["Communicating"]["calls"], seen["Communicating"]["engines"]) == ([4, 0], ["inductor"])
        assert seen["Waiting"]["calls"] == [1, 0]
        for collective in ("all_reduce", "barrier"):
            assert any(f"communicates with other processes ({collective})" in each for each in seen["notices"])
    entries = [entry.about.engine for entry in graph_entries(cache_dir)]
    assert sorted(entries) == ["inductor"] * 3 + ["replay"] * 3  # the whole net, a block and the first layer
    assert sum(seen["compiles"] for seen in ranks) == len(entries)


def test_the_example_spreads_prompts_over_ranks(tmp_path):
    pipe, prompts = small.sd15(), ["a cat", "a dog", "a fox"]
    pipe.save_pretrained(tmp_path / "model")
    output = torchrun(
        HERE.parents[2] / "examples/prompts_over_ranks.py", tmp_path / "model", tmp_path, *prompts, "--steps", 2
    )
    counted = numpy.array(sorted(re.findall(r"rank (\d): (\d+) graph calls, (\d+) compiles", output)), int)
    assert (list(counted[:, 1]), counted[:, 2].sum()) == ([10, 5], 3)
    for number, prompt in enumerate(prompts):
        (expected,) = pipe(prompt, num_inference_steps=2, generator=torch.Generator().manual_seed(number)).images
        assert abs(numpy.asarray(Image.open(tmp_path / f"{number}.png"), int) - numpy.asarray(expected)).max() <= 1
