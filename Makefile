PYTHON ?= python3
BIN := .venv/bin
# Tests run two at a time, so each gets one thread.
TEST := OMP_NUM_THREADS=1

.PHONY: demo test test-full sync lint notebooks bench bench-gpu experiment docs

demo: .venv/ready
	$(BIN)/sif demo

# mypy uses one core, so the notebooks run beside it.
test: sync
	$(MAKE) --jobs 2 --output-sync --no-print-directory lint notebooks
	$(TEST) $(BIN)/pytest -q -n 2 --dist worksteal

test-full: test
	$(BIN)/pytest -q -m slow
	$(BIN)/nbdev_test nbs --file-re "tutorial|own_variant" --flags slow --cell-timeout 0 --n-workers 0

# pip would byte-compile on one core, and the packages' own tests too.
.venv/ready: settings.ini constraints.txt setup.py
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	-$(BIN)/python -W ignore -m compileall -qq -j 0 -x /tests/ .venv/lib sif_nb
	touch $@

# Export into an empty directory, and expect exactly what is in sif_nb/.
sync: .venv/ready
	@copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp -r nbs pyproject.toml "$$copy" \
	&& (cd "$$copy" && "$(CURDIR)/$(BIN)/nbdev-export") && diff -r -x __pycache__ sif_nb "$$copy/sif_nb" \
	|| { echo "sif_nb/ differs from the notebooks: run $(BIN)/nbdev-export"; exit 1; }

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

NOTEBOOKS ?= nbs
notebooks: .venv/ready
	@find "$(NOTEBOOKS)" -name '*.ipynb' | grep -q . || { echo "no notebooks in $(NOTEBOOKS)"; exit 1; }
	$(TEST) $(BIN)/nbdev_test "$(NOTEBOOKS)" --n-workers 2

bench: .venv/ready
	$(BIN)/pip install --quiet --no-deps lighteval==0.13.0 human-eval==1.0.3
	$(BIN)/python tests/benchmarks/grading.py
	$(BIN)/python tests/benchmarks/training.py
	$(BIN)/python tests/benchmarks/precision.py

bench-gpu: .venv/ready
	$(BIN)/python tests/benchmarks/gpu.py

experiment: .venv/ready
	$(BIN)/sif experiment
	rm -f nbs/6_experiments/results/comparison.json
	cp runs/experiment/results/*.json nbs/6_experiments/results/

# Needs Quarto on the PATH.
docs: .venv/ready
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/nbdev-readme
	sed -i -E "s#(\\]\\(|src=\")(\\./)?(images/|manual/|api/|utils/|[0-9]{1,2}_)#\\1nbs/\\3#g" README.md
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/nbdev-docs
