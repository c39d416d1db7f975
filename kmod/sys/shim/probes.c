// SPDX-License-Identifier: GPL-2.0
/*
 * Compile tests. Kbuild compiles this file once for each PROBE_NAME, and defines HAVE_NAME if that
 * succeeds. Version numbers would not do: RHEL 9.6's "5.14" has the block layer of 6.11.
 *
 * The comments name the first mainline kernel that passes. Where a test fails by mistake, the
 * shim's other branch either is right on every kernel or does not compile.
 */

#if defined(PROBE_TWO_ARGUMENT_KI_COMPLETE) /* 5.16 */
#include <linux/fs.h>
void probe(struct kiocb *iocb) { iocb->ki_complete(iocb, 0); }

#elif defined(PROBE_RW_VERIFY_AREA) /* 5.18, which exports it too */
#include <linux/fs.h>
void *probe = rw_verify_area;

#elif defined(PROBE_DMA_RESV_USAGE) /* 5.19 */
#include <linux/dma-resv.h>
int probe = DMA_RESV_USAGE_KERNEL;

#elif defined(PROBE_P2PDMA_IN_DMA_API) /* 6.0 */
#include <linux/dma-mapping.h>
void *probe = dma_pci_p2pdma_supported;

#elif defined(PROBE_STATX_DIOALIGN) /* 6.1 */
#include <linux/stat.h>
u32 probe(struct kstat *stat) { return stat->dio_offset_align; }

#elif defined(PROBE_MAPPING_STABLE_WRITES) /* 6.7 */
#include <linux/pagemap.h>
void *probe = mapping_stable_writes;

#elif defined(PROBE_KERNFS_RCU_PARENT) /* 6.15 */
#include <linux/kernfs.h>
void *probe(struct kernfs_node *node) { return &node->__parent; }

#elif defined(PROBE_FILE_KATTR) /* 6.17 */
#include <linux/fs.h>
#include <linux/fileattr.h>
struct file_kattr probe;

#elif defined(PROBE_WQ_PERCPU) /* 6.17 */
#include <linux/workqueue.h>
int probe = WQ_PERCPU;

#elif defined(PROBE_ONE_ARGUMENT_GET_DEV_PAGEMAP) /* 6.18 */
#include <linux/mm.h>
#include <linux/memremap.h>
void *probe(void) { return get_dev_pagemap(0); }

#elif defined(PROBE_INVALIDATE_MAPPINGS) /* 7.1 */
#include <linux/dma-buf.h>
void *probe(struct dma_buf_attach_ops *ops) { return ops->invalidate_mappings; }

#else
#error "no such probe"
#endif
