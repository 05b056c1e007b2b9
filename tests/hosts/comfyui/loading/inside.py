"""Runs functions inside a ComfyUI that has our nodes and no server, in that ComfyUI's own Python."""

import importlib
import importlib.util
import json
import logging
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from unittest.mock import MagicMock

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parents[3]
PACK = "onediff_pack"
ON_A_GPU = bool(os.environ.get("ONEDIFF_TEST_COMFYUI_GPU"))  # then with the real comfy-aimdo


class Inside:
    """`inside("cases.compare", ...)` calls that function there. Arguments and results pass as JSON."""

    def __init__(self, python, folder):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([python, "-B", __file__, str(folder)], **pipes)

    @classmethod
    def of(cls, folder):
        """A real ComfyUI. Without a `venv` in its folder, it runs in this Python."""
        pythons = (folder / "venv" / each for each in ("bin/python", "Scripts/python.exe"))
        return cls(next(filter(Path.exists, pythons), sys.executable), folder)

    def __call__(self, function, *args, **kwargs):
        print(json.dumps([function, args, kwargs]), file=self._process.stdin, flush=True)
        failure, result = json.loads(self._process.stdout.readline() or '["the process has ended", null]')
        if failure:
            raise RuntimeError(failure)
        return result

    def close(self):
        self._process.communicate()


def boot(folder, data):
    """Imports ComfyUI as its `main.py` does, and then this repository as a pack of nodes."""
    sys.path[:] = [str(folder), *sys.path, str(REPOSITORY / "tests")]
    os.environ["ONEDIFF_CACHE_DIR"] = str(Path(data, "graphs"))
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or torch's profiler logs each start
    sys.argv[1:] = ["--use-pytorch-cross-attention", "--base-directory", str(data), *["--cpu"] * (not ON_A_GPU)]
    importlib.import_module("comfy.options").enable_args_parsing()
    if ON_A_GPU:
        (aimdo := importlib.import_module("comfy_aimdo.control")).init()
    manager = importlib.import_module("comfy.model_management")
    if ON_A_GPU:
        assert aimdo.init_devices([(manager.get_torch_device().index, 0)])
    manager.args.disable_pinned_memory = not ON_A_GPU
    logging.getLogger().setLevel(logging.ERROR)
    server = MagicMock(client_id="client", last_prompt_id=None, prompt_queue=None, sockets_metadata={})
    sys.modules["server"] = MagicMock(**{"PromptServer.instance": server})
    spec = importlib.util.spec_from_file_location(PACK, REPOSITORY / "__init__.py", submodule_search_locations=[])
    sys.modules[PACK] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[PACK])


def serve(folder):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # ComfyUI prints too
    with tempfile.TemporaryDirectory() as data:
        boot(folder, data)
        for line in sys.stdin:
            name, args, kwargs = json.loads(line)
            module, function = name.split(".")
            try:
                with sys.modules["torch"].inference_mode():  # as ComfyUI runs every node
                    answer = json.dumps([None, getattr(importlib.import_module(module), function)(*args, **kwargs)])
            except Exception:
                answer = json.dumps([traceback.format_exc(), None])
            print(answer, file=answers, flush=True)


if __name__ == "__main__":
    serve(Path(sys.argv[1]).resolve())
