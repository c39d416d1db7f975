# The lab: what a guest needs, and the end-to-end suites that run in guests. See docs/lab.md.

.PHONY: lab-kernel lab-products

lab-kernel:
	@scripts/buildroot -- true

lab-products: all $(if $(wildcard mk/standin.mk),standin) $(if $(wildcard mk/module.mk),lab-module)
