# The lab: what a guest needs, and the end-to-end suites that run in guests. See docs/lab.md.

.PHONY: lab-kernel lab-products exporter FORCE

lab-kernel:
	@scripts/buildroot -- true

# A kernel's name can come to mean another tree, and then what was built for the old one must go.
KERNEL_STAMP := build/lab/$(LAB_KERNEL)/tree

$(KERNEL_STAMP): FORCE
	@tree=$$(scripts/buildroot) && if [ "$$tree" != "$$(cat $@ 2>/dev/null)" ]; then \
		rm -rf $(@D) && mkdir -p $(@D) && echo "$$tree" >$@; fi

lab-products: all standin lab-module exporter

EXPORTER := build/lab/$(LAB_KERNEL)/exporter/lab_exporter.ko

exporter: $(EXPORTER)

$(EXPORTER): $(wildcard tests/exporter/*) $(KERNEL_STAMP)
	@mkdir -p $(@D)
	scripts/buildroot -- sh -c 'make -s -C "$$KDIR" M="$$PWD/tests/exporter" MO="$$PWD/$(@D)"'
	@touch $@

LAB_SUITES += test-lab-storage test-lab-model test-lab-routes
.PHONY: test-lab test-lab-storage test-lab-model test-lab-routes test-debug test-previous bench-lab

LAB_PYTEST = $(TOOLS)/pytest -qs

test-lab-storage: lab-products
	$(LAB_PYTEST) tests/lab/test_guests.py -k storage

test-lab-model: lab-products
	@scripts/deps curl ca-certificates
	$(LAB_PYTEST) tests/lab/test_model.py

test-lab-routes: lab-products
	$(LAB_PYTEST) tests/lab/test_guests.py tests/lab/test_vm.py -k 'not storage'

# Every suite that boots a guest, whichever part it belongs to.
test-lab: lab-products
	@scripts/suites $(LAB_SUITES)

test-debug:
	@$(MAKE) test-lab LAB_KERNEL=debug

test-previous:
	@$(MAKE) test-lab LAB_KERNEL=previous

bench-lab: lab-products
	scripts/vm --no-build -- python3 tests/lab/guest/ratio.py
