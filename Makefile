# make            the command and the library, in build/
# make demo       copies FILE through GPU memory: on a real GPU if there is one, else in the lab
# make test       the linters, the host suites and the lab suites
# make module     the kernel module, for the running kernel or KDIR
# make install    into PREFIX, under DESTDIR
#
# Each part keeps its own rules in mk/, and adds its checks to LINTS, HOST_SUITES or LAB_SUITES.

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
MAKEFLAGS += --no-print-directory

CARGO ?= cargo
PROFILE ?= release
CARGO_OUT := $(or $(CARGO_TARGET_DIR),target)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
LAB_KERNEL ?= newest
export LAB_KERNEL

# $(call place,SOURCE,DEST): programs that are running keep the old file; a like one is left alone.
place = install -C -D $(1) $(2)

# Inside a recipe: the folder of pytest, ruff, mypy and shellcheck.
TOOLS = "$$(scripts/venv tools scripts/requirements.txt)/bin"

LINTS :=
HOST_SUITES :=
LAB_SUITES :=
include $(wildcard mk/*.mk)

.PHONY: all demo deps test lint test-host clean

all:
	@command -v cc >/dev/null || scripts/deps gcc libc6-dev
	$(CARGO) build --profile $(PROFILE) -p gpudio-tools -p gpudio-cufile
	@$(call place,$(CARGO_OUT)/gpudio,build/bin/gpudio)
	@$(call place,$(CARGO_OUT)/libcufile.so,build/lib/libcufile.so.0)
	@test -L build/lib/libcufile.so || ln -s libcufile.so.0 build/lib/libcufile.so

demo: all
	@scripts/demo $(if $(FILE),"$$FILE")

deps:
	@scripts/deps gcc g++ libc6-dev pkg-config python3 python3-venv python3-dev \
		binutils curl ca-certificates xz-utils

# From an empty cache the lab takes minutes to set up, on one core. The host's suites run meanwhile.
test: deps
	@scripts/suites lab-modules test-host module-tests; host=$$?; \
		scripts/suites $(LAB_SUITES) $(LINTS) && exit $$host

test-host: deps all standin
	@scripts/suites $(HOST_SUITES)

lint: deps
	@scripts/suites $(LINTS)

clean:
	rm -rf build dist
	$(CARGO) clean
