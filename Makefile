PYTHON ?= python3.15
BIN := .venv/bin

.PHONY: serve test demo bench faults paper lint stubs docs

serve: .venv/.base
	$(BIN)/qomax serve

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile the source.
test: .venv/.test
	$(BIN)/python -m compileall -q client server
	$(BIN)/pytest -n 3 --dist worksteal

demo: .venv/.demo
	$(BIN)/python examples/demo.py

bench: .venv/.test
	$(BIN)/python -m benchmarks.speed

faults: .venv/.test
	$(BIN)/python -m tests.faults

paper: .venv/.test
	$(BIN)/python benchmarks/paper.py

lint: .venv/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	fresh=$$(mktemp -d) && $(call generate,$$fresh) && \
		diff -r -x __init__.py -x __pycache__ $$fresh/qomax/v1 client/qomax/v1
	$(generate_reference) | diff docs/sdk-reference.md - || \
		{ echo 'docs/sdk-reference.md is stale: run `make docs`'; exit 1; }

docs: .venv/.lint
	reference=$$($(generate_reference)) && printf '%s\n' "$$reference" > docs/sdk-reference.md

stubs: .venv/.lint
	$(call generate,client)

generate_reference = $(BIN)/python docs/generate_sdk_reference.py

generate = PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -I proto \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) \
	qomax/v1/qomax.proto

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.demo: .venv/.base
	$(BIN)/pip install --quiet --group demo
	@touch $@

.venv/.test .venv/.lint: .venv/.%: .venv/.base
	$(BIN)/pip install --quiet --editable ".[lab,optuna,postgres,tables]" --group $*
	@touch $@
