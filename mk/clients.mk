# Real cuFile clients on the stand-in driver: by the host routes, and in the lab by the direct one.

.PHONY: clients test-clients test-clients-lab lint-clients
HOST_SUITES += test-clients
LAB_SUITES += test-clients-lab
LINTS += lint-clients

CLIENTS_TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))/clients
CLIENTS_CRATE := --manifest-path tests/clients/cudarc/Cargo.toml
CLIENTS_PYTEST := -q -rs -p no:cacheprovider tests/clients
CLIENTS_VENV := scripts/venv clients tests/clients/requirements.txt --no-deps
CLIENTS = CLIENTS_VENV="$$($(CLIENTS_VENV))" CLIENTS_FIO="$$(tests/clients/fio/build)" \
	CLIENTS_CUDARC=$(CURDIR)/build/clients/with-cudarc

clients: all standin
	$(CARGO) build --locked $(CLIENTS_CRATE) --target-dir $(CLIENTS_TARGET)
	@$(call place,$(CLIENTS_TARGET)/debug/with-cudarc,build/clients/with-cudarc)
	@$(CLIENTS_VENV) >/dev/null
	@tests/clients/fio/build >/dev/null

## test real cuFile clients on the stand-in CUDA driver
test-clients: clients
	$(CLIENTS) LD_LIBRARY_PATH=$(CURDIR)/build/standin $(TOOLS)/pytest $(CLIENTS_PYTEST)

# The stand-in's own tests of export share the boot.
test-clients-lab: clients lab-products
	scripts/vm --no-build -- env $(CLIENTS) \
		python3 -m pytest --basetemp /mnt/nvme/clients $(CLIENTS_PYTEST) \
		tests/standin/test_standin.py::Export

lint-clients:
	$(CARGO) fmt $(CLIENTS_CRATE) --check
	$(CARGO) clippy --locked $(CLIENTS_CRATE) --target-dir $(CLIENTS_TARGET) -- -D warnings
