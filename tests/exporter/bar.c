// SPDX-License-Identifier: GPL-2.0
/* The CPU's view of the BAR: mappings with their cache types, and nvidia-uvm's pagemap. */
#include <linux/io.h>
#include <linux/memremap.h>
#include <linux/module.h>
#include <linux/pci-p2pdma.h>

#include "gpu.h"

static bool iomap_wc = true;
module_param(iomap_wc, bool, 0444);
MODULE_PARM_DESC(iomap_wc, "Map memory write-combined; 0 is NVIDIA's RmForceDisableIomapWC=1");

/*
 * NVIDIA's driver maps the BAR object by object: a doorbell uncached, and memory write-combined.
 * Up to 575 they lie among the users' buffers. Later series keep the start of the BAR for a fixed
 * mapping of all the GPU's memory, and put such objects after it.
 */
int bar_map_objects(struct pci_dev *pdev)
{
	u64 doorbell = series < 580 ? pci_resource_start(pdev, BAR) + SZ_1M :
				      pci_resource_end(pdev, BAR) + 1 - 3 * SZ_1M;
	u64 memory = doorbell + SZ_2M;

	if (revocable || pci_resource_len(pdev, BAR) < SZ_4M)
		return 0;
	if (!devm_ioremap(&pdev->dev, doorbell, RUN))
		return -ENOMEM;
	return (iomap_wc ? devm_ioremap_wc : devm_ioremap)(&pdev->dev, memory, RUN) ? 0 : -ENOMEM;
}

static vm_fault_t bar_fault(struct vm_fault *fault)
{
	struct vm_area_struct *vma = fault->vma;
	unsigned long first = PHYS_PFN(pci_resource_start(gpu_of(vma->vm_file)->pdev, BAR));
	unsigned long end = min(fault->address + RUN, vma->vm_end);
	vm_fault_t result = VM_FAULT_NOPAGE;

	for (unsigned long at = fault->address; at < end && result == VM_FAULT_NOPAGE; at += PAGE_SIZE)
		result = vmf_insert_pfn(vma, at, first + fault->pgoff + PHYS_PFN(at - fault->address));
	return result;
}

static const struct vm_operations_struct bar_vm_ops = { .fault = bar_fault };

/*
 * This mapping stands for the GPU's own access to its memory, of which the PAT knows nothing. So it
 * is filled by faults, which reserve no cache type.
 */
int bar_mmap(struct file *file, struct vm_area_struct *vma)
{
	unsigned long pages = PHYS_PFN(pci_resource_len(gpu_of(file)->pdev, BAR));
	unsigned long flags = VM_IO | VM_PFNMAP | VM_DONTEXPAND | VM_DONTDUMP;

	if (!(vma->vm_flags & VM_SHARED) || vma->vm_pgoff > pages ||
	    vma_pages(vma) > pages - vma->vm_pgoff)
		return -EINVAL;
#if LINUX_FROM(6, 3)
	vm_flags_set(vma, flags);
#else
	vma->vm_flags |= flags;
#endif
	vma->vm_ops = &bar_vm_ops;
	return 0;
}

int bar_add_pagemap(struct pci_dev *pdev)
{
	struct dev_pagemap *map;

	if (IS_ENABLED(CONFIG_PCI_P2PDMA))
		return pci_p2pdma_add_resource(pdev, BAR, 0, 0);
	map = devm_kzalloc(&pdev->dev, sizeof(*map), GFP_KERNEL);
	if (!map)
		return -ENOMEM;
	map->type = MEMORY_DEVICE_PCI_P2PDMA;
	map->range = (struct range){ pci_resource_start(pdev, BAR), pci_resource_end(pdev, BAR) };
	map->nr_range = 1;
	return PTR_ERR_OR_ZERO(devm_memremap_pages(&pdev->dev, map));
}

/* Like nvidia-uvm's, this waits until no one holds the pagemap. */
int bar_remove_pagemap(struct pci_dev *pdev)
{
	unsigned long first = PHYS_PFN(pci_resource_start(pdev, BAR));
#if LINUX_FROM(6, 18)
	struct dev_pagemap *map = get_dev_pagemap(first);
#else
	struct dev_pagemap *map = get_dev_pagemap(first, NULL);
#endif

	if (!map)
		return -ENOENT;
	put_dev_pagemap(map);
	devm_memunmap_pages(&pdev->dev, map);
	return 0;
}
