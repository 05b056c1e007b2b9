"""Scripts that were written for SiliconFlow's OneDiff."""

import gc
import importlib
import weakref
import zipfile

import diffusers
import pytest
import torch

import onediff_sd_webui as od
import onediffx
import small_pipelines as small
from helpers import by_graph, counting, error
from onediff import _arguments, infer_compiler, schedulers
from onediff.optimization.quant_optimizer import quantize_model
from onediff.quantization import QuantPipeline
from onediff.torch_utils import TensorInplaceAssign
from onediff_quant.quantization import QuantizationConfig
from onediffx import deep_cache, lora


@pytest.fixture(autouse=True)
def without_oneflow(monkeypatch, tmp_path):
    monkeypatch.setenv("ONEDIFF_ONEFLOW_PYTHON", str(tmp_path / "missing"))
    _arguments._say_that_auto_runs.cache_clear()


def layers():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.SiLU())


def test_without_oneflow_it_runs_on_auto_and_says_so_once(caplog):
    options, x = infer_compiler.OneflowCompileOptions(), torch.randn(2, 8)
    options.max_cached_graph_size = 9
    for model in (layers(), layers()):
        expected = model(x)
        assert error(by_graph(infer_compiler.oneflow_compile(model, options=options), x), expected) < 1e-5
    assert caplog.text.count("runs on the engine auto") == 1
    assert schedulers.EulerDiscreteScheduler is diffusers.EulerDiscreteScheduler


def test_a_saved_graph_spares_the_compile_and_never_fits_another_model(tmp_path, monkeypatch):
    x, file = torch.randn(2, 8), tmp_path / "new folder" / "unet"
    by_graph(saved := infer_compiler.compile(layers()), x)
    saved.save_graph(f'"{file}"')
    for number, (model, compiles) in enumerate([(layers(), 0), (layers().append(torch.nn.Tanh()), 1)]):
        monkeypatch.setenv("ONEDIFF_CACHE_DIR", str(tmp_path / str(number)))
        expected = model(x)
        infer_compiler.compile(model).load_graph(file, run_warmup=True)
        with counting() as moved:
            assert error(by_graph(model, x), expected) < 1e-5
        assert moved.compiles == compiles


@pytest.mark.parametrize("contents", [None, b"OneFlow's own graph", "half", "escaping"])
def test_a_file_that_is_not_ours_only_gives_a_notice(contents, tmp_path):
    file = tmp_path / "graph"
    if isinstance(contents, str):
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("../onediff-escaped", "x" * 500)
        contents = file.read_bytes()[: 100 if contents == "half" else None]
    if contents:
        file.write_bytes(contents)
    doubled = infer_compiler.compile(backend="replay")(lambda x: x * 2)
    doubled.load_graph(file)
    assert "built as they are needed" in od.stats().notices[-1]
    assert by_graph(doubled, torch.ones(2)).tolist() == [2, 2]


def test_restore_leaves_a_module_as_it_was():
    model, x = layers(), torch.randn(2, 8)
    model.load_graph = "the user's own"
    before = dict(vars(model))
    for _ in range(2):
        by_graph(infer_compiler.oneflow_compile(model), x)
        assert callable(model.save_graph) and callable(model.load_graph)
    assert vars(od.restore(model)) == before


def test_a_compiled_module_is_not_kept_alive():
    by_graph(model := infer_compiler.oneflow_compile(layers()), torch.randn(2, 8))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("kind", ["function", "bound forward"])
def test_restore_gives_back_a_function(kind, tmp_path):
    function, x = (lambda x: x * 2) if kind == "function" else layers().forward, torch.randn(2, 8)
    compiled = infer_compiler.oneflow_compile(function)
    assert error(by_graph(compiled, x), function(x)) < 1e-5 and compiled.__name__ == function.__name__
    compiled.save_graph(tmp_path / "graph")
    assert zipfile.is_zipfile(tmp_path / "graph")
    assert od.restore(compiled) == function and not hasattr(function, "save_graph")
    with counting() as moved:
        compiled(x)
    assert moved.graph_calls == 0


def test_compile_decorates_a_method():
    class Scaled(torch.nn.Module):
        factor = 3

        @infer_compiler.compile(backend="replay")
        def scale(self, x):
            return x * self.factor

    assert Scaled().scale(torch.ones(2)).tolist() == [3, 3] and callable(Scaled().scale.save_graph)


def test_restore_leaves_nothing_on_a_pipeline_and_ends_int8():
    pipe = small.sd15()

    def attributes():
        return [set(vars(each)) for each in (pipe, pipe.unet, pipe.text_encoder, pipe.vae.decoder)]

    before = attributes()
    infer_compiler.oneflow_compile(pipe.unet)
    onediffx.compile_pipe(onediffx.quantize_pipe(pipe))
    assert lora.get_active_adapters(pipe) == [] and callable(pipe.unet.save_graph)
    od.restore(pipe)
    assert attributes() == before
    assert onediffx.compile_pipe(pipe).unet._onediff.latest.settings.modes == {}


def test_loras_stack_weigh_and_leave():
    pipe, plain = small.pair(small.sd15())
    first, second, base = small.lora(4), small.lora(2), small.draw(plain)
    for name, state in (("default_0", first), ("b", second)):
        plain.load_lora_weights(dict(state), adapter_name=name)

    def matches(names, weights):
        assert lora.get_active_adapters(pipe) == names
        plain.set_adapters(names, weights)
        assert error(small.matches(pipe, plain)[0], base) > 1e-2

    with TensorInplaceAssign(pipe.unet):
        lora.load_and_fuse_lora(pipe, first, lora_scale=0.5, offload_device="cpu")
    lora.update_graph_with_constant_folding_info(pipe.unet)
    lora.load_lora_and_optionally_fuse(pipe, second, "b", fuse=False)
    matches(["default_0"], [0.5])
    lora.set_and_fuse_adapters(pipe, ["default_0", "b"], [1.0, 0.3])
    matches(["default_0", "b"], [1.0, 0.3])
    lora.delete_adapters(pipe, "default_0")
    matches(["b"], [0.3])
    lora.unfuse_lora(pipe)
    assert lora.get_active_adapters(pipe) == [] and error(small.draw(pipe), base) < 2e-4
    with pytest.raises(ValueError, match="no LoRA was loaded as 'default_0'"):
        lora.set_and_fuse_adapters(pipe, "default_0")


@pytest.mark.parametrize("order", [("quantize_pipe", "compile_pipe"), ("compile_pipe", "quantize_pipe")])
def test_quantize_pipe_asks_for_int8_in_either_order(order):
    pipe = small.sd15()
    for name in order:
        assert getattr(onediffx, name)(pipe) is pipe
    assert pipe.unet._onediff.latest.settings.modes == {"int8": True}
    assert pipe.vae.decoder._onediff.latest.settings.modes == {}


def modes_of(module):
    return module._onediff.latest.settings.modes


def test_each_other_way_of_quantising_asks_for_int8(tmp_path):
    plain = layers()
    assert modes_of(infer_compiler.oneflow_compile(quantize_model(plain, inplace=False))) == {"int8": True}
    assert "_onediff" not in vars(plain)
    with pytest.raises(ValueError, match="bits must be 8"):
        quantize_model(plain, bits=4)
    pipe = onediffx.compile_pipe(small.sd15())
    pipe.unet.apply_online_quant(quant_config=QuantizationConfig.from_settings(conv_mae_threshold=0.1))
    assert modes_of(pipe.unet) == {"int8": True}

    od.restore(pipe).save_pretrained(tmp_path / "model")
    pipe = QuantPipeline.from_pretrained(diffusers.StableDiffusionPipeline, tmp_path / "model")
    pipe.quantize(prompt="a cat", linear_ssim_threshold=0.99)
    pipe.save_quantized(saved := tmp_path / "saved", safe_serialization=True)
    assert modes_of(QuantPipeline.from_quantized(type(pipe), saved).unet) == modes_of(pipe.unet) == {"int8": True}
    (saved / "calibrate_info.txt").touch()
    with pytest.raises(ValueError, match="own int8 format"):
        QuantPipeline.from_quantized(type(pipe), saved)


def test_a_deep_cache_pipeline_skips_steps_only_in_the_calls_that_ask():
    pipe, exact = small.sd15(deep_cache.StableDiffusionPipeline), {"num_inference_steps": 12}
    expected = small.draw(pipe, **exact)
    assert "_onediff" not in vars(pipe.unet)
    pipe.unet, pipe.fast_unet = map(infer_compiler.oneflow_compile, (pipe.unet, pipe.fast_unet))
    cached = small.draw(pipe, **exact, cache_interval=2, cache_layer_id=0, cache_block_id=0, uniform=False, pow=1.4)
    assert pipe.unet._onediff.latest.report.modes == {"step_cache": "light"}
    assert error(small.draw(pipe, **exact), expected) < 2e-4 < error(cached, expected) < 0.5


def test_load_pipe_may_come_before_compile_pipe(tmp_path, monkeypatch):
    small.draw(first := onediffx.compile_pipe(small.sd15()))
    onediffx.save_pipe(first, tmp_path / "saved")
    monkeypatch.setenv("ONEDIFF_CACHE_DIR", str(tmp_path / "empty"))
    onediffx.load_pipe(second := small.sd15(), tmp_path / "saved")
    with counting() as moved:
        small.draw(onediffx.compile_pipe(second))
    assert moved.graph_calls and not moved.compiles


def test_nexfort_means_auto_only_in_compile():
    assert (
        infer_compiler.compile(layers(), backend="nexfort", options={"mode": "O3"})._onediff.latest.settings.engine
        == "auto"
    )
    assert od.compile(layers(), backend="nexfort")._onediff.latest.settings.engine == "inductor"


def test_oneflows_internals_say_that_they_are_left_out():
    with pytest.raises(ImportError, match="remove this import"):
        importlib.import_module("onediff.infer_compiler.backends.oneflow.transform")
