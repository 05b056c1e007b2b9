"""The WebUI adapter against a double, so that it is covered where no real WebUI is at hand."""

import gc
import weakref

import pytest
import torch
from fake_webui import FakeWebUI
from fastapi import FastAPI, HTTPException
from fastapi.testclient import TestClient

import onediff_sd_webui as od
from helpers import counting, error


@pytest.fixture
def webui(monkeypatch, tmp_path):
    return FakeWebUI(monkeypatch, tmp_path)


def compare(webui, **job):
    with counting() as moved:
        compiled = webui.generate(True, **job)
    assert error(compiled.latents, webui.generate(False, **job).latents) < 1e-4
    assert (moved.graph_calls, moved.eager_calls) == (3, 0), compiled.comments
    assert compiled.infotext == {"OneDiff": "replay"}
    return compiled.latents, moved


def is_untouched(webui):
    return not any("forward" in vars(module) for module in webui.unet.modules())


def test_off_again_is_as_before(webui):
    before = webui.generate(False)
    compare(webui)
    after = webui.generate(False)
    assert torch.equal(after.latents, before.latents)
    assert (after.infotext, is_untouched(webui)) == ({}, True)


def test_loras_swap_without_a_recording(webui):
    plain, _ = compare(webui)
    for loras in ({"A": 0.3}, {"A": 0.1}, {"A": 0.3, "B": 0.3}):
        latents, moved = compare(webui, loras=loras)
        assert error(latents, plain) > 1e-2
        assert moved.recordings == 0
    assert torch.equal(compare(webui)[0], plain)


def test_a_lora_that_an_eager_job_left_merged_is_taken_out(webui):
    plain, _ = compare(webui)
    webui.generate(False, loras={"A": 0.3})
    assert torch.equal(compare(webui)[0], plain)


def test_how_the_host_chunks_attention_does_not_reach_the_graph(webui):
    compare(webui)
    webui.attention.CHUNKS[0] = 4
    webui.load_checkpoint()
    _, moved = compare(webui)
    assert (moved.recordings, moved.compiles) == (1, 0)


def test_an_option_that_changes_the_computation_is_a_guard(webui):
    compare(webui)
    webui.opts.upcast_attn = True
    assert compare(webui)[1].recordings == 1


def test_a_model_that_arrives_between_steps_is_compiled_and_the_old_one_freed(webui):
    old = weakref.ref(webui.unet)
    with counting() as moved:
        webui.generate(True, before_step=lambda step: step == 1 and webui.load_checkpoint(callback=False))
    assert (moved.graph_calls, moved.compiles) == (3, 1)
    webui.load_checkpoint()
    gc.collect()
    assert old() is None


def test_an_interrupt_leaves_no_patch(webui):
    def interrupt(step):
        if step == 2:
            assert not is_untouched(webui)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        webui.generate(True, before_step=interrupt)
    assert is_untouched(webui)


def test_the_infotext_and_the_comments_report_a_fallback(webui):
    webui.unet.middle_block[0].in_layers.register_forward_hook(lambda *_: None)
    result = webui.generate(True)
    assert result.infotext == {"OneDiff": "replay (partly eager)"}
    (comment,) = result.comments
    assert "hook" in comment
    assert "middle_block.0.in_layers" in comment
    webui.sd_unet.current_unet = object()
    assert webui.generate(True).infotext == {"OneDiff": "eager"}


@pytest.mark.parametrize(("script_args", "graph_calls"), [([], 3), ([{}], 3), ([{"enabled": False}], 0)])
def test_script_args_are_never_another_scripts(script_args, graph_calls, webui):
    with counting() as moved:
        webui.generate(True, script_args)
    assert moved.graph_calls == graph_calls


@pytest.mark.parametrize(
    ("script_args", "message"),
    [
        ([True], "one object"),
        ([{}, {}], "one object"),
        ([{"speed": 11}], "unknown key 'speed'"),
        ([{"enabled": "no"}], "enabled must be true or false"),
        ([{"backend": ["x"]}], "unknown backend"),
    ],
)
def test_bad_script_args_name_the_cause(script_args, message, webui):
    with pytest.raises(HTTPException) as caught:
        webui.generate(True, script_args)
    assert caught.value.status_code == 422
    assert message in caught.value.detail


def test_the_settings_choose_the_folder_and_an_unknown_engine_is_reported(webui, tmp_path):
    compare(webui)
    webui.opts.data.update(onediff_compiler_caches_path=f'"{tmp_path}/mine" ', onediff_compiler_backend="gone")
    (comment,) = webui.generate(True).comments
    assert "'gone'" in comment
    assert len(list((tmp_path / "mine").iterdir())) == 1


@pytest.mark.parametrize(
    ("flags", "auth", "code"),
    [
        ({}, None, 200),
        ({"api": False}, None, 404),
        ({"api": False, "nowebui": True}, None, 200),
        ({"api_auth": "a:b,c:d"}, None, 401),
        ({"api_auth": "a:b,c:d"}, ("a", "d"), 401),
        ({"api_auth": "a:b,c:d"}, ("c", "d"), 200),
    ],
)
def test_status_follows_the_hosts_api_flags(flags, auth, code, webui):
    vars(webui.cmd_opts).update(flags)
    webui.callbacks.fire("app_started", None, app := FastAPI())
    response = TestClient(app).get("/onediff/v1/status", auth=auth)
    assert response.status_code == code
    assert response.json().get("graph_calls") == (od.stats().graph_calls if code == 200 else None)
