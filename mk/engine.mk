# The tests of the gpudio and host crates, the layers of all crates, and the copy kernel's PTX.

.PHONY: test-engine test-layers copy-kernel lint-copy-kernel
HOST_SUITES += test-engine test-layers
LINTS += lint-copy-kernel

## test the gpudio crate on the stand-in CUDA driver
test-engine: export LD_LIBRARY_PATH := $(CURDIR)/build/standin
test-engine: export CUDA_INCLUDE := $(CURDIR)/$(CUFILE_OUT)/nvidia/include
test-engine: standin $(CUFILE_OUT)/nvidia.installed
	$(CARGO) test -p gpudio -p gpudio-host -- --include-ignored
	$(or $(CARGO_TARGET_DIR),target)/debug/examples/load Makefile | grep "$$(stat -c %s Makefile) by staged"

## check that each layer of the code uses only those below it
test-layers:
	$(TOOLS)/pytest -q -p no:cacheprovider tests/layers

# PTX 6.0 for sm_50 loads on every driver that gpudio supports. The lab's root has the compiler.
COPY_KERNEL := userlib/gpudio/src/cuda/copy_kernel
copy_kernel_clang = clang-19 -x cuda --cuda-device-only --cuda-gpu-arch=sm_50 --cuda-feature=+ptx60 \
	-nocudainc -nocudalib -O2 -Wall -Werror -S $(COPY_KERNEL).cu

## compile the copy kernel's .cu file to its .ptx file
copy-kernel:
	scripts/buildroot -- $(copy_kernel_clang) -o $(COPY_KERNEL).ptx

lint-copy-kernel:
	scripts/buildroot -- sh -c '$(copy_kernel_clang) -o - | diff -u $(COPY_KERNEL).ptx -' \
		|| { echo "$(COPY_KERNEL).ptx is out of date: run 'make copy-kernel'"; exit 1; }
