// SPDX-License-Identifier: GPL-2.0
/* The dma-bufs: who may attach, how they are mapped, and which error says what, for each series. */
#include <linux/dma-buf.h>
#include <linux/dma-mapping.h>
#include <linux/dma-resv.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/wait_bit.h>

#include "gpu.h"

#if !LINUX_FROM(7, 1)
#define dma_buf_invalidate_mappings dma_buf_move_notify
#endif

/* From 580 on, NVIDIA's driver chooses among these by the chipset, or by an option. */
static char *peers = "any";
module_param(peers, charp, 0444);
MODULE_PARM_DESC(peers, "Who may attach: any, none, or bridged: those that share a bridge with the GPU");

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

static bool share_a_bridge(struct pci_dev *gpu, struct pci_dev *importer)
{
	while ((gpu = pci_upstream_bridge(gpu)))
		for (struct pci_dev *above = importer; (above = pci_upstream_bridge(above));)
			if (above == gpu)
				return true;
	return false;
}

static int buffer_attach(struct dma_buf *dmabuf, struct dma_buf_attachment *attachment)
{
	struct buffer *buffer = dmabuf->priv;
	struct pci_dev *importer = to_pci_dev(attachment->dev);

	if (!attachment->peer2peer)
		return -EOPNOTSUPP;
	if (revocable || series < 580)
		return 0;
	/* 580 to 595 would use it as a PCI function without looking. */
	if (!dev_is_pci(attachment->dev))
		return WARN(series < 615, "the importer is not a PCI device\n") ? -EINVAL : 0;
	if (series >= 615 && is_gpu(importer))
		return -ENOTSUPP;
	if (!strcmp(peers, "bridged"))
		return share_a_bridge(buffer->gpu->pdev, importer) ? 0 : -ENOTSUPP;
	return strcmp(peers, "any") ? -ENOTSUPP : 0;
}

/* On Linux 7.3 the earlier series go round the DMA API. */
static bool gives_bus_addresses(void)
{
	return !revocable && series < 615 && LINUX_FROM(7, 3);
}

/* The earlier series give no errno, and the dma-buf core then says ENOMEM. */
static struct sg_table *map_failure(void)
{
	return series < 615 ? NULL : ERR_PTR(-EIO);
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
		} else if (!gives_bus_addresses()) {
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
	if (gives_bus_addresses())
		return pci_bus_address(buffer->gpu->pdev, BAR) + offset;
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
		return map_failure();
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
				return map_failure();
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

/* As vfio-pci does, it tells the importers and then waits until they have unmapped. */
void revoke_buffers(struct file *owner, enum revocation what)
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

long buffer_export(struct file *file, unsigned long argument)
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
