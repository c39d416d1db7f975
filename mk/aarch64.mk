# aarch64, cross-compiled and run under emulation with large pages. `make test` leaves it out.
#
# The guest boots Debian's kernel with 16 KiB pages. PAGES=64k builds one with pages as on Grace.

.PHONY: aarch64 test-aarch64 lint-aarch64 aarch64-products aarch64-suites

PAGES ?= 16k

aarch64:
	venv=$$(scripts/venv wheel userlib/python/backend/requirements.txt) && \
		scripts/aarch64 cross -- make aarch64-products WHEEL_VENV="$$venv"

# Debian's older clippy has false alarms in three lints, which are left to `make lint-rust`.
lint-aarch64:
	scripts/aarch64 cross -- env PYO3_NO_PYTHON=1 \
		cargo clippy --release --workspace --all-targets -- -D warnings \
		-A clippy::precedence -A clippy::comparison_chain -A clippy::undocumented_unsafe_blocks

## cross-compile for aarch64, and test in an emulated guest
test-aarch64: deps aarch64
	scripts/aarch64 guest --pages $(PAGES) -- make aarch64-suites PYTEST_FLAGS='-rs $(PYTEST_FLAGS)'
	$(MAKE) lint-aarch64

# This runs with the cross compilers. The guest gets the Python package from the wheel.
aarch64-products: CARGO_OUT = $(CARGO_TARGET_DIR)/$(CARGO_BUILD_TARGET)/release
aarch64-products: STANDIN_OUT = $(CARGO_OUT)
aarch64-products: all standin
	rm -rf build/wheel build/python && mkdir build/wheel
	PATH="$$PATH:$(WHEEL_VENV)/bin" \
		PYTHONPATH=userlib/python/backend:$$(echo "$(WHEEL_VENV)"/lib/python*/site-packages) \
		python3 -c 'import gpudio_build; gpudio_build.build_wheel("build/wheel")'
	python3 -m zipfile -e build/wheel/gpudio-*-linux_aarch64.whl build/python

# This runs in the guest, which has the wheels that the suites need but neither cargo nor pip.
aarch64-suites: export LD_LIBRARY_PATH := $(CURDIR)/build/standin
aarch64-suites: export PYTHONPATH := $(CURDIR)/build/python:$(CURDIR)/build/python-libraries
aarch64-suites: export TEST_TIME_LIMIT := 1200
aarch64-suites:
	touch $(CUFILE_OUT)/nvidia.installed $(CUFILE_OUT)/older.installed
	$(MAKE) -k -j2 -O -o all -o standin TOOLS=/usr/bin cufile-tests
	$(MAKE) -o all -o standin TOOLS=/usr/bin test-cufile
	$(MAKE) -o standin test-standin
	pytest -q tests/python/core $(PYTEST_FLAGS)
