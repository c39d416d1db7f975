# The tests of the gpudio crate, and its example, on the stand-in driver.

.PHONY: test-engine
HOST_SUITES += test-engine

## test the gpudio crate on the stand-in CUDA driver
test-engine: export LD_LIBRARY_PATH := $(CURDIR)/build/standin
test-engine: standin
	$(CARGO) test -p gpudio
	$(or $(CARGO_TARGET_DIR),target)/debug/examples/load Makefile | grep "$$(stat -c %s Makefile) by staged"
