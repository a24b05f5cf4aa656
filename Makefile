PYTHON ?= python3
ENV ?= CartPole-v1
BIN := .venv/bin

# The tests start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-long test-deploy test-containers test-windows test-spawn lint docs benchmark gpu-wheels gpu-check

train: .venv/.core
	$(BIN)/rollcast train $(ENV) $(ARGS)

test: .venv/.all
	$(BIN)/pytest -n 2 --dist worksteal -m "not long and not deploy and not containers and not wine" $(ARGS)

test-long: .venv/.all
	$(BIN)/pytest -n 2 --dist worksteal -m long $(ARGS)

test-deploy: .venv/.all
	$(BIN)/pytest -n 2 --dist loadfile -m deploy $(ARGS)

test-containers: .venv/.all
	$(BIN)/pytest -m containers $(ARGS)

test-windows: .venv/.all
	.ci/wine -m pytest -p no:cacheprovider @tests/systems/windows.txt $(ARGS)
	$(BIN)/pytest -m wine $(ARGS)

test-spawn: .venv/.all
	.ci/like-macos $(MAKE) test

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 -p rollcast_runtime
	$(BIN)/lint-imports

docs: .venv/.docs
	$(BIN)/python docs/make_site.py
	$(BIN)/zensical build --clean --strict
	@echo "To read and search it at http://127.0.0.1:8000, run: $(BIN)/python -m http.server -b 127.0.0.1 -d build/site"

benchmark: .venv/.all
	$(BIN)/python -m benchmarks.speed $(ARGS)
	$(BIN)/python -m benchmarks.features
	$(BIN)/python -m benchmarks.waiting

# For a GPU machine with no network, which has its own torch: make gpu-wheels PYTHON_VERSION=3.12 HAS=freeze.txt
gpu-wheels: .venv/.core
	$(BIN)/python -m benchmarks.gpu_wheels $(if $(PYTHON_VERSION),--python $(PYTHON_VERSION)) $(if $(HAS),--has $(HAS))

# With those wheels it has an environment of its own, around the machine's torch.
GPU_VENV := $(if $(wildcard wheels),.venv-gpu,.venv)
gpu-check: $(GPU_VENV)/.all
	$(GPU_VENV)/bin/python -m benchmarks.gpu_check $(ARGS)

.venv-gpu/.all: wheels pyproject.toml
	$(PYTHON) -m venv --without-pip .venv-gpu
	$(PYTHON) -c 'import site; print(*site.getsitepackages(), site.getusersitepackages(), sep="\n")' \
		>"$$(echo .venv-gpu/lib/*/site-packages)/the-machines.pth"
	.venv-gpu/bin/python -m pip install --quiet --no-index --no-deps --ignore-installed --no-compile wheels/*.whl
	.venv-gpu/bin/python -m pip install --quiet --no-index --no-deps --no-build-isolation -e .
	touch $@

.venv/.core: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e .
	touch $@

.venv/.docs: .venv/.core
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[docs]'
	touch $@

.venv/.all: .venv/.core
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[atari,mujoco,plot,onnx,pettingzoo,mlflow,wandb,optuna,ray,jax,sb3,minari,tables,serve,c,dev]'
	touch $@
