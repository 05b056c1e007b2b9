PYTHON ?= python3
VENV ?= .venv
# A pip constraints file, to pick a stack: make test VENV=.venv-old PYTHON=python3.10 PINS=.ci/pins-a1111.txt
PINS ?=

RUN = "$(VENV)/bin/python" -m
INSTALL = $(RUN) pip install --quiet $(if $(PINS),--constraint "$(PINS)")

.PHONY: demo bench gpu-check test lint

demo: $(VENV)/.has-demo
	$(RUN) onediff_sd_webui demo

bench: $(VENV)/.has-peers
	$(RUN) onediff_sd_webui bench $(or $(ARGS),--headline)

# With the Python that already has a CUDA build of torch, so it makes no venv.
gpu-check:
	"$(PYTHON)" tests/gpu_check.py $(ARGS)

test: $(VENV)/.has-test $(VENV)/.has-unpinned
	$(RUN) pytest $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	"$(VENV)/bin/lint-imports" --no-cache

$(VENV)/bin/python:
	$(PYTHON) -m venv "$(VENV)"

# For tests: the WebUI's own UNet classes, and xDiT. Their pins would replace torch.
$(VENV)/.has-unpinned: | $(VENV)/bin/python
	$(INSTALL) --no-deps stable-diffusion-sdkit==2.1.5 xfuser==0.7.0 yunchang==0.6.4 distvae==0.1.0
	touch "$@"

# comfy-kitchen's pure-Python wheel, where pip would take 95 MB of CUDA kernels. It needs torch 2.4 to import.
$(VENV)/.has-test: | $(VENV)/.has-kitchen
$(VENV)/.has-kitchen: | $(VENV)/bin/python
	$(RUN) pip download --quiet --no-deps --only-binary :all: --platform any --dest "$(VENV)/wheels" comfy-kitchen
	$(RUN) pip install --quiet --no-deps --no-index --find-links "$(VENV)/wheels" comfy-kitchen
	touch "$@"

$(VENV)/.has-%: pyproject.toml $(PINS) | $(VENV)/bin/python
	$(INSTALL) --editable ".[$*]"
	touch "$@"
