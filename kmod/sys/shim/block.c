// SPDX-License-Identifier: GPL-2.0
/* Block devices. */

#include "compat.h"

#include <linux/bio.h>
#include <linux/blkdev.h>
#include <linux/device.h>
#include <linux/kernfs.h>
#if __has_include(<linux/blk-integrity.h>)
#include <linux/blk-integrity.h>
#endif

FITS(struct class_dev_iter, struct gpudio_bdev_cursor);
FITS(struct blk_plug, struct gpudio_plug);

static struct block_device *hold(struct block_device *bdev)
{
	get_device(&bdev->bd_device);
	return bdev;
}

int gpudio_lookup_bdev(const char *path, u32 *number)
{
	return lookup_bdev(path, number);
}

/*
 * RCU makes it safe to follow dir->priv. A device is removed from sysfs before it is released, and
 * a block device is part of an inode, which is freed a grace period after that.
 */
struct block_device *gpudio_bdev_of_dir(struct kernfs_node *dir)
{
	struct kobject *object = NULL;

	rcu_read_lock();
	if (gpudio_kernfs_is_linked(dir))
		object = kobject_get_unless_zero(dir->priv);
	rcu_read_unlock();
	return object ? dev_to_bdev(kobj_to_dev(object)) : NULL;
}

/* kobj.sd is only compared, never followed: before 6.8 its node may be freed at any moment. */
bool gpudio_bdev_has_dir(struct block_device *bdev, struct kernfs_node *dir)
{
	return READ_ONCE(bdev->bd_device.kobj.sd) == dir;
}

struct block_device *gpudio_bdev_whole(struct block_device *bdev)
{
	return hold(bdev->bd_disk->part0);
}

void gpudio_bdev_put(struct block_device *bdev)
{
	put_device(&bdev->bd_device);
}

const char *gpudio_bdev_name(struct block_device *bdev)
{
	return dev_name(&bdev->bd_device);
}

void gpudio_bdev_info(struct block_device *bdev, struct gpudio_bdev_info *info)
{
	struct request_queue *queue = bdev_get_queue(bdev);

	*info = (struct gpudio_bdev_info){
		.diskseq = READ_ONCE(bdev->bd_disk->diskseq),
		.number = bdev->bd_device.devt,
		.block_size = bdev_logical_block_size(bdev),
		.dma_alignment_mask = queue_dma_alignment(queue),
		.p2pdma = blk_queue_pci_p2pdma(queue),
#ifdef blk_queue_nowait
		.nowait = blk_queue_nowait(queue),
#else
		.nowait = bdev_nowait(bdev),
#endif
#ifdef blk_queue_stable_writes
		.stable_writes = blk_queue_stable_writes(queue),
#else
		.stable_writes = bdev_stable_writes(bdev),
#endif
		.integrity = bdev_get_integrity(bdev),
		.zoned = bdev_is_zoned(bdev),
	};
}

#ifdef FIRST_PAGE_DECIDES_MAPPING
/*
 * A cgroup's priority policy is private to the block layer. So this submits an empty bio and reads
 * its priority back. The block layer rejects REQ_OP_DRV_IN straight after it has applied the
 * policy, so no driver sees the bio.
 */
u16 gpudio_bdev_effective_ioprio(struct block_device *bdev)
{
	struct bio bio;
	u16 priority;

	/*
	 * bio_init() attaches no cgroup to a REQ_OP_DRV_IN bio, and the policy would then oops. So
	 * the bio starts as a read.
	 */
	bio_init(&bio, bdev, NULL, 0, REQ_OP_READ);
	bio.bi_opf = REQ_OP_DRV_IN;
	submit_bio_wait(&bio);
	priority = bio.bi_ioprio;
	bio_uninit(&bio);
	return priority;
}
#else
/*
 * On these kernels merging is harmless, so the task's own priority will do. The empty bio above
 * would not be harmless: before 6.8 it reaches the driver.
 */
u16 gpudio_bdev_effective_ioprio(struct block_device *bdev)
{
	return gpudio_current_ioprio();
}
#endif

/* The block class is not exported, but every block device points to it. */
void gpudio_bdev_cursor_init(struct gpudio_bdev_cursor *cursor, struct block_device *any)
{
	class_dev_iter_init((struct class_dev_iter *)cursor, any->bd_device.class, NULL, NULL);
}

struct block_device *gpudio_bdev_cursor_next(struct gpudio_bdev_cursor *cursor)
{
	struct device *device = class_dev_iter_next((struct class_dev_iter *)cursor);

	return device ? hold(dev_to_bdev(device)) : NULL;
}

void gpudio_bdev_cursor_exit(struct gpudio_bdev_cursor *cursor)
{
	class_dev_iter_exit((struct class_dev_iter *)cursor);
}

void gpudio_blk_start_plug(struct gpudio_plug *plug)
{
	blk_start_plug((struct blk_plug *)plug);
}

void gpudio_blk_finish_plug(struct gpudio_plug *plug)
{
	blk_finish_plug((struct blk_plug *)plug);
}
