PYTHON ?= python3
ENV ?= CartPole-v1
BIN := .venv/bin

.PHONY: train test test-long test-deploy lint benchmark

train: .venv/.core
	$(BIN)/rollcast train $(ENV) $(ARGS)

test: .venv/.all
	$(BIN)/pytest -n 2 --dist worksteal -m "not long and not deploy" $(ARGS)

test-long: .venv/.all
	$(BIN)/pytest -n 2 --dist worksteal -m long $(ARGS)

test-deploy: .venv/.all
	$(BIN)/pytest -m deploy $(ARGS)

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.all
	$(BIN)/python -m benchmarks.speed $(ARGS)

.venv/.core: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.all: .venv/.core
	$(BIN)/pip install --quiet -c constraints.txt -e '.[atari,mujoco,plot,onnx,pettingzoo,mlflow,wandb,optuna,ray,sb3,dev]'
	touch $@
