"""The API of a real WebUI: ours, the one that SiliconFlow's clients expect, and Always on."""

import itertools
import subprocess
import sys
import time

import numpy
import pytest
import webuiapi
from PIL import Image
from real_webui import REPOSITORY, python_of

pytestmark = pytest.mark.host
SMALL = {"width": 64, "height": 64}
ORIGINAL = {"script_name": "onediff_diffusion_model", **SMALL}
ROUTES = [("GET", "status"), ("GET", "cache"), ("DELETE", "cache"), ("DELETE", "cache/x"), ("POST", "prebuild")]


def always_on(**argument):
    return {"alwayson_scripts": {"OneDiff Always On": {"args": [argument]}}}


def entries(webui):
    return webui.client.get("/onediff/v1/cache").raise_for_status().json()["entries"]


def prebuild(webui, **order):
    response = webui.client.post("/onediff/v1/prebuild", json=order)
    assert (response.status_code, response.json()["ready"]) == (202, False)
    deadline = time.monotonic() + 300
    while not (status := webui.status())["ready"]:
        assert time.monotonic() < deadline
        assert status["prebuild"]["errors"] == []
        time.sleep(0.2)
    return status


def grid(webui, axis, values):
    info = webui.client.get("/sdapi/v1/script-info").json()
    script = next(each for each in info if each["name"] == "x/y/z plot" and not each["is_img2img"])
    axes = [script["args"][0]["choices"].index(axis), values, [], 0, "", [], 0, "", []]
    options = [False, True, False, False, False, False, False, 0, True]  # with lone images; values as text
    return {"script_name": "x/y/z plot", "script_args": axes + options, **SMALL}


def test_script_args(webui):
    assert webui.compiled(script_args=[{"backend": "replay"}], **SMALL).calls == (5, 0)
    webui.eager(script_name="OneDiff", script_args=[{"enabled": False}], **SMALL)


@pytest.mark.parametrize(
    ("job", "field"),
    [
        ({"script_name": "OneDiff", "script_args": [{"backend": "tensorrt"}]}, "unknown backend 'tensorrt'"),
        ({"script_name": "OneDiff", "script_args": [True]}, "script_args"),
        (always_on(enabled="yes"), "enabled"),
        (always_on(step_cache="fast"), "step_cache must be one of off, light"),
        ({"script_name": "OneDiff", "script_args": [{"int8": 1}]}, "int8 must be"),
        (always_on(speed=11), "'speed'"),
        ({**ORIGINAL, "script_args": [False, None, ["x"]]}, "script_args[2]"),
    ],
)
def test_a_bad_argument_is_a_422_that_names_it(job, field, webui):
    response = webui.post(**job)
    assert (response.status_code, field in response.text) == (422, True), response.text


def test_always_on_by_setting_by_override_and_by_argument(webui):
    eager = webui.eager(**SMALL)
    for job in ({"settings": {"onediff_always_on": True}}, always_on(), always_on(backend="replay")):
        webui.generate(**job, **SMALL).assert_same_as(eager)
        webui.eager(**SMALL)
    with webui.setting(onediff_always_on=True):
        webui.generate(**SMALL).assert_same_as(eager)
        webui.eager(**SMALL, **always_on(enabled=False))
        webui.eager(**SMALL, settings={"onediff_always_on": False})


@pytest.mark.parametrize("way", [{"settings": {"onediff_always_on": True}}, always_on()])
def test_another_dropdown_script_is_compiled(way, webui):
    job = grid(webui, "CFG Scale", "3, 6")
    compiled, eager = webui.generate(**job, **way), webui.eager(**job)
    assert (compiled.calls, len(compiled.images)) == ((10, 0), 3)
    assert compiled.pixel_error(eager) <= 2
    assert compiled.latent_error(eager) < 1e-4


def test_the_grids_axis_for_the_engine(webui):
    picture = webui.generate(**grid(webui, "[OneDiff] Engine", "off, replay"))
    _, off, replay = picture.images
    assert picture.calls == (5, 0)
    assert numpy.abs(off - replay).max() <= 2
    refused = webui.post(**grid(webui, "[OneDiff] Engine", "off, turbo"))
    assert (refused.status_code, "'turbo'" in refused.text) == (422, True)


@pytest.mark.parametrize("mode", ["txt2img", "img2img"])
def test_clients_of_the_original_extension(mode, webui):
    eager = webui.eager(mode, **SMALL)
    for arguments in ({}, {"script_args": [False]}, {"script_args": [False, "None", "", False]}):
        picture = webui.generate(mode, **ORIGINAL, **arguments)
        picture.assert_same_as(eager)
        assert picture.comments == ""
    quantised = webui.generate(mode, **ORIGINAL, script_args=[{"0": True}])
    quantised.assert_same_as(eager)
    assert "int8 is off because no layer suits it" in quantised.comments
    assert webui.generate(mode, **ORIGINAL, script_args=[False, None, "", True]).counted["recordings"] >= 2


def test_a_saved_name_is_only_a_label(webui):
    name, folder = "../../<b>mine</b>", webui.data / "deep/down/graphs"
    with webui.setting(onediff_compiler_caches_path=str(folder)):
        webui.generate(**ORIGINAL, script_args=[False, None, name])
        assert [entry["labels"] for entry in entries(webui)] == [[name], [name]]
        assert {path.parent for path in (webui.data / "deep").rglob("*") if path.is_file()} == {folder}
        other = {"checkpoint": "sdxl.safetensors", **SMALL}
        loaded = webui.generate(script_name=ORIGINAL["script_name"], script_args=[False, name], **other)
        loaded.assert_same_as(webui.eager(**other))
        assert loaded.comments == ""
        assert "no graphs were saved as 'nothing'" in webui.generate(**ORIGINAL, script_args=[0, "nothing"]).comments


def test_listing_deleting_and_clearing_the_cache(webui):
    folder = webui.data / "listed"
    with webui.setting(onediff_compiler_caches_path=str(folder)):
        webui.compiled(width=64, height=128, batch_size=2)
        (folder / "notes.txt").write_text("mine")
        listed = {entry["part"]: entry for entry in entries(webui)}
        assert [listed["UNet"][key] for key in ("family", "size", "batch", "engine")] == ["SD1", "64x128", 2, "replay"]
        assert webui.client.delete(f"/onediff/v1/cache/{listed['UNet']['id']}").json() == {"deleted": 1}
        for unknown in ("", "x", "..%2Fconfig.json"):
            assert webui.client.delete(f"/onediff/v1/cache/{unknown}").status_code == 404
        assert [entry["part"] for entry in entries(webui)] == ["VAE decoder"]
        assert webui.compiled(width=64, height=128, batch_size=2).counted["compiles"] == 1
        assert webui.client.delete("/onediff/v1/cache").json() == {"deleted": 2}
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_after_a_prebuild_customers_record_nothing(webui):
    webui.eager(**SMALL)
    status = prebuild(webui, sizes=["72x64", "64x80"], batch_sizes=[1, 2], img2img=True)
    assert all(row["speedup"] for row in status["compiled"] if (row["part"], row["size"]) == ("UNet", "72x64"))
    assert status["prebuild"] == {"done": 4, "total": 4, "errors": []}
    sizes = [{"width": 72, "height": 64}, {"width": 64, "height": 80}]
    for size, batch, mode in itertools.product(sizes, (1, 2), ("txt2img", "img2img")):
        picture = webui.compiled(mode, batch_size=batch, **size)
        assert (picture.engine, picture.counted["recordings"]) == ("replay", 0)
    refused = webui.client.post("/onediff/v1/prebuild", json={"sizes": ["65x64"]})
    assert (refused.status_code, "sizes" in refused.text) == (422, True)


def test_the_examples(webui, tmp_path):
    options = ["a lighthouse", "--url", webui.url, "--size", "64", "--steps", "4"]
    for script, *arguments in (["txt2img"], ["img2img", "txt2img.png"]):
        command = [sys.executable, REPOSITORY / f"examples/{script}.py", *arguments, *options]
        assert "made by replay" in subprocess.check_output(command, cwd=tmp_path, text=True)
        assert Image.open(tmp_path / f"{script}.png").size == (64, 64)


def test_the_webuiapi_client(webui):
    client, job = webuiapi.WebUIApi(baseurl=f"{webui.url}/sdapi/v1"), {"steps": 4, "script_name": "OneDiff", **SMALL}
    first = client.txt2img(prompt="a lighthouse", **job)
    second = client.img2img(images=[first.image], **{**job, "script_name": "onediff_diffusion_model"})
    assert [each.info["extra_generation_params"]["OneDiff"] for each in (first, second)] == ["replay", "replay"]


def test_the_webuis_own_tests_pass_with_always_on(webui):
    files = ["test/test_txt2img.py", "test/test_img2img.py"]
    command = [python_of(webui.folder), "-m", "pytest", "-p", "no:cacheprovider", "--base-url", webui.url, *files]
    if subprocess.run([command[0], "-c", "import pytest_base_url"], capture_output=True).returncode:
        pytest.skip("the WebUI's Python lacks its requirements-test.txt")
    before = webui.status()
    with webui.setting(onediff_always_on=True):
        result = subprocess.run(command, cwd=webui.folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert webui.status()["graph_calls"] - before["graph_calls"] >= 16 * 4
    assert webui.status()["eager_calls"] == before["eager_calls"]


def test_the_routes_with_nowebui_obey_api_auth(launch):
    with launch("--nowebui", "--api-auth", "user:secret", host="any") as webui:
        for (method, route), auth in itertools.product(ROUTES, (None, ("user", "wrong"))):
            assert webui.client.request(method, f"/onediff/v1/{route}", auth=auth).status_code == 401
        webui.client.auth = ("user", "secret")
        assert prebuild(webui, sizes=["64x64"])["graph_calls"] == 4
        assert len(entries(webui)) == 2
        assert webui.generate(**grid(webui, "[OneDiff] Engine", "replay")).counted["graph_calls"] > 0


def test_the_routes_do_not_exist_without_an_api(launch):
    with launch("--hide-ui-dir-config", host="any") as webui:
        for method, route in ROUTES:
            assert webui.client.request(method, f"/onediff/v1/{route}").status_code in (404, 405)
        assert "txt2img_onediff_panel" in webui.client.get("/config").text
