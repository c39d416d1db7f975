# The lab: what a guest needs, and the end-to-end suites that run in guests. See docs/lab.md.

.PHONY: lab-kernel lab-products exporter

lab-kernel:
	@scripts/buildroot -- true

lab-products: all exporter $(if $(wildcard mk/standin.mk),standin) $(if $(wildcard mk/module.mk),lab-module)

EXPORTER := build/lab/$(LAB_KERNEL)/exporter/lab_exporter.ko

exporter: $(EXPORTER)

$(EXPORTER): $(wildcard tests/exporter/*)
	@mkdir -p $(@D)
	scripts/buildroot -- sh -c 'make -s -C "$$KDIR" M="$$PWD/tests/exporter" MO="$$PWD/$(@D)"'
	@touch $@
