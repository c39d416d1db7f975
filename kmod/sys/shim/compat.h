/* SPDX-License-Identifier: GPL-2.0 */
/* What this kernel has, and whether the module can be safe on it. Every C file starts with this. */
#ifndef GPUDIO_COMPAT_H
#define GPUDIO_COMPAT_H

#include <linux/build_bug.h>
#include <linux/kernel.h>

#include "gpudio_features.h"
#include "shim.h"

/* For tests: act as on 5.15, where the older way works on this kernel too. */
#ifdef GPUDIO_FALLBACKS
#undef HAVE_MAPPING_STABLE_WRITES
#undef HAVE_RW_VERIFY_AREA
#undef HAVE_STATX_DIOALIGN
#endif

/*
 * What becomes of a request that mixes host and peer pages, as merged bios do:
 *
 * - Without CONFIG_PCI_P2PDMA all pages are mapped alike, so it is right.
 * - Before 6.0 NVMe maps all of it as its first page calls for, and loses data. Only a priority
 *   keeps bios apart there, and a cgroup replaces that where the module cannot see it.
 * - From 6.0 to 6.16 the DMA API looks at each segment, so it is right.
 * - From 6.17, which adds this header, the first page decides again. But bios that are built from
 *   a kvec get REQ_NOMERGE, and the block layer can be asked for the final priority.
 */
#if __has_include(<linux/blk-mq-dma.h>)
#define FIRST_PAGE_DECIDES_MAPPING
#elif defined(CONFIG_PCI_P2PDMA) && !defined(HAVE_P2PDMA_IN_DMA_API)
#error "gpudio.ko cannot be built: this kernel has CONFIG_PCI_P2PDMA as it was before Linux 6.0 and RHEL 9.2, where GPU I/O that merges with host I/O loses data. Use a later kernel, or one without that option"
#endif

/* Checks that a kernel's type fits in the room that Rust sets aside for it. */
#define FITS(type, storage)                                                                         \
	static_assert(sizeof(type) <= sizeof(storage) && __alignof__(type) <= __alignof__(storage), \
		      "shim.h sets aside too little storage for " #type)

#endif
