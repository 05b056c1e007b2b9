"""A test extension: shows the latents and the UNet's state, and stands in for a GPU's precision or for a patch."""

import ast
import contextlib
import ctypes
import functools
import gc
import importlib
import importlib.util
import inspect
import sys
from types import SimpleNamespace

import gradio
import narrow_models
import numpy
import psutil
import torch
from modules import devices, script_callbacks, scripts, shared

if importlib.util.find_spec("onediff_sd_webui"):  # one test starts without it, and then installs it
    import handicaps

    handicaps.let_onediff_win()

latest = {"latents": torch.zeros(0), "p": SimpleNamespace(comments={}), "wish": "", "attended": set(), "turned": 0}
until_the_next_job = contextlib.ExitStack()


def unet():
    forge = getattr(shared.sd_model, "forge_objects", None)
    return (forge.unet if forge else shared.sd_model).model.diffusion_model


def vae():
    forge = getattr(shared.sd_model, "forge_objects", None)
    return (forge.vae if forge else shared.sd_model).first_stage_model


@contextlib.contextmanager
def with_values(owner, **values):
    saved = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(saved)


@contextlib.contextmanager
def half_precision(dtype):
    """As on a GPU: half weights and inputs under autocast. A CPU's autocast cannot widen a norm's weights."""
    layers = [layer for layer in unet().modules() if isinstance(layer, (torch.nn.Linear, torch.nn.Conv2d))]
    for layer in layers:
        layer.to(dtype)
    try:
        with with_values(devices, autocast=lambda disable=False: torch.autocast("cpu", dtype), dtype_unet=dtype):
            yield
    finally:
        unet().float()


@functools.cache
def install_upcast_patches():
    """The WebUI installs these only where CUDA is available."""
    from modules import sd_hijack_unet

    for statement in ast.parse(inspect.getsource(sd_hijack_unet)).body:
        if isinstance(statement, ast.If) and "cuda.is_available" in ast.unparse(statement.test):
            exec(compile(ast.Module(statement.body, []), sd_hijack_unet.__file__, "exec"), vars(sd_hijack_unet))


@contextlib.contextmanager
def upcast_sampling():
    install_upcast_patches()
    with half_precision(torch.bfloat16), with_values(devices, unet_needs_upcast=True):
        yield


@contextlib.contextmanager
def manual_cast():
    """As on cards without autocast: each layer widens its own weights for the length of its call."""
    unet().half()
    try:
        with devices.manual_cast(torch.float32):
            yield
    finally:
        unet().float()


def make_the_vae_overflow():
    """It gives NaN until the WebUI converts it to fp32."""

    def overflow(_layer, _inputs, output):
        if output.dtype == torch.float32:
            return handle.remove()
        return output * torch.nan

    devices.dtype_vae = torch.bfloat16
    handle = vae().to(torch.bfloat16).post_quant_conv.register_forward_hook(overflow)


class StandInDetector:
    """For ADetailer, in the place of ultralytics' YOLO. It finds one thing, in the middle."""

    def __init__(self, _path):
        pass

    def __call__(self, image, **_options):
        box = torch.tensor([[0.25, 0.25, 0.75, 0.75]]) * torch.tensor(image.size * 2)
        boxes = SimpleNamespace(xyxy=box, conf=torch.ones(1))
        return [SimpleNamespace(boxes=boxes, masks=None, plot=lambda: numpy.asarray(image))]


@contextlib.contextmanager
def replaced(owner, name, make):
    own = vars(owner).get(name, vars(owner).get("_modules", {}).get(name))
    setattr(owner, name, make(getattr(owner, name)))
    try:
        yield
    finally:
        delattr(owner, name) if own is None else setattr(owner, name, own)


def from_the_second_call(original):
    calls = []

    def late_patch(*args, **kwargs):
        calls.append(None)
        return original(*args, **kwargs) * (1 if len(calls) < 2 else 0.5)

    return late_patch


def failing(original):
    def fail(*args, **kwargs):
        raise RuntimeError("the probe fails on purpose")

    return fail


def ours(name):
    return importlib.import_module(f"onediff_sd_webui.{name}")


def pretend_another_makers_card(undo):
    """There the host's own attention functions stay in the graphs."""

    latest["attended"] = set()

    def noted(call):
        return lambda function, *qkv: latest["attended"].add(function.name) or call(function, *qkv)

    undo.enter_context(with_values(ours("runtime.attention"), main_device=lambda _: torch.device("xpu")))
    undo.enter_context(replaced(ours("capture.attention").HostAttention, "__call__", noted))
    if home := forges_attention():  # the tests start it with torch's attention
        undo.enter_context(with_attention(home.attention_split))
    if decoding := sys.modules.get("backend.nn.vae"):
        in_vae = home.normal_attention_single_head_spatial
        undo.enter_context(with_values(decoding, attention_function_single_head_spatial=in_vae))


def forges_attention():
    return sys.modules.get("backend.attention") or sys.modules.get("ldm_patched.ldm.modules.attention")


def with_attention(function):
    if caller := sys.modules.get("backend.nn.unet"):
        return with_values(caller, attention_function=function)
    return with_values(forges_attention(), optimized_attention=function)


def pretend_an_nvidia_card(undo):
    """`replay` gets the graph of `native` on a GPU, whose kernels fall back on torch here."""
    gpu_pass = ours("engines.native.gpu_pass")
    undo.enter_context(with_values(gpu_pass, _suits=lambda _: True))
    undo.enter_context(
        replaced(ours("engines.replay.engine").Replay, "own_passes", lambda _: lambda *_: [gpu_pass.use_cuda_kernels])
    )


def choose_an_approximate_attention():
    """In Forge's own file, where users add SageAttention."""
    home = forges_attention()
    sage = "def attention_sage(q, k, v, heads, mask=None, **_): return attention_pytorch(3 * q, k, v, heads)"
    exec(sage, vars(home))
    return with_attention(home.attention_sage)


def turned_filters():
    return sum(not weight.is_contiguous() for weight in unet().parameters())


def changes_for(wish):
    if wish in ("float16", "bfloat16"):
        return half_precision(getattr(torch, wish))
    if wish == "upcast sampling":
        return upcast_sampling()
    if wish == "manual cast":
        return manual_cast()
    if wish == "late patch":
        block = unet().output_blocks[-1][1].transformer_blocks[0]
        return replaced(block, "_forward", from_the_second_call)
    if wish == "wrapped unet":
        return replaced(unet(), "forward", from_the_second_call)
    if wish == "failure":
        return replaced(unet().out, "forward", failing)
    if wish == "sage":
        return choose_an_approximate_attention()
    if wish == "torch.compile":
        return replaced(
            shared.sd_model.forge_objects.unet.model,
            "diffusion_model",
            functools.partial(torch.compile, disable=False, backend="eager"),
        )
    if wish.partition(" ")[0] in narrow_models.LAYOUTS:
        return narrow_models.in_the_unets_place(wish, replaced)
    return contextlib.nullcontext()


def after_step(_params):
    latest["turned"] = turned_filters()
    if latest["wish"] in ("interrupt", "skip") and shared.state.sampling_step == 1:
        getattr(shared.state, latest["wish"])()


class Probe(scripts.Script):
    def title(self):
        return "probe"

    def show(self, is_img2img):
        return scripts.AlwaysVisible

    def ui(self, is_img2img):
        return [gradio.Textbox(visible=False)]

    def process(self, p, wish):
        torch.manual_seed(0)  # on a CPU, the VAE's encoder draws from wherever the last job left this generator
        latest.update(p=SimpleNamespace(comments=p.comments), wish=wish)
        until_the_next_job.close()
        if wish == "another maker's card":
            pretend_another_makers_card(until_the_next_job)
        if wish == "nvidia card":
            pretend_an_nvidia_card(until_the_next_job)
        if "loses" in wish or wish == "slow engines":
            until_the_next_job.enter_context(handicaps.at_any_size())
            slowed = wish == "slow engines"
            until_the_next_job.enter_context(
                handicaps.every_engine_slowed() if slowed else handicaps.losing(["native"], "block" in wish)
            )
        if wish == "vae overflow":
            make_the_vae_overflow()
        if wish == "detector":
            sys.modules["ultralytics"] = SimpleNamespace(YOLO=StandInDetector)
        sample = functools.partial(type(p).sample, p)

        def sample_with_changes(*args, **kwargs):
            with changes_for(wish):
                samples = sample(*args, **kwargs)
            latest["latents"] = torch.stack(list(samples)).float()  # hires fix returns them decoded
            return samples

        p.sample = sample_with_changes

    def process_before_every_sampling(self, p, wish, **_):
        if wish == "layer modifier":
            patcher = p.sd_model.forge_objects.unet = p.sd_model.forge_objects.unet.clone()
            patcher.add_block_inner_modifier(lambda x, *_: 0.95 * x)


def has_fp16():
    try:
        with torch.autocast("cpu", torch.float16):
            return torch.nn.functional.conv2d(torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 1)).dtype == torch.float16
    except RuntimeError:
        return False


def is_ours(value):
    code = getattr(value, "__code__", None)
    return "onediff_sd_webui" in (code.co_filename if code else type(value).__module__)


def state():
    from modules import extra_networks

    owners = [
        (module, name) for module in (*unet().modules(), *vae().modules()) for name in ("forward", "encode", "decode")
    ]
    job = getattr(vars(unet()).get("_onediff"), "latest", None)
    return {
        "latents": latest["latents"].nan_to_num().flatten().tolist(),
        "comments": "\n".join(latest["p"].comments),
        "unet": id(unet()),
        "patched": sorted(job.report.patched) if job else [],
        "attended": sorted(latest["attended"]),
        "turned_filters": [latest["turned"], turned_filters()],  # in the last step, and now
        "left_behind": sum(is_ours(vars(owner).get(name)) for owner, name in [*owners, (extra_networks, "activate")]),
    }


def memory():
    gc.collect()
    objects = gc.get_objects()
    tensors = [each for each in objects if issubclass(type(each), torch.Tensor) and not each.is_meta]
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}
    with contextlib.suppress(OSError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    return {
        "tensor_bytes": sum(storages.values()),
        "compiled_models": sum(type(each).__name__ == "CompiledModel" for each in objects),
        "resident_bytes": psutil.Process().memory_info().rss,
    }


def job_wrappers():
    from modules import processing

    function, count = processing.process_images_inner, 0
    while function is not None:
        function, count = getattr(function, "__wrapped__", None), count + is_ours(function)
    return count


def add_routes(_demo, app):
    app.add_api_route("/probe", state)
    app.add_api_route("/probe/memory", memory)
    app.add_api_route("/probe/job-wrappers", job_wrappers)
    app.add_api_route("/probe/fp16", has_fp16)
    app.add_api_route("/probe/setting", lambda key: getattr(shared.opts, key))  # Forge's own route omits extensions'
    app.add_api_route("/probe/ready", lambda: True)
    app.add_api_route("/probe/reload-ui", shared.state.request_restart, methods=["POST"])


script_callbacks.on_app_started(add_routes)
script_callbacks.on_cfg_after_cfg(after_step)
