"""Two processes under torchrun, on loopback, with one cache folder."""

import importlib.util
import json
import re
import socket
import sys
from pathlib import Path

import diffusers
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


def test_other_communication_divides_the_model_and_ranks_build_each_graph_once(tmp_path, cache_dir):
    torchrun(HERE / "two_ranks.py", tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for seen in ranks:
        assert max(seen[kind]["error"] for kind in ("Net", "Communicating", "Waiting")) < 1e-5
        assert (seen["Net"]["calls"], seen["Net"]["engines"]) == ([1, 0], ["replay"])
        assert (seen["Communicating"]["calls"], seen["Communicating"]["engines"]) == ([4, 0], ["replay"])
        assert seen["Waiting"]["calls"] == [1, 0]
        for collective in ("all_reduce", "barrier"):
            assert any(f"communicates with other processes ({collective})" in each for each in seen["notices"])
    entries = [entry.about.engine for entry in graph_entries(cache_dir)]
    assert sorted(entries) == ["replay"] * 3  # the whole net, a block and the first layer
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


@pytest.fixture(scope="module")
def shared_steps(tmp_path_factory):
    """What each rank saw, and their folder."""
    if not (importlib.util.find_spec("xfuser") and hasattr(diffusers, "ContextParallelConfig")):
        pytest.skip("it needs xfuser, and a diffusers with context parallelism")
    small.cogvideox().save_pretrained((folder := tmp_path_factory.mktemp("ranks")) / "model")
    torchrun(HERE / "shared_steps.py", folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)], folder


@pytest.mark.parametrize("model", ["exchanging", "flux", "cogvideox"])
def test_under_ulysses_each_rank_is_compiled_and_makes_each_collective_once(shared_steps, model):
    first, second = (seen[model] for seen in shared_steps[0])
    for case, seen in (*first.items(), *second.items()):
        assert seen["error"] < 1e-5 and seen["collectives"] == 1, case
    for warm in (first["warm"], second["warm"]):
        assert warm["outside"] < 0.1 and (warm["recordings"], warm["eager_calls"]) == (0, 0)
    assert first["start 1"]["compiles"] > 0 == second["start 1"]["compiles"] < second["start 1"]["cache_hits"]
    assert first["one fails"]["eager_calls"] == 0 < second["one fails"]["eager_calls"]
    assert first["one is eager"]["graph_calls"] > 0 == second["one is eager"]["graph_calls"]


def test_the_step_cache_stays_off_where_ranks_share_a_step(shared_steps):
    for seen in (each["step cache"] for each in shared_steps[0]):
        for case, cause in (("Ulysses", "other code reads"), ("each step", "several processes")):
            (notice,) = seen[case]["notices"]
            assert notice.startswith(f"the step cache is off because {cause}") and not seen[case]["modes"]
        assert seen["each image"] == {"modes": ["step_cache"], "notices": []}


def test_the_example_makes_a_video_with_xdit(shared_steps):
    ranks, folder = shared_steps
    assert [seen["example"]["graph_calls"] for seen in ranks] == [2, 2]  # in its first two steps, it sets itself up
    assert Image.open(folder / "video.gif").n_frames == 9
