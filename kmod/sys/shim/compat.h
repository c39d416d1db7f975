/* SPDX-License-Identifier: GPL-2.0 */
/* What this kernel has, and whether the module can be safe on it. Every C file starts with this. */
#ifndef GPUDIO_COMPAT_H
#define GPUDIO_COMPAT_H

#include <linux/build_bug.h>
#include <linux/kernel.h>

#include "gpudio_features.h"
#include "shim.h"

/* Tests define GPUDIO_FALLBACKS to run the code for Linux 5.15 on a later kernel. */
#ifdef GPUDIO_FALLBACKS
#undef HAVE_MAPPING_STABLE_WRITES
#undef HAVE_RW_VERIFY_AREA
#undef HAVE_STATX_DIOALIGN
#endif

/*
 * When a bio of host pages merges with one of peer pages, the request has both kinds. Kernels
 * differ in how they map such a request for DMA:
 *
 * - Without CONFIG_PCI_P2PDMA all pages are mapped alike, which is correct.
 * - Before 6.0 NVMe maps the whole request as its first page calls for, and loses data. Only a
 *   priority keeps bios apart there, and a cgroup can replace that without the module's knowledge.
 * - From 6.0 to 6.16 the DMA API looks at each segment, which is correct.
 * - From 6.17, which adds blk-mq-dma.h, the first page decides again. But bios that are built from
 *   a kvec get REQ_NOMERGE, and the module can ask the block layer for the final priority.
 */
#if __has_include(<linux/blk-mq-dma.h>)
#define FIRST_PAGE_DECIDES_MAPPING
#elif defined(CONFIG_PCI_P2PDMA) && !defined(HAVE_P2PDMA_IN_DMA_API)
#error "gpudio.ko cannot be built: this kernel has CONFIG_PCI_P2PDMA as it was before Linux 6.0 and RHEL 9.2, where GPU I/O that merges with host I/O loses data. Use a later kernel, or one without that option"
#endif

/* Checks that a kernel type fits in the opaque storage that shim.h declares for it. */
#define FITS(type, storage)                                                                         \
	static_assert(sizeof(type) <= sizeof(storage) && __alignof__(type) <= __alignof__(storage), \
		      "shim.h sets aside too little storage for " #type)

#endif
