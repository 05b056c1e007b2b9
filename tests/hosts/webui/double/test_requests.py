"""What API callers and the panel's controls ask for, against the double."""

import importlib
import json
import time

import pytest
import torch
from fake_webui import written
from fastapi import HTTPException

import onediff_sd_webui as od
from helpers import counting, graph_entries
from onediff_sd_webui import passes

SMALL = {"width": 64, "height": 64}


@pytest.mark.parametrize(
    ("job", "graph_calls"),
    [
        ({}, 0),
        ({"script": "OneDiff"}, 4),
        ({"script": "OneDiff", "script_args": [{}]}, 4),
        ({"script": "OneDiff", "script_args": [{"enabled": False}], "always_on": {}}, 0),
        ({"always_on": {}}, 4),
        ({"always_on": {"enabled": False}}, 0),
        *(({"script": "Positional", "script_args": [False, "None", "", False][:count]}, 4) for count in range(5)),
    ],
)
def test_arguments_are_never_another_scripts(job, graph_calls, webui):
    with counting() as moved:
        result = webui.generate(**job, **SMALL)
    assert (moved.graph_calls, result.comments) == (graph_calls, [])


@pytest.mark.parametrize(
    ("script", "script_args", "message"),
    [
        ("OneDiff", [True], "one object"),
        ("OneDiff", [{}, {}], "one object"),
        ("OneDiff", [{"speed": 11}], "unknown key 'speed'"),
        ("OneDiff", [{"enabled": "no"}], "enabled must be true or false"),
        ("OneDiff", [{"backend": ["x"]}], "unknown backend"),
        ("OneDiff", [{"wait": 1}], "wait must be true or false"),
        ("OneDiff", [{"preset": "turbo"}], "preset must be one of same, faster, fastest, not 'turbo'"),
        ("OneDiff", [{"preset": ["faster"]}], "preset must be one of"),
        ("Positional", [False, 7], "script_args[1]"),
        ("Positional", [False, None, "x" * 256], "script_args[2]"),
    ],
)
def test_bad_script_args_name_the_cause(script, script_args, message, webui):
    with pytest.raises(HTTPException) as caught:
        webui.generate(script, script_args)
    assert caught.value.status_code == 422
    assert message in caught.value.detail


def test_the_settings_choose_the_folder_and_an_unknown_engine_is_reported(webui, tmp_path):
    webui.generate("OneDiff", **SMALL)
    webui.opts.data.update(onediff_compiler_caches_path=f'"{tmp_path}/mine" ', onediff_compiler_backend="gone")
    (comment,) = webui.generate("OneDiff", **SMALL).comments
    assert "'gone'" in comment
    assert len(graph_entries(tmp_path / "mine")) == 2


def test_saving_the_folder_changes_nothing_unless_it_can_be_used(webui, tmp_path):
    settings = importlib.import_module("onediff_sd_webui.hosts.webui.settings")
    settings.save_folder(f" {tmp_path}/mine ")
    for bad in ("config.json", "config.json/below", "nul\0byte", "half\ud800"):
        with pytest.raises(ValueError, match=r"is a file|null|surrogate"):
            settings.save_folder(f"{tmp_path}/{bad}")
    webui.cmd_opts.hide_ui_dir_config = True
    with pytest.raises(ValueError, match="--hide-ui-dir-config"):
        settings.save_folder(str(tmp_path))
    assert settings.folder() == tmp_path / "mine"
    assert json.loads((tmp_path / "config.json").read_text())[settings.CACHE_FOLDER] == f"{tmp_path}/mine"


def test_the_infotext_names_only_the_modes_that_ran(webui):
    exact = webui.generate("OneDiff", **SMALL)
    fast = webui.generate("OneDiff", [{"step_cache": "light", "int8": True}], **SMALL)
    assert fast.infotext == {**exact.infotext, "OneDiff step cache": "light"}
    assert not torch.equal(fast.image, exact.image) and "int8 is off because" in fast.comments[0]
    assert torch.equal(webui.generate("OneDiff", **SMALL).image, exact.image)


def test_a_mode_that_does_nothing_says_so_also_where_only_blocks_are_compiled(webui, monkeypatch):
    monkeypatch.setattr(webui.session.parts, "_takes_whole", lambda _: False)
    assert webui.generate("OneDiff", [{"int8": True}], **SMALL).comments == [
        "OneDiff: int8 is off because no layer suits it"
    ]


def pasted(webui, infotext):
    return [read(infotext) for _, read in webui.scripts["OneDiff"].infotext_fields]


def test_a_preset_is_asked_for_by_name_and_comes_back_with_a_paste(webui):
    faster = webui.generate("OneDiff", [{"preset": "faster"}], **SMALL)
    assert (faster.infotext["OneDiff preset"], faster.infotext["OneDiff step cache"]) == ("faster", "balanced")
    controls = pasted(webui, faster.infotext)
    assert controls[-4:] == ["balanced", False, False, "faster"]
    again = webui.generate("OneDiff", controls, is_api=False, **SMALL)
    assert torch.equal(again.image, faster.image) and again.infotext == faster.infotext
    changed = webui.generate("OneDiff", [*controls[:-4], "light", False, False, "faster"], is_api=False, **SMALL)
    assert "OneDiff preset" not in changed.infotext and changed.infotext["OneDiff step cache"] == "light"


@pytest.mark.parametrize(
    ("written", "controls"),
    [
        ({"step cache": "strong", "fast math": "True"}, ["strong", False, True, "same"]),  # Fastest in 032e706
        ({"step cache": "balanced"}, ["balanced", False, False, "same"]),
        ({"preset": "faster", "int8": "True"}, ["balanced", False, False, "faster"]),
        ({"preset": "fastest"}, ["strong", True, True, "fastest"]),
        ({"preset": "faster", "step cache": "light"}, ["light", False, False, "same"]),
        ({"preset": "of a later release", "int8": "True"}, ["off", True, False, "same"]),
    ],
)
def test_a_paste_turns_on_no_more_than_the_infotext_names(webui, written, controls):
    assert pasted(webui, {f"OneDiff {key}": value for key, value in written.items()})[-4:] == controls


def test_the_infotext_does_not_name_the_step_cache_where_no_step_was_cached(webui):
    def change_a_weight(_step):
        webui.unet.out[0].bias.add_(0)

    picture = webui.generate("OneDiff", [{"step_cache": "light"}], before_step=change_a_weight, **SMALL)
    assert picture.infotext == written("replay")


def test_picked_loras_give_what_their_tags_give(webui):
    api = webui.api()
    typed = webui.generate("OneDiff", prompt="<lora:A:0.3> <lora:B:0.1>", **SMALL)
    webui.generate("OneDiff", **SMALL)
    controls = [True, "replay", "A", 0.3, "None", 1, "B", 0.1, *["None", 1] * 3, "off", False, False]
    picked = webui.generate("OneDiff", controls, is_api=False, **SMALL)
    assert torch.equal(picked.image, typed.image)
    assert picked.infotext["OneDiff LoRAs"] == "<lora:A:0.3> <lora:B:0.1>"
    loras = api.get("status").json()["loras"]
    assert (loras["active"], loras["recompiles"]) == (
        [{"name": "A", "strength": 0.3}, {"name": "B", "strength": 0.1}],
        0,
    )
    assert loras["last_swap_seconds"] > 0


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
def test_the_routes_follow_the_hosts_api_flags(flags, auth, code, webui):
    vars(webui.cmd_opts).update(flags)
    response = webui.api().get("status", auth=auth)
    assert response.status_code == code
    assert response.json().get("graph_calls") == (od.stats().graph_calls if code == 200 else None)


def test_status_names_what_is_compiling(webui, monkeypatch):
    api, seen, rewrite = webui.api(), [], passes.rewrite

    def look_and_rewrite(graph, **how):
        seen.append(api.get("status").json())
        rewrite(graph, **how)

    monkeypatch.setattr(passes, "rewrite", look_and_rewrite)
    webui.generate("OneDiff", **SMALL)
    seen.append(api.get("status").json())
    assert [(each["compiling"], len(each["compiled"])) for each in seen] == [("UNet", 0), ("VAE decoder", 1), (None, 2)]


def test_a_deleted_graph_is_written_again(webui):
    api = webui.api()
    webui.generate("Positional", [False, None, "mine"], **SMALL)
    (unet,) = [entry for entry in api.get("cache").json()["entries"] if entry["part"] == "UNet"]
    assert (unet["family"], unet["size"], unet["labels"]) == ("SD1", "64x64", ["mine"])
    assert api.delete(f"cache/{unet['id']}").json() == {"deleted": 1}
    assert api.delete(f"cache/{unet['id']}").status_code == 404
    webui.generate("OneDiff", **SMALL)
    assert api.delete("cache").json() == {"deleted": 2}


def finished_prebuild(api, total):
    deadline = time.monotonic() + 120
    while (status := api.get("status").json())["prebuild"]["done"] < total or not (
        status["ready"] or status["prebuild"]["errors"]
    ):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return status


def test_a_prebuild_waits_for_the_queue_and_status_does_not(webui):
    api, order = webui.api(), {"sizes": ["64x64", "128x64"]}
    with webui.modules.call_queue.queue_lock:
        assert api.post("prebuild", json=order).status_code == 202
        assert api.post("prebuild", json=order).status_code == 409
        assert api.get("status").json()["ready"] is False
    assert finished_prebuild(api, 2)["ready"]
    with counting() as moved:
        webui.generate("OneDiff", width=128, height=64)
    assert (moved.graph_calls, moved.recordings) == (4, 0)


def test_a_prebuild_waits_for_the_model_that_loads_at_start_up(webui):
    api = webui.api()
    webui.modules.shared.is_loading = True
    api.post("prebuild", json={"sizes": ["64x64"]})
    assert finished_prebuild(api, 1)["ready"]


def test_a_prebuild_that_runs_no_graph_is_not_ready(webui):
    api = webui.api()
    webui.sd_unet.current_unet = object()
    api.post("prebuild", json={"sizes": ["64x64"]})
    status = finished_prebuild(api, 1)
    assert (status["ready"], "SD Unet" in status["prebuild"]["errors"][0]) == (False, True)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ([], "body"),
        ({}, "sizes"),
        *(({"sizes": [size]}, "sizes") for size in (512, "512", "65x64", "8x8", "8192x64", "64x64\n")),
        *(({"sizes": ["64x64"], "batch_sizes": value}, "batch_sizes") for value in (1, [], [0], [True], [1.5])),
        ({"sizes": ["64x64"], "batch_sizes": list(range(1, 40))}, "combinations"),
        ({"sizes": ["64x64"], "img2img": 1}, "img2img"),
        ({"sizes": ["64x64"], "prompt": None}, "prompt"),
        ({"size": ["64x64"]}, "'size'"),
    ],
)
def test_a_bad_prebuild_names_the_field(body, field, webui):
    response = webui.api().post("prebuild", json=body)
    assert (response.status_code, field in response.json()["detail"]) == (422, True)
