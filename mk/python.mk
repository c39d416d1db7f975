# The Python package: in place for the tests, and as a wheel.

.PHONY: python wheel test-python test-python-lab test-python-install test-python-vllm lint-python-types bench-model bench-training bench-waits
HOST_SUITES += test-python
LAB_SUITES += test-python-lab
LINTS += lint-python-types

# Inside a recipe: a Python that has PyTorch, and finds the package.
TORCH_PYTHON = PYTHONPATH=$(CURDIR)/build/python "$$(tests/python/environment)/bin/python"
PYTHON_FILES := $(shell cd userlib/python/package && find gpudio -type f -not -name '*.pyc')

build/python/%: userlib/python/package/%
	@install -D -m 644 $< $@

## build the Python package into build/python
python: $(addprefix build/python/,$(PYTHON_FILES))
	PYO3_NO_PYTHON=1 $(CARGO) build --profile $(PROFILE) -p gpudio-python
	@$(call place,$(CARGO_OUT)/libgpudio_python.so,build/python/gpudio/_native.abi3.so)

## build a wheel for glibc 2.28 and later into dist/
wheel:
	@scripts/deps gcc libc6-dev
	rm -f dist/gpudio-*.whl
	bin="$$(scripts/venv wheel userlib/python/backend/requirements.txt)/bin" && PATH="$$bin:$$PATH" \
		"$$bin/pip" wheel --no-build-isolation --no-deps --config-settings manylinux=2.28 -w dist .

# PyTorch must not take the stand-in for a GPU, so its tests run without it.
## test the Python package, on the stand-in CUDA driver and the CPU
test-python: all python standin build/cufile-tests/mock-nvidia/libcufile.so.0
	LD_LIBRARY_PATH=$(CURDIR)/build/standin $(TORCH_PYTHON) -m pytest -q tests/python/core
	$(TORCH_PYTHON) -m pytest -q tests/python/pytorch

test-python-lab: python lab-products
	scripts/vm --no-build --env PYTHONPATH=$(CURDIR)/build/python -- python3 -m pytest -q \
		-p no:cacheprovider tests/python/core/test_device_buffers.py -k read_directly

# `make test` leaves this out: it makes two release builds, of the wheel and of the last commit.
test-python-install: wheel standin
	$(TOOLS)/pytest -q tests/python/install

# `make test` leaves this out: vLLM takes 9 GB of disk.
test-python-vllm: python
	PYTHONPATH=$(CURDIR)/build/python \
		"$$(scripts/venv vllm tests/python/vllm_loader/requirements.txt)/bin/pytest" -q tests/python/vllm_loader

lint-python-types:
	$(TORCH_PYTHON) -m mypy --config-file pyproject.toml

# BENCH_MODEL takes the script's options, such as --disk DIR. BENCH_PYTHON has PyTorch for CUDA.
BENCH_PYTHON ?= python3
## time loading and saving a model against other libraries, on a real GPU
bench-model: python
	$(BENCH_PYTHON) -m pip install --quiet --no-deps --upgrade --target build/model-peers \
		-r tests/python/bench/requirements.txt
	PYTHONPATH=build/python:build/model-peers $(BENCH_PYTHON) tests/python/bench/model.py $(BENCH_MODEL)

# BENCH_TRAINING takes the script's options, such as --disk DIR. ResNet-50 needs torchvision.
## time scattered reads and the loader against NumPy and a DataLoader, on a real GPU
bench-training: python
	PYTHONPATH=build/python $(BENCH_PYTHON) tests/python/bench/training.py $(BENCH_TRAINING)

# BENCH_WAITS takes the script's options, such as --disk DIR. It needs transformers and accelerate.
## time an unchanged program's loads and saves with and without the switch, on a real GPU
bench-waits: python
	PYTHONPATH=build/python $(BENCH_PYTHON) tests/python/bench/waits.py $(BENCH_WAITS)
