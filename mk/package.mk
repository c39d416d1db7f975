# Installing, and the Debian and RPM packages. See docs/install.md.

HOST_SUITES += test-install
.PHONY: install uninstall deb rpm test-install test-deb test-rpm

PREFIX ?= /usr/local
install uninstall: export PREFIX := $(PREFIX)

# Under sudo, cargo is often not on the path: then what `make` left in build/ is installed.
## install into PREFIX (/usr/local), under DESTDIR
install: $(if $(shell command -v $(CARGO)),all,build/bin/gpudio)
	@scripts/package/install

## remove what install put there
uninstall:
	@scripts/package/install --remove

# The module is for x86-64 alone.
PACKAGED := all $(if $(filter x86_64,$(shell uname -m)),module-object)

## build the RPM packages into dist/
rpm: $(PACKAGED)
	@command -v rpmbuild >/dev/null || scripts/deps rpm
	@scripts/package/rpm

## build the Debian packages into dist/
deb: $(PACKAGED)
	@scripts/deps binutils xz-utils
	@scripts/package/deb

test-install: all standin
	$(TOOLS)/pytest -q tests/lab/test_install.py tests/lab/test_check_kernel.py

# This is slow, because DKMS compiles the module under emulation.
test-deb: deb standin
	$(MAKE) exporter LAB_KERNEL=6.12
	scripts/vm --kernel 6.12 --no-build --no-module --timeout 3600 -- \
		tests/lab/guest/packages "$$(scripts/buildroot --kernel 6.12)"

test-rpm: rpm
	$(TOOLS)/pytest -q tests/lab/test_rpm.py
