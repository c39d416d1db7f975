# The stand-in CUDA driver. Always optimised: in the lab its copies run under emulation.

.PHONY: standin test-standin
HOST_SUITES += test-standin

STANDIN_OUT := $(or $(CARGO_TARGET_DIR),target)/release

## build the stand-in CUDA driver into build/standin
standin:
	$(CARGO) build --release -p cuda-standin
	@install -C -D $(STANDIN_OUT)/libcuda_standin.so build/standin/libcuda.so.1
	@install -C $(STANDIN_OUT)/standin-server build/standin/
	@test -L build/standin/libcuda.so || ln -s libcuda.so.1 build/standin/libcuda.so

test-standin: standin
	LD_LIBRARY_PATH=$(CURDIR)/build/standin python3 tests/standin/test_standin.py
