"""The text that the panel writes and reads: LoRA tags, infotext and HTML."""

import random
from types import SimpleNamespace

import pytest

from onediff_sd_webui.doctor.checks import Check
from onediff_sd_webui.engines.diagnosis import Finding
from onediff_sd_webui.hosts.webui import infotext, picks
from onediff_sd_webui.hosts.webui.picks import Pick
from onediff_sd_webui.hosts.webui.ui import views

A, B = Pick("A", 0.8), Pick("my (b), v2", -1.0)
MARKUP = '"><img src=x>'


def pasted(prompt, listed, available=("A", B.name), **more):
    params = {"Prompt": prompt, "OneDiff": "replay (partly eager)", "OneDiff LoRAs": listed, **more}
    infotext.prepare_paste(params, available, rows=6)
    return params


def test_pasting_takes_out_exactly_what_was_added():
    pieces, chance = ["fox", " ", "\n", ", ", "#note", "<lora:C:1>", "AND", "(x:1.2)"], random.Random(0)
    for _ in range(300):
        prompt, chosen = (
            "".join(chance.choices(pieces, k=chance.randrange(5))),
            chance.sample([A, B], chance.randint(1, 2)),
        )
        p = SimpleNamespace(prompt=prompt, extra_generation_params={})
        with picks.applied(p, chosen):
            assert all(pick.is_named_in(p.prompt) for pick in chosen)
            params = pasted(p.prompt, p.extra_generation_params[picks.KEY])
        assert (p.prompt, params["Prompt"]) == (prompt, prompt)
        assert [infotext.pasted_pick(params, row) for row in range(3)] == [*chosen, None, None][:3]


def test_a_lora_that_the_prompt_names_keeps_its_strength():
    comments = []
    p = SimpleNamespace(prompt="<lora:A:0.1>", hr_prompt="a fox", extra_generation_params={}, comment=comments.append)
    with picks.applied(p, [A, B]):
        assert (p.prompt, p.hr_prompt) == (f"<lora:A:0.1> {B.tag}", f"a fox {B.tag}")
    assert "'A'" in comments[0]


@pytest.mark.parametrize(
    ("chosen", "engine"), [("as in Settings", "as in Settings"), ("native", "native"), ("gone", "as in Settings")]
)
@pytest.mark.parametrize("script", [{}, {"Script": "X/Y/Z plot"}])
def test_pasting_pins_an_engine_only_if_it_was_chosen_by_name(chosen, engine, script):
    params = pasted(f"a fox {A.tag}", A.tag, **{"OneDiff engine": chosen}, **script)
    assert (infotext.pasted_engine(params), infotext.pasted_on(params)) == (engine, True)
    assert (params.get("Script"), params["Prompt"], infotext.pasted_pick(params, 0)) == (
        script.get("Script"),
        "a fox",
        A,
    )


def test_an_infotext_without_that_key_restores_the_script_and_the_engine():
    params = pasted("a fox", "")
    assert (params["Script"], infotext.pasted_enabled(params), infotext.pasted_engine(params)) == (
        "OneDiff",
        True,
        "replay",
    )
    foreign = {"Prompt": "a fox"}
    infotext.prepare_paste(foreign, [], rows=6)
    assert (foreign, infotext.pasted_enabled(foreign)) == ({"Prompt": "a fox"}, None)


@pytest.mark.parametrize("circumstance", [{"available": []}, {"Script": "X/Y/Z plot"}])
def test_a_pick_that_the_panel_cannot_apply_stays_in_the_prompt(circumstance):
    params = pasted(f"a fox {A.tag}", A.tag, **circumstance)
    assert (params["Prompt"], infotext.pasted_pick(params, 0)) == (f"a fox {A.tag}", None)


@pytest.mark.parametrize(("chosen", "cause"), [([Pick("a:b", 1)], "rename"), ([Pick("A", None)], "no strength")])
def test_bad_picks_name_the_cause(chosen, cause):
    with pytest.raises(ValueError, match=cause):
        picks.check(chosen)


def test_names_are_shown_as_text():
    row = {**dict.fromkeys(("id", "family", "part", "size", "engine", "last_used"), MARKUP), "labels": [MARKUP]}
    row.update(batch=1, bytes=1, whole=True, speedup=None, progress=0.5)
    for page in (
        views.cache_view([row]),
        views.status_view({"compiling": MARKUP, "compiled": [row], "job_notices": [MARKUP], "building": [row]}),
        views.doctor_view([Check(MARKUP, ok, MARKUP, MARKUP) for ok in (True, False)]),
        views.lora_view(
            {"active": [{"name": MARKUP, "strength": 1}], "last_swap_seconds": None, "recompiles": 0},
            [MARKUP + "!"],
            [MARKUP],
        ),
        views.folder_view((MARKUP, MARKUP), []),
        views.status_line(MARKUP),
        views.engines_view(MARKUP, {"toy": Finding(MARKUP, MARKUP)}),
        views.message(MARKUP),
    ):
        assert "<img" not in page
        assert "&quot;&gt;&lt;img src=x&gt;" in page
