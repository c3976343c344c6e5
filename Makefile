PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
BENCH = $(BIN)/python -m benchmarks $(WORKLOADS) $(if $(SCALE),--scale $(SCALE))

.PHONY: setup demo test lint docs bench bench-scaling

setup: $(READY)

$(READY): pyproject.toml
	scripts/setup.sh $(PYTHON)
	@touch $@

demo: $(READY)
	$(BIN)/python examples/pbc.py

test: $(READY)
	$(BIN)/pytest -n auto

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/mkdocs build --strict

# make bench [WORKLOADS="slope small"] [PEERS="lme4 glmm" | all | none] [SCALE=0.1]
bench: $(READY)
	@$(BENCH) $(if $(PEERS),--peers $(PEERS))

# sparselmm alone, at SCALE and at ten times SCALE.
bench-scaling: $(READY)
	@$(BENCH) --scaling
