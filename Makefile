PYTHON ?= python3
SECONDS_EACH ?= 600
PROMPT ?= A train travels at 60 km/h for 3 hours. What is the distance?

BIN := .venv/bin
KERNELS := $(shell find src -name '*.c' -o -name '*.h')
BINDING := $(wildcard src/atomic/_kernels/*.pyx src/atomic/_kernels/*.pxi)
MYPY := $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.cache/mypy
# The source as it is installed, in links: bench, cli and convert lie inside the package.
TREE := .cache/tree

.PHONY: help run test lint format sanitize fuzz check check-full clean

help: ## list these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-11s %s\n", $$1, $$2 }' Makefile

run: .venv/built ## answer PROMPT with the bundled reasoning model
	$(BIN)/atomic-run -p "$$PROMPT"
export PROMPT

test: .venv/dev ## the quick tests, or those that MARKERS selects
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal $(if $(MARKERS),-m "$(MARKERS)")

lint: .venv/dev ## ruff, clang-format, import-linter and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)
	@rm -rf $(TREE) && mkdir -p $(TREE)/atomic
	@ln -s $(abspath $(wildcard src/atomic/*) bench cli convert) $(TREE)/atomic
	cd $(TREE) && $(abspath $(BIN))/lint-imports --no-cache --no-logo $(CURDIR)/pyproject.toml
	cd $(TREE) && $(MYPY) --package atomic
	cd $(TREE) && for os in darwin win32; do $(MYPY)-$$os --platform $$os atomic/platform || exit; done

format: .venv/dev ## reformat Python and C
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(KERNELS)

sanitize: .venv/dev ## the kernels, sessions and threads under ASan, UBSan and TSan
	bash .ci/sanitizers

fuzz: .venv/dev ## each reader of users' files, for SECONDS_EACH
	bash .ci/fuzz $(SECONDS_EACH)

check: ## what CI runs: lint, the tests, llama.cpp and published weights
	bash .ci/run

check-full: ## also slow tests, packaging, lowest versions, sanitizers, emulators, Wine and fuzzing
	bash .ci/full

clean: ## remove the environment, the build and the cache
	rm -rf .venv .cache build dist src/*.egg-info *.egg-info src/atomic/_kernels/*.so

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/built: pyproject.toml setup.py $(BINDING) $(KERNELS) | $(BIN)/pip
	@rm -f src/atomic/_kernels/*.so # one under another name would be imported first
	$(BIN)/pip install --quiet --editable .
	@touch $@

LIST_DEV_EXTRA := import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	print(*project["optional-dependencies"]["dev"], sep="\n")

# The extra's packages alone, since installing `.[dev]` would compile the kernels again.
.venv/dev: .venv/built
	$(BIN)/python -c '$(LIST_DEV_EXTRA)' > $@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	@touch $@
