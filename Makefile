PYTHON ?= python3

# Small matrices gain nothing from BLAS threads, and the test workers already fill the cores.
test test-all: export OPENBLAS_NUM_THREADS = 1

.PHONY: demo test test-all bench

demo: .venv-plot/installed
	.venv-plot/bin/python examples/gamma.py
	.venv-plot/bin/python examples/logistic_regression.py

test: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/pytest -n 2 --dist loadfile -m "not slow"

test-all: test
	.venv-test/bin/pytest -n 2 --dist loadfile -m slow

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks $(ROWS)

.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --editable ".[$*]"
	touch $@
