# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
MINDFORMERS := 1.9.0 2.0.0 2.1.0
PARALLEL := -n 2 --dist loadfile
PYTORCH_TESTS := tests/runtimes/pytorch tests/formats/pytorch tests/integrations
export PATH := $(BIN):$(PATH)

.PHONY: demo quick test test-pytorch test-cuda lint docs kill-test tier-kill-test tier-scale-test drop-waits bench clean

demo: $(VENV)/.project
	@$(BIN)/python examples/demo.py

quick: $(VENV)/.quick
	$(VENV)/quick/bin/python -m pytest -q $(PARALLEL) -m "not slow and not mindspore" $(or $(ARGS),@tests/quick.txt)

test: $(VENV)/.judges $(VENV)/.servers $(VENV)/.npu $(if $(ARGS),,quick test-pytorch test-cuda)
	$(BIN)/python -m pytest -q $(PARALLEL) $(ARGS)

test-pytorch: $(VENV)/.judges $(VENV)/.servers
	$(VENV)/peers/bin/python -m pytest -q $(PARALLEL) $(or $(ARGS),$(PYTORCH_TESTS))

test-cuda: $(VENV)/.cuda
	$(VENV)/cuda/bin/python -m tests.runtimes.cuda $(ARGS)

lint: $(VENV)/.tools $(VENV)/.peers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python tools/check_source.py

docs: $(VENV)/.docs
	$(VENV)/docs/bin/python tools/build_docs.py

kill-test: $(VENV)/.servers
	KILLS=200 $(BIN)/python -m pytest -q -s tests/engine/save/test_kills.py tests/store/buckets/test_kills.py

tier-kill-test: $(VENV)/.tools
	TIER_KILLS=100 $(BIN)/python -m pytest -q -s tests/engine/tiers/test_kills.py

tier-scale-test: $(VENV)/.tools
	TIER_KILLS=10 TIER_HOSTS=12 TIER_RANKS_ON_HOST=4 $(BIN)/python -m pytest -q -s --timeout 3600 -k random tests/engine/tiers/test_kills.py

drop-waits: $(VENV)/.tools
	$(BIN)/python -m tests.runtimes.ascend.drop_each_wait

bench: $(VENV)/.judges $(VENV)/.servers
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info

$(VENV)/.quick: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)/quick
	$(VENV)/quick/bin/pip install -q --no-compile -e ".[test]"
	@touch $@

$(VENV)/.project: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e ".[mindspore]"
	@touch $@

# The site needs no framework, so it has a small environment of its own.
$(VENV)/.docs: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)/docs
	$(VENV)/docs/bin/pip install -q -e ".[docs]"
	@touch $@

$(VENV)/.tools: $(VENV)/.project
	$(BIN)/pip install -q -e ".[mindspore,s3,gcs,azure,test,test-tools,lint]"
	@touch $@

$(VENV)/.servers: $(VENV)/.tools tools/install_servers.py
	$(BIN)/python tools/install_servers.py $(abspath $(VENV))/servers
	@touch $@

$(VENV)/.judges: $(VENV)/.tools $(VENV)/.peers requirements/mindformers.txt
	$(BIN)/pip install -q -e ".[mindspore]" -r requirements/mindformers.txt
	rm -rf $(VENV)/mindformers
	for version in $(MINDFORMERS); do \
		$(BIN)/pip install -q --no-deps --target $(VENV)/mindformers/$$version mindformers==$$version mindpet==1.0.4 || exit; \
	done
	@touch $@

$(VENV)/.peers: $(VENV)/.project requirements/peers.txt requirements/torchtitan.txt
	$(PYTHON) -m venv $(VENV)/peers
	$(VENV)/peers/bin/pip install -q -e ".[torch,test]" -r requirements/peers.txt
	rm -rf $(VENV)/torchtitan
	$(VENV)/peers/bin/pip install -q --no-deps --target $(VENV)/torchtitan -r requirements/torchtitan.txt
	@touch $@

# PyTorch imports torch_npu by itself, which fails without CANN. So it cannot share the peers' environment.
$(VENV)/.npu: $(VENV)/.project requirements/npu.txt
	$(PYTHON) -m venv $(VENV)/npu
	$(VENV)/npu/bin/pip install -q -e ".[torch,test]" -r requirements/npu.txt
	@touch $@

$(VENV)/.cuda: $(VENV)/.project requirements/cuda.txt
	$(PYTHON) -m venv $(VENV)/cuda
	$(VENV)/cuda/bin/pip install -q --no-compile -e ".[torch,test]" -r requirements/cuda.txt
	@touch $@
