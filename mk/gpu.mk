# What needs a real GPU: `make test-gpu` and `make bench`.
#
# For a GPU machine without Rust or a network, run `make gpu-binaries peers` elsewhere and
# copy the checkout with its build/ folder. Without cargo, or with PREBUILT=1, nothing is built.
#
# `make test-gpu PARTS='cufile python' TESTS='-k stream'` runs only those parts, with those arguments
# for pytest. The parts are gpu, cufile and python.

.PHONY: bench-binaries gpu-binaries peers test-gpu bench test-bench lint-bench
HOST_SUITES += test-bench
LINTS += lint-bench

PREBUILT ?= $(if $(shell command -v $(CARGO)),,1)
BENCH ?= all --seconds 420
BENCH_CFLAGS := -O2 -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -pthread
BENCH_WORKER := $(addprefix tests/bench/worker/,main.c libraries.c data.c apis.c sample.c trainer.c)

build/bench/bench-worker: $(BENCH_WORKER) $(wildcard tests/bench/worker/*.h) userlib/cufile/include/cufile.h
	@mkdir -p $(@D)
	$(CC) $(BENCH_CFLAGS) -Iuserlib/cufile/include $(BENCH_WORKER) -o $@ -ldl

build/bench/pinwatch.so: tests/bench/worker/pinwatch.c
	@mkdir -p $(@D)
	$(CC) $(BENCH_CFLAGS) -shared -fPIC $< -o $@ -ldl

bench-binaries: all build/bench/bench-worker build/bench/pinwatch.so

## build what test-gpu and bench need, to copy to a GPU machine
gpu-binaries: bench-binaries cufile-tests python

## fetch NVIDIA's library and the real clients into build/peers
peers:
	python3 tests/bench/peers.py $(PEERS)

# A client that could not be fetched shows as a skipped test.
## test on a real GPU; PARTS and TESTS choose the tests
test-gpu: $(if $(PREBUILT),,gpu-binaries)
	$(if $(PREBUILT),,$(if $(filter gpu,$(or $(PARTS),gpu)),-python3 tests/bench/peers.py $(PEERS)))
	PARTS='$(PARTS)' tests/gpu/run $(TESTS)

PREBUILT_BENCH_MODEL = PYTHONPATH=build/python:$$(python3 tests/bench/peers.py --path loaders) \
	$(BENCH_PYTHON) tests/python/bench/model.py $(BENCH_MODEL)

## time gpudio against NVIDIA's library on a real GPU; rewrites the docs' figures
bench: $(if $(PREBUILT),,bench-binaries)
	$(if $(PREBUILT),,python3 tests/bench/peers.py nvidia)
	python3 tests/bench/bench.py $(BENCH) --json build/bench/results.json
	python3 tests/bench/publish.py build/bench/results.json
	$(if $(PREBUILT),$(PREBUILT_BENCH_MODEL),$(MAKE) bench-model)
	$(MAKE) $(if $(PREBUILT),-o python) bench-training bench-waits BENCH_WAITS='$(BENCH_WAITS) --json build/bench/waits.json'
	python3 tests/bench/publish_waits.py build/bench/waits.json

test-bench: bench-binaries standin
	$(TOOLS)/pytest -q -p no:cacheprovider tests/bench

lint-bench:
	$(TOOLS)/mypy --strict --cache-dir build/mypy-bench tests/bench/bench.py tests/bench/publish.py \
		tests/bench/publish_waits.py tests/bench/network.py tests/slowfs/slowfs.py
