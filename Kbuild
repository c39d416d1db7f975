# SPDX-License-Identifier: GPL-2.0

obj-m := gpudio.o
gpudio-y := kmod/driver.o kmod/sys/helpers.o

# Only Rust calls the helpers, so they have no prototypes.
CFLAGS_kmod/sys/helpers.o := -Wno-missing-prototypes -Wno-missing-declarations

# Bindings for what the kernel crate's own lack; kmod/sys/bindings.rs includes them.
gpudio_bindings := kmod/sys/bindings_generated.rs
export GPUDIO_BINDINGS := $(abspath $(obj)/$(gpudio_bindings))
targets += $(gpudio_bindings)

quiet_cmd_gpudio_bindgen = BINDGEN $@
      cmd_gpudio_bindgen = mkdir -p $(@D); \
	$(BINDGEN) $< $(shell grep -v '^\#' $(src)/kmod/sys/bindgen_parameters) -o $@ -- \
	$(NOSTDINC_FLAGS) $(LINUXINCLUDE) -include $(srctree)/include/linux/compiler_types.h \
	$(filter -D% -std=% -fms-% -funsigned-char -fshort-wchar,$(KBUILD_CPPFLAGS) $(KBUILD_CFLAGS)) \
	-w -fno-builtin -D__BINDGEN__ -DMODULE -DKBUILD_MODNAME='"gpudio"' -DKBUILD_MODFILE='"gpudio"'

$(obj)/$(gpudio_bindings): $(src)/kmod/sys/helpers.c $(src)/kmod/uapi/gpudio.h \
		$(src)/kmod/sys/bindgen_parameters $(objtree)/include/generated/autoconf.h FORCE
	$(call if_changed,gpudio_bindgen)

$(obj)/kmod/driver.o: $(obj)/$(gpudio_bindings)
