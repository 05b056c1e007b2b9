"""What users of SiliconFlow's OneDiff reported, each as a test. Three more stand beside their kind:

test_ranks.py has xDiT's call, test_doctor.py the clash over nvJitLink, and test_oneflow.py a worker's abort.
"""

import builtins
import copy
import importlib
import sys

import accelerate
import diffusers
import pytest
import torch
from torch.nn import functional

import onediff_sd_webui as od
import small_pipelines as small
from helpers import Net, by_graph, counting, error, net_input, python, restart
from onediff_sd_webui.cache.store import Store
from small_pipelines import draw, matches


@pytest.mark.parametrize("order", [(None, 1.0, 0.4), (0.4, 1.0, None)])
def test_an_ip_adapter_never_shares_a_cache_entry_with_a_pipeline_without_one(order):
    base = small.sd15()
    adapter, encoder = small.ip_adapter(base.unet), small.image_encoder()
    for is_warm in (False, True):
        restart()
        pipe, plain, images = od.compile_pipe(copy.deepcopy(base)), copy.deepcopy(base), []
        for scale in order:
            for each in (pipe, plain):
                each.unload_ip_adapter()
                if scale:
                    each.image_encoder = od.compile(copy.deepcopy(encoder)) if each is pipe else encoder
                    each.load_ip_adapter(copy.deepcopy(adapter), "", "", image_encoder_folder=None)
                    each.set_ip_adapter_scale(scale)
            image, moved = matches(pipe, plain, ip_adapter_image=small.picture() if scale else None)
            assert (moved.compiles == 0) == is_warm
            assert all(error(image, earlier) > 0.01 for earlier in images)
            images.append(image)


def test_a_class_that_cannot_be_pickled_is_saved_whole(tmp_path):
    class Local(diffusers.UNet2DConditionModel):
        pass

    pipe = small.sd15()
    pipe.unet.__class__ = Local
    Local.__module__ = diffusers.UNet2DConditionModel.__module__
    matches(*small.pair(pipe))
    od.save_pipe(pipe, tmp_path / "saved")
    saved = Store(tmp_path / "saved")
    assert len(saved.entries()) == len(list(saved.folder.iterdir())) == 6 and not saved.damaged()

    for entry in saved.entries():
        entry.path.write_bytes(entry.path.read_bytes()[: entry.bytes // 2])
    pipe, plain = od.compile_pipe(pipe, options={"cache_dir": tmp_path / "empty"}), copy.deepcopy(pipe)
    od.load_pipe(pipe, saved.folder)
    assert matches(pipe, plain)[1].compiles == 3


def test_callers_and_hooks_see_only_torch_objects():
    pipe, plain = small.pair(small.sd15())
    seen = set()
    for part in (pipe.unet, pipe.text_encoder, pipe.vae.decoder):
        part.register_forward_hook(lambda _, args, result: seen.update({type(args[0]), type(result[0])}))
    matches(pipe, plain)
    assert seen == {torch.Tensor}
    assert {type(weight) for weight in pipe.unet.parameters()} == {torch.nn.Parameter}


def test_a_timestep_may_change_its_type_from_call_to_call():
    unet = small.unet()
    plain, latents, text = copy.deepcopy(unet), torch.randn(1, 4, 8, 8), torch.randn(1, 77, small.WIDTH)
    od.compile(unet)
    for timestep in (torch.tensor(9), torch.tensor(8.5, dtype=torch.float64), torch.tensor([7.25]), 6, 5.5):
        assert error(by_graph(unet, latents, timestep, text).sample, plain(latents, timestep, text).sample) < 1e-5


@pytest.mark.skipif(sys.platform == "win32", reason="it cannot fork")
def test_a_forked_child_goes_on_using_the_graphs():
    code = """
        import os, torch, helpers, onediff_sd_webui as od
        torch.set_grad_enabled(False)
        torch.set_num_threads(1)  # OpenMP's own threads do not survive a fork
        net, x = od.compile(helpers.Net()), helpers.net_input()
        expected = net(x)
        if not (child := os.fork()):
            helpers.by_graph(net, x[:1])
            os._exit(0 if torch.equal(helpers.by_graph(net, x), expected) else 1)
        print(os.waitpid(child, 0)[1])
    """
    assert python(code).communicate(timeout=120)[0].strip() == "0"


@pytest.mark.parametrize("spoil", [lambda net, x: (net.bfloat16(), x), lambda net, x: (net, x.double())])
def test_what_eager_rejects_raises_eagers_own_error(spoil):
    net = od.compile(Net())
    by_graph(net, net_input())
    messages = []
    for each in (net, Net()):
        model, x = spoil(each, net_input())
        with pytest.raises(RuntimeError) as raised:
            model(x)
        messages.append(str(raised.value))
    assert messages[0] == messages[1]
    by_graph(net.float(), net_input())


def test_weights_on_the_meta_device_under_sequential_offload(caplog):
    pipe, plain = small.pair(small.sd15())
    for model in (pipe.text_encoder, pipe.unet, pipe.vae):
        accelerate.cpu_offload(model, torch.device("cpu"))  # as `enable_sequential_cpu_offload` does for a GPU
    assert pipe.unet.conv_in.weight.is_meta
    with counting() as moved:
        assert error(draw(pipe), draw(plain)) < 1e-5
    assert (moved.graph_calls, moved.eager_calls, caplog.text) == (6, 0, "")


def test_no_global_patch_outlives_a_call():
    def surroundings():
        owners = (torch, functional, torch.nn.Module, torch.Tensor, builtins, importlib, diffusers.UNet2DConditionModel)
        functions = [{name: each for name, each in vars(owner).items() if callable(each)} for owner in owners]
        modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
        return functions, modes, list(sys.meta_path), sys.getprofile(), sys.modules["torch"]

    pipe = small.sd15()
    plain = copy.deepcopy(pipe)
    draw(plain)
    before = surroundings()
    matches(od.compile_pipe(pipe), plain)
    assert surroundings() == before


def test_importing_the_package_imports_no_other_framework():
    code = """
        import sys, onediff_sd_webui as od
        [getattr(od, name) for name in od.__all__]
        print({"gradio", "diffusers", "transformers", "peft", "oneflow"} & set(sys.modules))
    """
    assert python(code).communicate()[0].strip() == "set()"
