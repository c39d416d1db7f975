// SPDX-License-Identifier: GPL-2.0
/*
 * A driver for the lab's emulated GPU that exports its memory as NVIDIA's open driver does, and as
 * vfio-pci does not: mapped with dma_map_resource() in runs of 64 KiB, so that the importer sees
 * scattered IOVAs; with no pin operation; and never revoked. For tests only.
 */
#include <linux/dma-buf.h>
#include <linux/dma-mapping.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/pci-p2pdma.h>
#include <linux/pci.h>
#include <linux/sizes.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/wait_bit.h>

#include "lab_exporter.h"

#define BAR 2
#define RUN SZ_64K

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
	/* Open files and dma-bufs. Unbinding waits for them, as with NVIDIA's driver. */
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
};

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
	struct sg_table *table = kzalloc(sizeof(*table), GFP_KERNEL);
	struct lab_range *range;
	struct scatterlist *run;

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
	return table;
}

static void buffer_unmap(struct dma_buf_attachment *attachment, struct sg_table *table,
			 enum dma_data_direction direction)
{
	struct buffer *buffer = attachment->dmabuf->priv;

	unmap_runs(attachment, table, direction);
	atomic_dec(&buffer->gpu->mappings);
}

static void buffer_free(struct buffer *buffer)
{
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
	return size;
}

static struct gpu *gpu_of(struct file *file)
{
	return container_of(file->private_data, struct gpu, node);
}

static long gpu_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	DEFINE_DMA_BUF_EXPORT_INFO(info);
	struct lab_export request;
	struct dma_buf *dmabuf;
	struct buffer *buffer;
	ssize_t size;
	int fd;

	if (command != LAB_EXPORT)
		return -ENOTTY;
	if (copy_from_user(&request, (void __user *)argument, sizeof(request)))
		return -EFAULT;
	if (!request.count || request.count > LAB_EXPORT_MAX_RANGES ||
	    request.flags & ~LAB_EXPORT_OUTSIDE_BAR)
		return -EINVAL;

	buffer = kzalloc(sizeof(*buffer), GFP_KERNEL);
	if (!buffer)
		return -ENOMEM;
	buffer->gpu = gpu_of(file);
	atomic_inc(&buffer->gpu->users);
	size = buffer_fill(buffer, &request);

	info.ops = &buffer_ops;
	info.size = size;
	info.flags = O_RDWR;
	info.priv = buffer;
	dmabuf = size < 0 ? ERR_PTR(size) : dma_buf_export(&info);
	if (IS_ERR(dmabuf)) {
		buffer_free(buffer);
		return PTR_ERR(dmabuf);
	}
	fd = dma_buf_fd(dmabuf, O_CLOEXEC);
	if (fd < 0)
		dma_buf_put(dmabuf);
	return fd;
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
		error = pci_p2pdma_add_resource(pdev, BAR, 0, 0);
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
MODULE_IMPORT_NS("DMA_BUF");
MODULE_LICENSE("GPL");
