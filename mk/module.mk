# gpudio.ko, its lints and its suites. See docs/module.md and tests/README.md.

.PHONY: module module-object lab-module module-abi lint-module

KDIR ?= /lib/modules/$(shell uname -r)/build
MODULE_SOURCES := Kbuild $(shell find kmod -type f)
LAB_MODULE := build/lab/$(LAB_KERNEL)/gpudio.ko

## build gpudio.ko for the running kernel, or for KDIR
module:
	@kmod/build "$(KDIR)" build/module

# The portable build's Rust, for packages. If this machine lacks the tools, the lab's root has them.
compile_object = kmod/sys/portable/compile build/lab/object build/module-object/rust.o_shipped
module-object:
	@if kmod/sys/portable/compile --check; then $(compile_object); else \
		echo "Using the lab's compiler."; scripts/buildroot --kernel 6.12 -- $(compile_object); fi

lab-module: $(LAB_MODULE)

# The lab's kernels share one Rust object. objtool only warns about a bare return or a bad stack.
$(LAB_MODULE): $(MODULE_SOURCES) $(KERNEL_STAMP)
	scripts/buildroot -- sh -c 'GPUDIO_OBJECT_DIR=build/lab/object kmod/build "$$KDIR" $(@D)/module' \
		>$(@D)/module.log 2>&1 || { cat $(@D)/module.log; exit 1; }
	@! grep -E ': (warning|error): |^WARNING: ' $(@D)/module.log || { rm -r $(@D)/module; exit 1; }
	@$(call place,$(@D)/module/gpudio.ko,$@) && touch $@

# The library's bindings are checked in, so that building it needs no libclang.
ABI_BINDINGS := userlib/gpudio/src/types/abi.rs
abi_bindgen = bindgen kmod/uapi/gpudio.h --allowlist-type "gpudio_.*" --allowlist-var "GPUDIO_.*" \
	--no-prepend-enum-name --with-derive-default --no-layout-tests --use-core --rust-target 1.82

## regenerate the library's bindings after a change to gpudio.h
module-abi:
	scripts/buildroot -- sh -c '$(abi_bindgen) -o $(ABI_BINDINGS)'

LINTS += lint-module
lint-module:
	scripts/buildroot -- sh -c '$(abi_bindgen) | diff -u $(ABI_BINDINGS) -' \
		|| { echo "$(ABI_BINDINGS) is out of date: run 'make module-abi'"; exit 1; }
	$(TOOLS)/shellcheck $$(find kmod -type f -perm -100)
	scripts/buildroot -- rustfmt --check kmod/driver.rs kmod/sys/portable/lib.rs
	mkdir -p build/lab/$(LAB_KERNEL)/clippy
	scripts/buildroot -- sh -c 'make -s -C "$$KDIR" M="$$PWD" MO="$$PWD/build/lab/$(LAB_KERNEL)/clippy" \
		CLIPPY=1 KRUSTFLAGS=-Dwarnings kmod/driver.o'

# The portable run time's own tests and lints. They need the lab's compilers, but no guest.
LAB_SUITES += test-module-runtime
.PHONY: test-module-runtime
test-module-runtime:
	scripts/buildroot -- tests/module/runtime build/lab/runtime

# The last guest is for the reach check that the module makes on kernels without P2PDMA.
MODULE_SUITES := $(addprefix test-module-,storage faults nvidia switch bounce \
	$(if $(filter 6.%,$(LAB_KERNEL)),translated))
LAB_SUITES += $(MODULE_SUITES)
.PHONY: module-tests test-module $(MODULE_SUITES)

lab-products: module-tests
module-tests:
	@program=$$($(CARGO) test --profile $(PROFILE) -p gpudio-module-tests --lib --no-run \
		--message-format json-render-diagnostics | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p') \
		&& $(call place,"$$program",build/module-tests)

## test the kernel module in the lab, on LAB_KERNEL
test-module: $(MODULE_SUITES)
$(MODULE_SUITES): test-module-%: lab-products
	tests/module/run $*

# One short boot of the portable build, on the kernel that differs most from the newest.
ifeq ($(LAB_KERNEL),newest)
LAB_SUITES += test-module-portable
endif
.PHONY: test-module-portable
test-module-portable: module-tests
	$(MAKE) LAB_KERNEL=6.1 lab-module exporter
	LAB_KERNEL=6.1 tests/module/run sample
