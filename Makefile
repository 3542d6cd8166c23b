# `make` lists the targets. It installs into .venv, or uses the conda environment made from
# environment.yml when that is active.

.DEFAULT_GOAL := help
.PHONY: help install train eval study report bench bench-scale lint test test-slow test-studies \
	test-cluster test-lowest test-slurm test-gpu soak docs

PYTHON ?= python3
VENV := $(or $(and $(wildcard $(CONDA_PREFIX)/bin/lightning-freq),$(CONDA_PREFIX)),.venv)
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
DEVELOPING := $(VENV)/.installed-dev
LOWEST := $(VENV)/lowest

# Values are taken as typed, so that a path may hold spaces, quotes and `$`.
unexport BAND CONF DATA MODEL NAME FOLDER DEVICES NODES CIFAR ARGS
MAKEOVERRIDES :=
quoted = '$(subst ','\'',$(value $1))'
given = $(if $(value $1),$2$(call quoted,$1))
SETTINGS = $(call given,CONF,--config=) $(call given,DATA,data.path=) $(call given,MODEL,model.name=) \
	$(call given,DEVICES,trainer.devices=) $(call given,NODES,trainer.num_nodes=)
CIFAR_MODELS = $(call quoted,CIFAR)/cifar10-models
CIFAR_IMAGES = $(call quoted,CIFAR)/cifar10-test
RUN := exec $(BIN)/python -m lightning_freq
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-13s %s\n", $$1, $$2}' Makefile
	@echo
	@echo '  train, eval and study take CONF=preset DATA=folder MODEL=name DEVICES=8 NODES=2'
	@echo '  and ARGS="key=value ...". NODES needs MASTER_ADDR=host and NODE_RANK=n.'

install: $(INSTALLED) ## Install the package

train: $(INSTALLED) ## Retrain on a band: BAND=lp65
	@$(RUN) train $(SETTINGS) $(call given,BAND,band=) $(value ARGS)

eval: $(INSTALLED) ## Evaluate a model or a run folder: MODEL=resnet18.a1_in1k DATA=folder BAND=lp30,hp30
	@$(RUN) eval $(SETTINGS) $(call given,BAND,eval.bands=) $(value ARGS)

study: $(INSTALLED) ## Run and draw a study: NAME=band-retraining
	@$(RUN) study $(call given,NAME) $(SETTINGS) $(call given,BAND,study.bands=) $(value ARGS)

report: $(INSTALLED) ## Redraw a report: FOLDER=runs
	@$(RUN) report $(or $(call given,FOLDER),runs) $(value ARGS)

bench: $(DEVELOPING) ## Time us beside the usual code and an expert's: DATA=folder CIFAR=folder
	@$(BIN)/python -m benchmarks $(call given,DATA,--data=) $(value ARGS)
ifeq ($(value CIFAR),)
	@echo 'Skipped the comparisons on CIFAR-10: they need CIFAR=folder (see docs/benchmarks.md).'
else
	@$(BIN)/python -m benchmarks.shortcuts data.path=$(CIFAR_IMAGES) eval.limit=2000 \
		model.name=$(CIFAR_MODELS)/nets.py:resnet20 model.checkpoint=$(CIFAR_MODELS)/resnet20-12fca82f.th \
		model.mean=0.485,0.456,0.406 model.std=0.229,0.224,0.225
	@$(BIN)/python -m benchmarks.robustness --models=$(CIFAR_MODELS) --data=$(CIFAR_IMAGES)
	@$(BIN)/python -m benchmarks.distances --models=$(CIFAR_MODELS) --data=$(CIFAR_IMAGES)
endif

bench-scale: $(INSTALLED) ## Time start-up and evaluation on ten times the files
	@$(BIN)/python -m benchmarks.scale $(value ARGS)

lint: $(DEVELOPING) ## Run ruff, mypy and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: $(DEVELOPING) ## Run the tests
	$(PYTEST) -n 2 --dist worksteal $(value ARGS)

test-slow: $(DEVELOPING) ## Run the slow tests: the demo, real images, signals, two processes, the wheel
	$(PYTEST) -n 2 --dist worksteal -m slow $(value ARGS)

test-cluster: $(DEVELOPING) ## Run the tests of two nodes, dying peers, parallel studies and sweeps
	$(PYTEST) -n 2 --dist worksteal -m cluster $(value ARGS)

test-studies: $(DEVELOPING) ## Run each study on the demo
	$(PYTEST) -n 2 -m studies $(value ARGS)

test-lowest: $(LOWEST)/.installed ## Train and measure on the lowest versions that we allow, beside Hydra
	OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(LOWEST)/bin/python -m pytest \
		-m lowest tests/test_lowest_versions.py $(value ARGS)

test-slurm: $(DEVELOPING) ## Signal and requeue a job on a private two-node SLURM (needs root)
	$(PYTEST) -m slurm $(value ARGS)

test-gpu: $(DEVELOPING) ## Run the CUDA tests and the benchmarks, and print a table for a bug report
	@$(BIN)/python -m benchmarks.first_gpu $(call given,DATA,--data=) $(value ARGS)

soak: $(DEVELOPING) ## Signal and kill runs 100 times, and compare them with unbroken ones
	$(PYTEST) -m soak -s $(value ARGS)

docs: $(INSTALLED) ## Rewrite docs/settings.md from the config classes
	$(BIN)/python docs/settings.py > docs/settings.md

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(if $(TORCH_INDEX),$(BIN)/python -m pip install --quiet torch torchvision $(call given,TORCH_INDEX,--index-url=))

$(INSTALLED): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

# The attacks that we compare with pin old packages, which they do not need for that.
$(DEVELOPING): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps torchattacks pyautoattack
	@touch $(INSTALLED) $@

# It sees the main environment's packages too, so torch is not installed twice.
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
$(LOWEST)/.installed: $(DEVELOPING) .ci/lowest.py
	$(BIN)/python -m venv --clear $(LOWEST)
	$(BIN)/python $(SITE_PACKAGES) > "$$($(LOWEST)/bin/python $(SITE_PACKAGES))/main.pth"
	$(LOWEST)/bin/python -m pip install --quiet --disable-pip-version-check --no-warn-conflicts \
		--editable . hydra-core $$($(BIN)/python .ci/lowest.py)
	@touch $@
