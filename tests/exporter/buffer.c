// SPDX-License-Identifier: GPL-2.0
/*
 * A driver for the lab's emulated GPU that exports its memory as NVIDIA's open driver does, and as
 * vfio-pci does not: mapped with dma_map_resource() in runs of 64 KiB, so that the importer sees
 * scattered IOVAs; with no pin operation; and never revoked. With revocable=1 it stands in for
 * vfio-pci instead, on kernels whose vfio exports nothing. For tests only.
 */
#include <linux/dma-buf.h>
#include <linux/dma-mapping.h>
#include <linux/dma-resv.h>
#include <linux/memremap.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/pci-p2pdma.h>
#include <linux/pci.h>
#include <linux/sizes.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/version.h>
#include <linux/wait_bit.h>

#include "lab_exporter.h"

#define BAR 2
#define RUN SZ_64K

/* The lab has only Debian's kernels, whose version numbers tell the truth. */
#if LINUX_VERSION_CODE < KERNEL_VERSION(7, 1, 0)
#define dma_buf_invalidate_mappings dma_buf_move_notify
#endif

static bool revocable;
module_param(revocable, bool, 0444);
MODULE_PARM_DESC(revocable, "Revoke dma-bufs on request, and when the file that made them closes");

static bool iomap_wc;
module_param(iomap_wc, bool, 0444);
MODULE_PARM_DESC(iomap_wc, "Map the BAR write-combined, as NVIDIA's driver does by default");

static bool own_pagemap;
module_param(own_pagemap, bool, 0444);
MODULE_PARM_DESC(own_pagemap, "Give the whole BAR struct pages first, as nvidia-uvm may");

static int limit_nvme_addresses(const char *text, const struct kernel_param *param)
{
	struct pci_dev *pdev = NULL;
	u64 limit;
	int error = kstrtou64(text, 0, &limit);

	while (!error && (pdev = pci_get_class(PCI_CLASS_STORAGE_EXPRESS, pdev)))
		pdev->dev.bus_dma_limit = limit;
	return error;
}
module_param_call(nvme_dma_limit, limit_nvme_addresses, NULL, NULL, 0200);
MODULE_PARM_DESC(nvme_dma_limit, "The highest DMA address of every NVMe controller, or 0 for any");

static DEFINE_IDA(numbers);

struct gpu {
	struct miscdevice node;
	struct pci_dev *pdev;
	/* Open files, and dma-bufs that cannot be revoked. Unbinding waits for them. */
	atomic_t users;
	atomic_t mappings;
	int number;
	char name[20];
};

struct buffer {
	struct gpu *gpu;
	struct lab_range *ranges;
	u32 count;
	unsigned int runs;
	/* For LAB_EXPORT_OUTSIDE_BAR: each run is a piece of system memory. */
	bool outside;
	bool bar_full;
	/* The rest is for revocable=1. `revoked` needs the reservation lock. */
	struct dma_buf *dmabuf;
	struct file *owner;
	struct list_head link;
	atomic_t mappings;
	bool revoked;
};

/* The revocable buffers whose owner is open. A dma-buf lasts until its release has left this. */
static LIST_HEAD(owned);
static DEFINE_MUTEX(owned_lock);

static void gpu_put(struct gpu *gpu)
{
	if (atomic_dec_and_test(&gpu->users))
		wake_up_var(&gpu->users);
}

static int buffer_attach(struct dma_buf *dmabuf, struct dma_buf_attachment *attachment)
{
	/* NVIDIA's exporter would treat it as one without looking. */
	if (WARN(!dev_is_pci(attachment->dev), "the importer is not a PCI device\n"))
		return -EINVAL;
	return attachment->peer2peer ? 0 : -EOPNOTSUPP;
}

static void unmap_runs(struct dma_buf_attachment *attachment, struct sg_table *table,
		       enum dma_data_direction direction)
{
	struct buffer *buffer = attachment->dmabuf->priv;
	struct scatterlist *run;
	int i;

	for_each_sgtable_dma_sg(table, run, i) {
		if (buffer->outside) {
			dma_unmap_page(attachment->dev, sg_dma_address(run), sg_dma_len(run),
				       direction);
			__free_pages(sg_page(run), get_order(RUN));
		} else {
			dma_unmap_resource(attachment->dev, sg_dma_address(run), sg_dma_len(run),
					   direction, DMA_ATTR_SKIP_CPU_SYNC);
		}
	}
	sg_free_table(table);
	kfree(table);
}

static dma_addr_t map_outside(struct device *dev, struct scatterlist *run, size_t length,
			      enum dma_data_direction direction)
{
	struct page *page = alloc_pages(GFP_KERNEL | __GFP_ZERO, get_order(RUN));
	dma_addr_t address;

	if (!page)
		return DMA_MAPPING_ERROR;
	sg_assign_page(run, page);
	address = dma_map_page(dev, page, 0, length, direction);
	if (address == DMA_MAPPING_ERROR)
		__free_pages(page, get_order(RUN));
	return address;
}

static dma_addr_t map_run(struct dma_buf_attachment *attachment, struct scatterlist *run,
			  u64 offset, size_t length, enum dma_data_direction direction)
{
	struct buffer *buffer = attachment->dmabuf->priv;

	sg_set_page(run, NULL, length, 0);
	if (buffer->outside)
		return map_outside(attachment->dev, run, length, direction);
	return dma_map_resource(attachment->dev, pci_resource_start(buffer->gpu->pdev, BAR) + offset,
				length, direction, DMA_ATTR_SKIP_CPU_SYNC);
}

static struct sg_table *buffer_map(struct dma_buf_attachment *attachment,
				   enum dma_data_direction direction)
{
	struct buffer *buffer = attachment->dmabuf->priv;
	struct lab_range *range;
	struct scatterlist *run;
	struct sg_table *table;

	if (buffer->revoked)
		return ERR_PTR(-ENODEV);
	if (buffer->bar_full)
		return ERR_PTR(-ENOMEM);
	table = kzalloc(sizeof(*table), GFP_KERNEL);
	if (!table || sg_alloc_table(table, buffer->runs, GFP_KERNEL)) {
		kfree(table);
		return ERR_PTR(-ENOMEM);
	}
	run = table->sgl;
	table->nents = 0;
	for (range = buffer->ranges; range < buffer->ranges + buffer->count; range++) {
		for (u64 done = 0; done < range->length; done += RUN) {
			size_t length = min_t(u64, RUN, range->length - done);
			dma_addr_t address =
				map_run(attachment, run, range->offset + done, length, direction);

			if (dma_mapping_error(attachment->dev, address)) {
				unmap_runs(attachment, table, direction);
				return ERR_PTR(-ENOMEM);
			}
			sg_dma_address(run) = address;
			sg_dma_len(run) = length;
			run = sg_next(run);
			table->nents++;
		}
	}
	atomic_inc(&buffer->gpu->mappings);
	atomic_inc(&buffer->mappings);
	return table;
}

static void buffer_unmap(struct dma_buf_attachment *attachment, struct sg_table *table,
			 enum dma_data_direction direction)
{
	struct buffer *buffer = attachment->dmabuf->priv;

	unmap_runs(attachment, table, direction);
	atomic_dec(&buffer->gpu->mappings);
	if (atomic_dec_and_test(&buffer->mappings))
		wake_up_var(&buffer->mappings);
}

static void buffer_free(struct buffer *buffer)
{
	mutex_lock(&owned_lock);
	list_del(&buffer->link);
	mutex_unlock(&owned_lock);
	if (!revocable)
		gpu_put(buffer->gpu);
	kvfree(buffer->ranges);
	kfree(buffer);
}

static void buffer_release(struct dma_buf *dmabuf)
{
	buffer_free(dmabuf->priv);
}

static const struct dma_buf_ops buffer_ops = {
	.attach = buffer_attach,
	.map_dma_buf = buffer_map,
	.unmap_dma_buf = buffer_unmap,
	.release = buffer_release,
};

static int buffer_pin(struct dma_buf_attachment *attachment)
{
	struct buffer *buffer = attachment->dmabuf->priv;

	return buffer->revoked ? -ENODEV : 0;
}

static void buffer_unpin(struct dma_buf_attachment *attachment)
{
}

static const struct dma_buf_ops revocable_ops = {
	.attach = buffer_attach,
	.pin = buffer_pin,
	.unpin = buffer_unpin,
	.map_dma_buf = buffer_map,
	.unmap_dma_buf = buffer_unmap,
	.release = buffer_release,
};

enum revocation { RESTORE, REVOKE, REVOKE_FOR_GOOD };

/* As vfio-pci does, it tells the importers and then waits until they have unmapped. */
static void revoke_buffers(struct file *owner, enum revocation what)
{
	struct buffer *buffer, *next;

	mutex_lock(&owned_lock);
	list_for_each_entry_safe(buffer, next, &owned, link) {
		if (buffer->owner != owner)
			continue;
		dma_resv_lock(buffer->dmabuf->resv, NULL);
		buffer->revoked = what != RESTORE;
		if (buffer->revoked)
			dma_buf_invalidate_mappings(buffer->dmabuf);
		dma_resv_unlock(buffer->dmabuf->resv);
		if (what != RESTORE)
			wait_var_event(&buffer->mappings, !atomic_read(&buffer->mappings));
		if (what == REVOKE_FOR_GOOD)
			list_del_init(&buffer->link);
	}
	mutex_unlock(&owned_lock);
}

/* Takes the request's ranges, and returns their size in all. */
static ssize_t buffer_fill(struct buffer *buffer, const struct lab_export *request)
{
	u64 limit = pci_resource_len(buffer->gpu->pdev, BAR);
	struct lab_range *range;
	ssize_t size = 0;

	range = vmemdup_array_user(u64_to_user_ptr(request->ranges), request->count, sizeof(*range));
	if (IS_ERR(range))
		return PTR_ERR(range);
	buffer->ranges = range;
	buffer->count = request->count;
	for (; range < buffer->ranges + buffer->count; range++) {
		if (!range->length || !PAGE_ALIGNED(range->offset | range->length) ||
		    range->offset > limit || range->length > limit - range->offset)
			return -EINVAL;
		size += range->length;
		buffer->runs += DIV_ROUND_UP(range->length, RUN);
		if (size > limit)
			return -EINVAL;
	}
	buffer->outside = request->flags & LAB_EXPORT_OUTSIDE_BAR;
	buffer->bar_full = request->flags & LAB_EXPORT_BAR_FULL;
	return size;
}

static struct gpu *gpu_of(struct file *file)
{
	return container_of(file->private_data, struct gpu, node);
}

static long gpu_export(struct file *file, unsigned long argument)
{
	DEFINE_DMA_BUF_EXPORT_INFO(info);
	struct lab_export request;
	struct dma_buf *dmabuf;
	struct buffer *buffer;
	ssize_t size;
	int fd;

	if (copy_from_user(&request, (void __user *)argument, sizeof(request)))
		return -EFAULT;
	if (!request.count || request.count > LAB_EXPORT_MAX_RANGES ||
	    request.flags & ~(LAB_EXPORT_OUTSIDE_BAR | LAB_EXPORT_BAR_FULL | LAB_EXPORT_READ_ONLY))
		return -EINVAL;

	buffer = kzalloc(sizeof(*buffer), GFP_KERNEL);
	if (!buffer)
		return -ENOMEM;
	buffer->gpu = gpu_of(file);
	INIT_LIST_HEAD(&buffer->link);
	if (!revocable)
		atomic_inc(&buffer->gpu->users);
	size = buffer_fill(buffer, &request);

	info.ops = revocable ? &revocable_ops : &buffer_ops;
	info.size = size;
	info.flags = request.flags & LAB_EXPORT_READ_ONLY ? O_RDONLY : O_RDWR;
	info.priv = buffer;
	dmabuf = size < 0 ? ERR_PTR(size) : dma_buf_export(&info);
	if (IS_ERR(dmabuf)) {
		buffer_free(buffer);
		return PTR_ERR(dmabuf);
	}
	if (revocable) {
		buffer->dmabuf = dmabuf;
		buffer->owner = file;
		mutex_lock(&owned_lock);
		list_add(&buffer->link, &owned);
		mutex_unlock(&owned_lock);
	}
	fd = dma_buf_fd(dmabuf, O_CLOEXEC);
	if (fd < 0)
		dma_buf_put(dmabuf);
	return fd;
}

static long gpu_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	if (command == LAB_EXPORT)
		return gpu_export(file, argument);
	if (command != LAB_REVOKE || !revocable)
		return -ENOTTY;
	revoke_buffers(file, argument ? REVOKE : RESTORE);
	return 0;
}

static int gpu_mmap(struct file *file, struct vm_area_struct *vma)
{
	struct pci_dev *pdev = gpu_of(file)->pdev;

	vma->vm_page_prot = iomap_wc ? pgprot_writecombine(vma->vm_page_prot) :
				       pgprot_noncached(vma->vm_page_prot);
	return vm_iomap_memory(vma, pci_resource_start(pdev, BAR), pci_resource_len(pdev, BAR));
}

static int gpu_open(struct inode *inode, struct file *file)
{
	atomic_inc(&gpu_of(file)->users);
	return 0;
}

static int gpu_release(struct inode *inode, struct file *file)
{
	revoke_buffers(file, REVOKE_FOR_GOOD);
	gpu_put(gpu_of(file));
	return 0;
}

static const struct file_operations gpu_fops = {
	.owner = THIS_MODULE,
	.open = gpu_open,
	.release = gpu_release,
	.mmap = gpu_mmap,
	.unlocked_ioctl = gpu_ioctl,
};

/* /sys/class/misc/lab-gpuN/mappings: how many attachments are mapped now. */
static ssize_t mappings_show(struct device *dev, struct device_attribute *attribute, char *page)
{
	struct gpu *gpu = container_of(dev_get_drvdata(dev), struct gpu, node);

	return sysfs_emit(page, "%d\n", atomic_read(&gpu->mappings));
}
static DEVICE_ATTR_RO(mappings);

static struct attribute *gpu_attrs[] = { &dev_attr_mappings.attr, NULL };
ATTRIBUTE_GROUPS(gpu);

static int add_own_pagemap(struct pci_dev *pdev)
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

static int gpu_probe(struct pci_dev *pdev, const struct pci_device_id *id)
{
	struct gpu *gpu = devm_kzalloc(&pdev->dev, sizeof(*gpu), GFP_KERNEL);
	int error;

	if (!gpu)
		return -ENOMEM;
	error = pcim_enable_device(pdev) ?: dma_set_mask_and_coherent(&pdev->dev, DMA_BIT_MASK(47));
	if (error)
		return error;
	if (own_pagemap) {
		error = add_own_pagemap(pdev);
		if (error)
			return error;
	}
	if (iomap_wc && !devm_ioremap_wc(&pdev->dev, pci_resource_start(pdev, BAR),
					 pci_resource_len(pdev, BAR)))
		return -ENOMEM;

	gpu->number = ida_alloc(&numbers, GFP_KERNEL);
	if (gpu->number < 0)
		return gpu->number;
	snprintf(gpu->name, sizeof(gpu->name), "lab-gpu%d", gpu->number);
	gpu->pdev = pdev;
	gpu->node = (struct miscdevice){
		.minor = MISC_DYNAMIC_MINOR,
		.name = gpu->name,
		.fops = &gpu_fops,
		.parent = &pdev->dev,
		.groups = gpu_groups,
		.mode = 0666,
	};
	pci_set_drvdata(pdev, gpu);
	error = misc_register(&gpu->node);
	if (error)
		ida_free(&numbers, gpu->number);
	return error;
}

static void gpu_remove(struct pci_dev *pdev)
{
	struct gpu *gpu = pci_get_drvdata(pdev);

	misc_deregister(&gpu->node);
	wait_var_event(&gpu->users, !atomic_read(&gpu->users));
	ida_free(&numbers, gpu->number);
}

static const struct pci_device_id ivshmem[] = { { PCI_DEVICE(0x1af4, 0x1110) }, {} };

static struct pci_driver gpu_driver = {
	.name = KBUILD_MODNAME,
	.id_table = ivshmem,
	.probe = gpu_probe,
	.remove = gpu_remove,
};
module_pci_driver(gpu_driver);

MODULE_DESCRIPTION("A dma-buf exporter like NVIDIA's, for gpudio's tests");
MODULE_INFO(import_ns, "DMA_BUF");
MODULE_LICENSE("GPL");
