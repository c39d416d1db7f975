# Installing, and the Debian packages. See docs/install.md.

HOST_SUITES += test-install
.PHONY: install uninstall deb test-install test-deb

PREFIX ?= /usr/local
install uninstall: export PREFIX := $(PREFIX)

# Under sudo, cargo is often not on the path: then what `make` left in build/ is installed.
install: $(if $(shell command -v $(CARGO)),all,build/bin/gpudio)
	@scripts/package/install

uninstall:
	@scripts/package/install --remove

deb: all
	@scripts/deps binutils xz-utils
	@scripts/package/deb

test-install: all standin
	$(TOOLS)/pytest -q tests/lab/test_install.py

# Slow: DKMS compiles the module under emulation.
test-deb: deb standin
	scripts/vm --no-build --no-module --timeout 3600 -- \
		tests/lab/guest/packages "$$(scripts/buildroot)"
