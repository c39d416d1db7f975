// SPDX-License-Identifier: GPL-2.0
/* Importing dma-bufs. */

#include "compat.h"

#include <linux/dma-buf.h>
#include <linux/dma-resv.h>
#include <linux/module.h>
#include <linux/pci.h>

/*
 * MODULE_IMPORT_NS() takes a bare word before 6.13 and a string from then on, so this uses what
 * both expand to.
 */
MODULE_INFO(import_ns, "DMA_BUF");

struct dma_buf *gpudio_dma_buf_get(int fd)
{
	return dma_buf_get(fd);
}

void gpudio_dma_buf_put(struct dma_buf *buffer)
{
	dma_buf_put(buffer);
}

u64 gpudio_dma_buf_size(struct dma_buf *buffer)
{
	return buffer->size;
}

struct file *gpudio_dma_buf_file(struct dma_buf *buffer)
{
	return buffer->file;
}

void gpudio_dma_buf_lock(struct dma_buf *buffer)
{
	dma_resv_lock(buffer->resv, NULL);
}

void gpudio_dma_buf_unlock(struct dma_buf *buffer)
{
	dma_resv_unlock(buffer->resv);
}

int gpudio_dma_buf_wait(struct dma_buf *buffer)
{
#ifdef HAVE_DMA_RESV_USAGE
	enum dma_resv_usage fences = DMA_RESV_USAGE_KERNEL;
#else
	/* Wait only for the exclusive fence, which covers the exporter's own work. */
	bool fences = false;
#endif

	return min(dma_resv_wait_timeout(buffer->resv, fences, true, MAX_SCHEDULE_TIMEOUT), 0L);
}

static void revoke(struct dma_buf_attachment *attachment)
{
	const struct gpudio_importer *importer = attachment->importer_priv;

	importer->revoke(importer);
}

static const struct dma_buf_attach_ops operations = {
	.allow_peer2peer = true,
#ifdef HAVE_INVALIDATE_MAPPINGS
	.invalidate_mappings = revoke,
#else
	.move_notify = revoke,
#endif
};

struct dma_buf_attachment *gpudio_dma_buf_attach(struct dma_buf *buffer, struct pci_dev *pdev,
						 const struct gpudio_importer *importer)
{
	return dma_buf_dynamic_attach(buffer, &pdev->dev, &operations, (void *)importer);
}

void gpudio_dma_buf_detach(struct dma_buf *buffer, struct dma_buf_attachment *attachment)
{
	dma_buf_detach(buffer, attachment);
}

int gpudio_dma_buf_pin(struct dma_buf_attachment *attachment)
{
	return dma_buf_pin(attachment);
}

void gpudio_dma_buf_unpin(struct dma_buf_attachment *attachment)
{
	dma_buf_unpin(attachment);
}

struct sg_table *gpudio_dma_buf_map(struct dma_buf_attachment *attachment)
{
	return dma_buf_map_attachment(attachment, DMA_BIDIRECTIONAL);
}

void gpudio_dma_buf_unmap(struct dma_buf_attachment *attachment, struct sg_table *table)
{
	dma_buf_unmap_attachment(attachment, table, DMA_BIDIRECTIONAL);
}

struct scatterlist *gpudio_sg_first(struct sg_table *table, u32 *count)
{
	*count = table->nents;
	return table->sgl;
}

struct scatterlist *gpudio_sg_read(struct scatterlist *entry, u64 *address, u32 *len)
{
	*address = sg_dma_address(entry);
	*len = sg_dma_len(entry);
	return sg_next(entry);
}
