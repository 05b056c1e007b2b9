"""Programs and shell scripts that were written for a release keep working."""

import argparse
import dataclasses
import inspect
import json
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
from releases import each_release, each_released, latents, missing, tiny_model, tiny_pipe

import onediff_sd_webui as od
from helpers import by_graph
from onediff_sd_webui.cli.main import _parser, main


def parameters(function):
    return {
        name: {"kind": each.kind.name, "default": "required" if each.default is each.empty else repr(each.default)}
        for name, each in inspect.signature(function).parameters.items()
    }


def flags(parser):
    """By their spelling, since `dest` is private. A positional argument has only its place."""
    found, places = {}, (f"argument {place}" for place in range(1, 99))
    for action in parser._actions:
        default = str(action.default) if isinstance(action.default, Path) else action.default
        facts = {"default": default, "nargs": action.nargs, "required": action.required}
        facts |= {"choices": action.choices and list(action.choices)}
        found |= dict.fromkeys(action.option_strings or [next(places)], facts)
    return found


def commands():
    (action,) = [each for each in _parser()._actions if isinstance(each, argparse._SubParsersAction)]
    return {name: flags(parser) for name, parser in action.choices.items()}


def stats_fields():
    return {each.name: repr(each.default) for each in dataclasses.fields(od.stats())}


def assert_takes_the_same_calls(function, released):
    today = parameters(function)
    assert not missing(released, today)
    assert [each for each in today if each in released] == list(released)
    # A new parameter may neither shift a positional one nor be required.
    positional = [each for each in released if released[each]["kind"] not in ("KEYWORD_ONLY", "VAR_KEYWORD")]
    assert list(today)[: len(positional)] == positional
    inspect.signature(function).bind(**dict.fromkeys(released))


@each_released("signatures")
def test_a_public_name_takes_the_same_calls(release, item):
    assert item in od.__all__
    assert_takes_the_same_calls(getattr(od, item), release.surface["signatures"][item])


@each_released("compat signatures")
def test_a_name_in_compat_takes_the_same_calls(release, item):
    assert_takes_the_same_calls(pkgutil.resolve_name(item), release.surface["compat signatures"][item])


@each_released("compat classes")
def test_a_class_in_compat_is_still_there(release, item):
    assert isinstance(pkgutil.resolve_name(item), type)


@each_release
def test_options_and_stats_keep_their_fields(release):
    assert not missing(release.surface["Options"], dataclasses.asdict(od.Options()))
    assert not missing(release.surface["stats"], stats_fields())


@each_release
def test_the_same_backends_options_and_parts_are_accepted(release):
    for backend in ("auto", "replay", "native", "inductor", "oneflow", "nexfort"):
        od.restore(od.compile(tiny_model(), backend=backend))
    for level in ("off", "light", "balanced", "strong"):
        od.restore(od.compile(tiny_model(), options=od.Options(step_cache=level)))
    od.restore(od.compile_pipe(tiny_pipe(), ignores=release.surface["ignores"], fuse_qkv_projections=True))
    without_effect = {"mode": "O3", "dynamic": True, "fullgraph": True, "memory_format": "channels_last", "options": {}}
    for options in (without_effect, json.dumps(without_effect), release.surface["Options"]):
        by_graph(od.compile(tiny_model(), backend="replay", options=options), latents())


@pytest.mark.parametrize(
    ("backend", "variable", "word"),
    [("nexfort", "CXX", "inductor"), ("oneflow", "ONEDIFF_ONEFLOW_PYTHON", "no-such-program")],
)
def test_a_variable_names_an_engines_program(backend, variable, word, monkeypatch, tmp_path, caplog):
    """The program is absent, so nothing is built, and the notice shows which engine and which logger are meant."""
    monkeypatch.setenv(variable, str(tmp_path / "no-such-program"))
    by_graph(od.compile(tiny_model(), backend=backend, options={"wait": True}), latents())
    assert any(record.name == "onediff_sd_webui" and word in record.getMessage() for record in caplog.records)
    assert word in od.stats().notices[-1]


def test_variables_choose_the_folders(cache_dir, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME", str(tmp_path))
    for folder in (cache_dir, tmp_path / "onediff-sd-webui"):
        by_graph(od.compile(tiny_model(), backend="replay"), latents())
        assert any(folder.iterdir())
        monkeypatch.delenv("ONEDIFF_CACHE_DIR", raising=False)
    # The release installed OneFlow there, and only the help says so without installing it.
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit):
        main(["install", "--help"])
    assert str(tmp_path / "onediff-sd-webui" / "oneflow") in capsys.readouterr().out


@each_release
def test_commands_keep_their_flags_defaults_and_choices(release):
    assert not missing(release.surface["commands"], commands())


@each_released("command lines")
def test_a_command_line_is_still_accepted(release, item):
    """The short ones catch a new required flag, and the long ones a stricter type."""
    _parser().parse_args(item.split())


def test_the_command_starts_by_its_name_and_as_a_file(cache_dir):
    root = Path(__file__).parents[2]
    (target,) = re.findall(r'^onediff-webui = "(.+)"', (root / "pyproject.toml").read_text(), re.MULTILINE)
    assert pkgutil.resolve_name(target)(["cache", "list"]) == 0
    command = [sys.executable, root / "extensions/onediff_sd_webui/__main__.py", "cache", "list"]
    assert str(cache_dir) in subprocess.check_output(command, text=True)
