/* SPDX-License-Identifier: GPL-2.0 */
/* What the exporter's files share. */
#ifndef GPU_H
#define GPU_H

#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/pci.h>
#include <linux/sizes.h>
#include <linux/version.h>

#include "lab_exporter.h"

#define BAR 2
#define RUN SZ_64K

/* The lab has only Debian's kernels, whose version numbers tell the truth. */
#define LINUX_FROM(major, minor) (LINUX_VERSION_CODE >= KERNEL_VERSION(major, minor, 0))

extern bool revocable;
extern unsigned int series;

struct gpu {
	struct miscdevice node;
	struct pci_dev *pdev;
	/* Open files, and dma-bufs that cannot be revoked. Unbinding waits for them. */
	atomic_t users;
	atomic_t mappings;
	int number;
	char name[20];
};

static inline struct gpu *gpu_of(struct file *file)
{
	return container_of(file->private_data, struct gpu, node);
}

/* gpu.c */
bool is_gpu(struct pci_dev *pdev);
void gpu_put(struct gpu *gpu);

/* bar.c */
int bar_map_objects(struct pci_dev *pdev);
int bar_mmap(struct file *file, struct vm_area_struct *vma);
int bar_add_pagemap(struct pci_dev *pdev);
int bar_remove_pagemap(struct pci_dev *pdev);

/* buffer.c */
enum revocation { RESTORE, REVOKE, REVOKE_FOR_GOOD };

long buffer_export(struct file *file, unsigned long argument);
void revoke_buffers(struct file *owner, enum revocation what);

#endif
