"""API clients, saved settings and infotexts of each release keep working."""

import json
import time
from types import SimpleNamespace

import gradio
import pytest
import torch
from releases import SMALL, each_release, missing, tiny_webui

from helpers import counting

REPLAY = {"OneDiff": "replay"}


@pytest.fixture
def webui(monkeypatch, tmp_path):
    return tiny_webui(monkeypatch, tmp_path)


def panel(webui):
    with gradio.Blocks():
        return webui.scripts["OneDiff"].ui(False)


def controls(webui):
    def facts(control):
        found = {name: getattr(control, name, None) for name in ("label", "value", "minimum", "maximum")}
        choices = [each if isinstance(each, str) else each[1] for each in getattr(control, "choices", [])]
        saved = not getattr(control, "do_not_save_to_config", False)
        return {key: value for key, value in found.items() if value is not None} | {"choices": choices, "saved": saved}

    return [facts(control) for control in panel(webui)]


def axes(webui):
    def option(label, *_args, choices, **_kwargs):
        return SimpleNamespace(label=label, choices=choices)

    grid = SimpleNamespace(axis_options=[], AxisOption=option)
    webui.modules.scripts.scripts_data.append(SimpleNamespace(path="xyz_grid.py", module=grid))
    webui.modules.scripts.AlwaysVisible = object()
    webui.scripts["AlwaysOn"].show(False)
    return {axis.label: {"choices": axis.choices()} for axis in grid.axis_options}


def pasted(webui, infotext):
    params = dict(infotext)
    webui.callbacks.fire("infotext_pasted", "", params)
    in_order = panel(webui)
    readers = [dict(webui.scripts["OneDiff"].infotext_fields).get(control) for control in in_order]
    values = [read(params) if callable(read) else params.get(read) for read in readers]
    by_place = {str(place): repr(value) for place, value in enumerate(values)}
    return {"Script": params.get("Script"), "Prompt": params["Prompt"], "controls": by_place}


def shape(value):
    """A reply's keys, and those of the first object in each list."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return {"[0]": shape(value[0])}
    return {key: shape(each) for key, each in value.items()} if isinstance(value, dict) else None


def replies(webui):
    api, found = webui.api(), {}

    def ask(method, route, body=None, **parts):
        response = api.request(method, route.format(**parts), json=body)
        found[f"{method} {route}"] = {"code": response.status_code, "keys": shape(response.json())}
        return response.json()

    order = {"sizes": ["64x64"], "batch_sizes": [1], "img2img": False, "prompt": "a", "negative_prompt": "b"}
    ask("POST", "prebuild", order)
    deadline = time.monotonic() + 60
    while not (status := api.get("status").json())["ready"]:
        assert time.monotonic() < deadline and not status["prebuild"]["errors"]
        time.sleep(0.02)
    webui.generate("OneDiff", prompt="<lora:A:0.5>", **SMALL)
    ask("GET", "status")
    ask("DELETE", "cache/{id}", id=ask("GET", "cache")["entries"][0]["id"])
    ask("DELETE", "cache/unknown")
    ask("DELETE", "cache")
    return found


@each_release
def test_routes_keep_their_methods_and_keys(release, webui):
    assert not missing(release.surface["replies"], replies(webui))


@each_release
def test_scripts_and_axes_keep_their_names(release, webui):
    assert not missing(release.surface["titles"], {name: script.title() for name, script in webui.scripts.items()})
    assert not missing(release.surface["axes"], axes(webui))


@each_release
def test_controls_keep_their_order_labels_and_defaults(release, webui):
    """ui-config.json stores them by label, and gradio's clients send them by position."""
    assert not missing(dict(enumerate(release.surface["controls"])), dict(enumerate(controls(webui))))


def test_the_panels_values_give_the_same_infotext(webui):
    values = [control.value for control in panel(webui)]
    values[:6] = [True, "replay", "A", 0.3, "B", 1]
    infotext = webui.generate("OneDiff", values, is_api=False, **SMALL).infotext
    assert not missing(REPLAY | {"OneDiff LoRAs": "<lora:A:0.3> <lora:B:1>"}, infotext)


@pytest.mark.parametrize("form", ["script_args", "always_on"])
def test_both_forms_take_the_same_object(form, webui):
    def generate(**given):
        arguments = {"script": "OneDiff", "script_args": [given]} if form == "script_args" else {"always_on": given}
        return webui.generate(**arguments, **SMALL)

    assert not missing(REPLAY, generate().infotext)
    exact = generate(enabled=True, backend="replay", wait=True, step_cache="off", int8=False).infotext
    assert exact["OneDiff"] == "replay" and not {"OneDiff step cache", "OneDiff int8"} & set(exact)
    for backend in ("auto", "native", "inductor", "oneflow", "nexfort"):
        assert "OneDiff" not in generate(enabled=False, backend=backend).infotext
    for level in ("light", "balanced", "strong"):
        assert "OneDiff" in generate(step_cache=level).infotext
    assert asked_for_int8(generate(int8=True))


@pytest.mark.parametrize("form", ["script_args", "always_on"])
def test_both_forms_take_fast_math(form, webui):
    given = {"fast_math": True}
    arguments = {"script": "OneDiff", "script_args": [given]} if form == "script_args" else {"always_on": given}
    result = webui.generate(**arguments, **SMALL)
    assert result.infotext.get("OneDiff fast math") is True or any("fast math" in each for each in result.comments)


def asked_for_int8(result):
    """It runs only on a device where it is faster, and says so elsewhere."""
    return result.infotext.get("OneDiff int8") is True or any("int8" in each for each in result.comments)


def test_positional_arguments_keep_their_places(webui):
    def generate(*arguments):
        return webui.generate("Positional", arguments, **SMALL)

    for count in range(6):
        result = generate(*[False, "None", "", False, "surplus"][:count])
        assert (result.infotext["OneDiff"], result.comments, asked_for_int8(result)) == ("replay", [], False)
    assert "never saved" in generate(False, "never saved").comments[0]
    generate(False, None, "mine")
    assert {tuple(entry["labels"]) for entry in webui.api().get("cache").json()["entries"]} == {("mine",)}
    with counting() as moved:
        generate(False, None, "", True)
    assert moved.recordings
    assert asked_for_int8(generate(True))


def test_an_infotext_names_the_step_cache(webui):
    def second_pass():
        """The double's own three steps are too few to cache one."""
        x, text = torch.randn(2, 4, 8, 8), torch.randn(2, 77, 48)
        for step in range(20):
            webui.announce_step(x, step, 20)
            x = x - 0.02 * webui.unet(x, torch.full((2,), 950.0 - 45 * step), context=text)
            webui.callbacks.fire("cfg_after_cfg", SimpleNamespace())

    webui.load_checkpoint()  # the tiny model has no deep layers
    result = webui.generate("OneDiff", [{"step_cache": "strong"}], afterwards=second_pass, **SMALL)
    assert result.infotext["OneDiff step cache"] == "strong"


def test_an_infotext_says_what_ran_eagerly(webui):
    webui.unet[0].register_forward_hook(lambda *_: None)
    assert webui.generate("OneDiff", **SMALL).infotext["OneDiff"] == "replay (partly eager)"
    webui.sd_unet.current_unet = object()
    assert webui.generate("OneDiff", **SMALL).infotext["OneDiff"] == "eager"


@each_release
def test_an_infotext_pastes_to_the_same_values(release, webui):
    for case, released in release.surface["pastes"].items():
        assert not missing(released["pasted"], pasted(webui, released["infotext"]), case)


@each_release
def test_settings_keep_their_defaults_and_a_saved_config_applies(release, webui, tmp_path, monkeypatch):
    assert not missing(release.surface["settings"], webui.opts.data)
    monkeypatch.chdir(tmp_path)  # its folder is relative
    monkeypatch.setenv("CXX", str(tmp_path / "no-such-program"))  # its engine then gives a notice, not a long build
    webui.opts.data.update(json.loads((release.folder / "config.json").read_text()))
    result = webui.generate(**SMALL)
    assert result.infotext["OneDiff"] == "replay" and "inductor" in result.comments[0]
    assert len(list((tmp_path / "my graphs").glob("*.odgraph"))) >= 2  # a limit of 0 is none


def test_a_caller_may_give_only_the_controls_of_release_441350e(webui):
    from onediff_sd_webui.hosts.webui.ui.panel import read_controls

    request, picks = read_controls([True, "replay", "A", 0.3, *["None", 1] * 5, "light", True])
    assert (request.modes, picks) == ({"step_cache": "light", "int8": True}, [("A", 0.3)])
