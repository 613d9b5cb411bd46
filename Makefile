PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest
# What laptops and servers have. `make wheel LEVELS="avx2 neon"` builds fewer.
LEVELS ?= avx2 avx2:zen avx2-vnni avx512 avx512-vnni avx512-vbmi avx512-bf16 avx512-bf16:zen neon neon-dotprod \
	neon-i8mm
# What the runs with other vectors test.
KERNELS = tests/simd tests/ops

.PHONY: run test test-all test-avx2 test-zen test-sse2 test-arm test-windows test-versions lint bench wheel clean

run: .venv/core.installed
	$(BIN)/python -m cpukernels.bench.demo

test: .venv/test.installed
	$(PYTEST) -n auto --dist loadfile -m "not thorough" --hypothesis-profile brief $(ARGS)

test-all: .venv/test.installed .venv/bench.installed .venv/models.installed
	$(PYTEST) -n auto --dist loadfile --hypothesis-profile thorough $(ARGS)

# Both need an x86 CPU that has AVX2, of any make.
test-avx2: CORE = default
test-zen: CORE = zen
test-avx2 test-zen: .venv/test.installed
	CPUKERNELS_CORE=$(CORE) NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma,+f16c,+bmi2 \
	$(PYTEST) -n auto --dist loadfile -m "not thorough" $(KERNELS) $(ARGS)

# Apple's cores have vectors this narrow, and cache lines this long.
test-sse2: .venv/test.installed
	_CPUKERNELS_CACHE_LINE=128 NUMBA_CPU_NAME=x86-64 NUMBA_CPU_FEATURES=+sse2 \
	$(PYTEST) -n auto --dist loadfile -m "not thorough" $(KERNELS) $(ARGS)

test-arm test-windows test-versions:
	tools/$(subst -,_,$@).sh $(ARGS)

lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The two variables would hold OpenBLAS back.
bench: .venv/bench.installed .venv/models.installed
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(PYTEST) benchmarks -q --benchmark-quiet $(ARGS)

wheel: | $(BIN)/python
	CPUKERNELS_LEVELS="$(LEVELS)" $(BIN)/python -m pip wheel --verbose --no-deps --wheel-dir dist .

clean:
	rm -rf .venv .arm .windows .versions dist .benchmarks .hypothesis .*_cache

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/core.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
