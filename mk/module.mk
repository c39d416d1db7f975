# gpudio.ko, its lints and its suites. See docs/module.md.

.PHONY: module lab-module module-abi lint-module

KDIR ?= /lib/modules/$(shell uname -r)/build
MODULE_SOURCES := Kbuild $(wildcard kmod/*.rs kmod/sys/* kmod/uapi/*)
LAB_MODULE := build/lab/$(LAB_KERNEL)/gpudio.ko

# $(call kbuild,FOLDER): the shell command that builds in FOLDER for the kernel in $KDIR.
kbuild = mkdir -p $(1) && make -s -C "$$KDIR" M="$$PWD" MO="$$PWD/$(1)"

module:
	@kmod/check-kernel "$(KDIR)"
	@KDIR="$(abspath $(KDIR))"; $(call kbuild,build/module)
	@echo build/module/gpudio.ko

lab-module: $(LAB_MODULE)

$(LAB_MODULE): $(MODULE_SOURCES) $(KERNEL_STAMP)
	scripts/buildroot -- sh -c '$(call kbuild,$(@D)/module)'
	@$(call place,$(@D)/module/gpudio.ko,$@) && touch $@

# The library's bindings are checked in, so that building it needs no libclang.
ABI_BINDINGS := userlib/gpudio/src/kernel/abi.rs
abi_bindgen = bindgen kmod/uapi/gpudio.h --allowlist-type "gpudio_.*" --allowlist-var "GPUDIO_.*" \
	--no-prepend-enum-name --with-derive-default --no-layout-tests --use-core --rust-target 1.82

module-abi:
	scripts/buildroot -- sh -c '$(abi_bindgen) -o $(ABI_BINDINGS)'

LINTS += lint-module
lint-module:
	scripts/buildroot -- sh -c '$(abi_bindgen) | diff -u $(ABI_BINDINGS) -' \
		|| { echo "$(ABI_BINDINGS) is out of date: run 'make module-abi'"; exit 1; }
	scripts/buildroot -- rustfmt --check kmod/driver.rs
	scripts/buildroot -- sh -c \
		'$(call kbuild,build/lab/$(LAB_KERNEL)/clippy) CLIPPY=1 KRUSTFLAGS=-Dwarnings kmod/driver.o'

MODULE_SUITES := $(addprefix test-module-,storage faults nvidia switch bounce)
LAB_SUITES += $(MODULE_SUITES)
.PHONY: module-tests test-module $(MODULE_SUITES)

lab-products: module-tests
module-tests:
	@program=$$($(CARGO) test --profile $(PROFILE) -p gpudio-module-tests --lib --no-run \
		--message-format json-render-diagnostics | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p') \
		&& $(call place,"$$program",build/module-tests)

test-module: $(MODULE_SUITES)
$(MODULE_SUITES): test-module-%: lab-products
	tests/module/run $*
