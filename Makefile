# `make help` lists the targets. It prints each `## ` comment with the rule on the line below it.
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

# $(call place,SOURCE,DEST): running programs keep the old file; an identical DEST is left alone.
place = install -C -D $(1) $(2)

# Inside a recipe: the folder of pytest, ruff, mypy and shellcheck.
TOOLS = "$$(scripts/venv tools scripts/requirements.txt)/bin"

LINTS :=
HOST_SUITES :=
LAB_SUITES :=
include $(wildcard mk/*.mk)

.PHONY: all help demo deps test lint test-host clean

## build the command and the library into build/ (the default)
all:
	@command -v cc >/dev/null || scripts/deps gcc libc6-dev
	$(CARGO) build --profile $(PROFILE) -p gpudio-tools -p gpudio-cufile
	@$(call place,$(CARGO_OUT)/gpudio,build/bin/gpudio)
	@$(call place,$(CARGO_OUT)/libcufile.so,build/lib/libcufile.so.0)
	@install -C -D -m 644 userlib/python/package/gpudio/_switch/startup/sitecustomize.py \
		build/lib/startup/sitecustomize.py
	@test -L build/lib/libcufile.so || ln -s libcufile.so.0 build/lib/libcufile.so

## this list
help:
	@awk '/^## / { about = substr($$0, 4); getline; sub(/:.*/, ""); \
		printf "%-20s %s\n", $$0, about }' $(MAKEFILE_LIST) | LC_ALL=C sort

## copy FILE, or random data, through a real GPU or else an emulated one
demo: all
	@scripts/demo $(if $(FILE),"$$FILE")

deps:
	@scripts/deps gcc g++ libc6-dev pkg-config python3 python3-venv python3-dev \
		binutils curl ca-certificates xz-utils

# From an empty cache the lab takes minutes to set up, on one core. The host's suites run meanwhile.
## run the linters, the host suites and the lab suites
test: deps
	@scripts/suites lab-modules test-host module-tests; host=$$?; \
		scripts/suites $(LAB_SUITES) $(LINTS) && exit $$host

## run the suites that boot no guest
test-host: deps all standin cufile-tests
	@scripts/suites $(HOST_SUITES)

## run every linter
lint: deps
	@scripts/suites $(LINTS)

## remove build/, dist/ and cargo's output
clean:
	rm -rf build dist
	$(CARGO) clean
