// SPDX-License-Identifier: GPL-2.0
/* One-line wrappers of the macros and inline functions that Rust cannot call. */

#include <linux/blk-integrity.h>
#include <linux/blkdev.h>
#include <linux/dma-buf.h>
#include <linux/dma-resv.h>
#include <linux/fiemap.h>
#include <linux/fileattr.h>
#include <linux/fsnotify.h>
#include <linux/iommu-dma.h>
#include <linux/iommu.h>
#include <linux/ioprio.h>
#include <linux/memremap.h>
#include <linux/module.h>
#include <linux/pagemap.h>
#include <linux/pci-p2pdma.h>
#include <linux/pci.h>
#include <linux/poll.h>
#include <linux/swiotlb.h>

#include "../uapi/gpudio.h"

MODULE_IMPORT_NS("DMA_BUF");

enum gpudio_constant {
	GPUDIO_FMODE_READ = (__force u32)FMODE_READ,
	GPUDIO_FMODE_WRITE = (__force u32)FMODE_WRITE,
	GPUDIO_IOCB_APPEND = (__force u32)IOCB_APPEND,
	GPUDIO_IOCB_DIRECT = IOCB_DIRECT,
	GPUDIO_BLK_OPEN_READ = (__force u32)BLK_OPEN_READ,
	GPUDIO_BLK_FEAT_NOWAIT = (__force u32)BLK_FEAT_NOWAIT,
	GPUDIO_BLK_FEAT_PCI_P2PDMA = (__force u32)BLK_FEAT_PCI_P2PDMA,
	GPUDIO_BLK_FEAT_STABLE_WRITES = (__force u32)BLK_FEAT_STABLE_WRITES,
	GPUDIO_BLK_FEAT_ZONED = (__force u32)BLK_FEAT_ZONED,
	GPUDIO_POLL_READABLE = (__force u32)(EPOLLIN | EPOLLRDNORM),
	GPUDIO_IOPRIO_DEFAULT = IOPRIO_CLASS_BE << IOPRIO_CLASS_SHIFT | IOPRIO_BE_NORM,
	GPUDIO_IOPRIO_CLASS_SHIFT = IOPRIO_CLASS_SHIFT,
	GPUDIO_IOPRIO_HINT_SHIFT = IOPRIO_HINT_SHIFT,
	GPUDIO_IOPRIO_HINT_MASK = IOPRIO_HINT_MASK,
};

/* Tasks and user memory */
int gpudio_copy_struct_from_user(void *to, size_t size, const void __user *from, size_t given) { return copy_struct_from_user(to, size, from, given); }
int gpudio_copy_struct_to_user(void __user *to, size_t given, const void *from, size_t size) { return copy_struct_to_user(to, given, from, size, NULL); }
bool gpudio_fatal_signal_pending(void) { return fatal_signal_pending(current); }
void gpudio_cond_resched(void) { cond_resched(); }
u32 gpudio_current_euid(void) { return __kuid_val(current_euid()); }
u64 gpudio_file_size_limit(void) { return rlimit(RLIMIT_FSIZE); }
u16 gpudio_current_ioprio(void) { return get_current_ioprio(); }

/* Per-CPU counters */
u64 __percpu *gpudio_percpu_alloc(size_t count) { return __alloc_percpu(count * sizeof(u64), sizeof(u64)); }
void gpudio_percpu_add(u64 __percpu *base, size_t index, u64 value) { this_cpu_add(base[index], value); }
u64 gpudio_percpu_read(u64 __percpu *base, size_t index, u32 cpu) { return cpu_possible(cpu) ? READ_ONCE(per_cpu_ptr(base, cpu)[index]) : 0; }
u32 gpudio_cpu_ids(void) { return nr_cpu_ids; }

/* Work and waiting */
struct workqueue_struct *gpudio_workqueue_alloc(void) { return alloc_workqueue("gpudio", WQ_PERCPU | WQ_HIGHPRI, 0); }
void gpudio_work_init(struct work_struct *work, work_func_t run) { INIT_WORK(work, run); }
void gpudio_work_queue(struct workqueue_struct *queue, struct work_struct *work) { queue_work(queue, work); }
void gpudio_synchronize_tasks(void) { synchronize_rcu_tasks(); }
void gpudio_completion_init(struct completion *completion) { init_completion(completion); }
void gpudio_wait_init(wait_queue_head_t *queue) { init_waitqueue_head(queue); }
void gpudio_wake_all(wait_queue_head_t *queue) { if (wq_has_sleeper(queue)) wake_up_interruptible_all(queue); }
int gpudio_wait_until(wait_queue_head_t *queue, bool (*ready)(const void *), const void *data, s64 ns) { return wait_event_interruptible_hrtimeout(*queue, ready(data), ns); }
void gpudio_poll_wait(struct file *file, wait_queue_head_t *queue, poll_table *table) { poll_wait(file, queue, table); }

/* sysfs. Each call of sysfs_attr_init() is a lock class, and stores remove read-only files. */
typedef ssize_t (*gpudio_show)(struct kobject *, struct kobj_attribute *, char *);
typedef ssize_t (*gpudio_store)(struct kobject *, struct kobj_attribute *, const char *, size_t);
void gpudio_attribute_init_ro(struct kobj_attribute *attr, gpudio_show show) { attr->show = show; sysfs_attr_init(&attr->attr); }
void gpudio_attribute_init_rw(struct kobj_attribute *attr, gpudio_show show, gpudio_store store) { attr->show = show; attr->store = store; sysfs_attr_init(&attr->attr); }
bool gpudio_kernfs_tryget(struct kernfs_node *node) { return node && atomic_inc_not_zero(&node->count); }
bool gpudio_kernfs_is_linked(struct kernfs_node *node) { return !data_race(RB_EMPTY_NODE(&node->rb)); }
unsigned long gpudio_kernfs_revision(struct kernfs_node *node) { return READ_ONCE(node->dir.rev); }
struct kernfs_node *gpudio_kernfs_parent(struct kernfs_node *node) { return rcu_dereference(node->__parent); }
const char *gpudio_kernfs_name(struct kernfs_node *node) { return rcu_dereference(node->name); }

/* Files */
loff_t gpudio_size_read(struct inode *inode) { return i_size_read(inode); }
bool gpudio_is_dax(struct inode *inode) { return IS_DAX(inode); }
bool gpudio_is_verity(struct inode *inode) { return IS_VERITY(inode); }
bool gpudio_is_encrypted(struct inode *inode) { return IS_ENCRYPTED(inode); }
bool gpudio_stable_writes(struct address_space *mapping) { return mapping_stable_writes(mapping); }
const struct path *gpudio_file_path(struct file *file) { return &file->f_path; }
u32 gpudio_fileattr_flags(struct file_kattr *attr) { return attr->flags; }
u32 gpudio_fileattr_xflags(struct file_kattr *attr) { return attr->fsx_xflags; }
void gpudio_file_start_write(struct file *file) { file_start_write(file); }
void gpudio_file_end_write(struct file *file) { file_end_write(file); }
void gpudio_kiocb_init(struct kiocb *iocb, struct file *file) { init_sync_kiocb(iocb, file); }
void gpudio_kiocb_end_write(struct kiocb *iocb) { kiocb_end_write(iocb); }
void gpudio_fsnotify_access(struct file *file) { fsnotify_access(file); }
void gpudio_fsnotify_modify(struct file *file) { fsnotify_modify(file); }

/* Devices */
const char *gpudio_dev_name(struct device *dev) { return dev_name(dev); }
bool gpudio_device_is_registered(struct device *dev) { return device_is_registered(dev); }
bool gpudio_device_trylock(struct device *dev) { return device_trylock(dev); }
void gpudio_device_unlock(struct device *dev) { device_unlock(dev); }
struct block_device *gpudio_dev_to_bdev(struct device *dev) { return dev_to_bdev(dev); }
u32 gpudio_bdev_block_size(struct block_device *bdev) { return bdev_logical_block_size(bdev); }
u32 gpudio_bdev_dma_alignment(struct block_device *bdev) { return bdev_dma_alignment(bdev); }
u32 gpudio_bdev_features(struct block_device *bdev) { return (__force u32)READ_ONCE(bdev_limits(bdev)->features); }
bool gpudio_bdev_has_integrity(struct block_device *bdev) { return bdev_get_integrity(bdev); }
u64 gpudio_pci_bus_address(struct pci_dev *pdev, int bar) { return pci_bus_address(pdev, bar); }
bool gpudio_pci_bounces(struct pci_dev *pdev) { return is_swiotlb_force_bounce(&pdev->dev) || pdev->untrusted; }
u64 gpudio_pci_dma_limit(struct pci_dev *pdev) { return use_dma_iommu(&pdev->dev) ? U64_MAX : min_not_zero(dma_get_mask(&pdev->dev), pdev->dev.bus_dma_limit); }
bool gpudio_pci_driver_manages_dma(struct pci_dev *pdev) { return pdev->driver && pdev->driver->driver_managed_dma; }
bool gpudio_iommu_translates(struct iommu_domain *domain) { return domain && iommu_is_dma_domain(domain); }

/* Pages and dma-bufs */
void gpudio_pagemap_put(struct dev_pagemap *map) { put_dev_pagemap(map); }
u64 gpudio_pagemap_end(struct dev_pagemap *map) { return map->range.end; }
bool gpudio_pagemap_is_p2p(struct dev_pagemap *map) { return map->type == MEMORY_DEVICE_PCI_P2PDMA && map->nr_range == 1; }
void *gpudio_phys_to_virt(u64 address) { return phys_to_virt(address); }
u64 gpudio_dma_buf_size(struct dma_buf *buffer) { return buffer->size; }
u32 gpudio_dma_buf_mode(struct dma_buf *buffer) { return (__force u32)buffer->file->f_mode; }
void gpudio_dma_buf_lock(struct dma_buf *buffer) { dma_resv_lock(buffer->resv, NULL); }
void gpudio_dma_buf_unlock(struct dma_buf *buffer) { dma_resv_unlock(buffer->resv); }
struct sg_table *gpudio_dma_buf_map(struct dma_buf_attachment *attachment) { return dma_buf_map_attachment(attachment, DMA_BIDIRECTIONAL); }
void gpudio_dma_buf_unmap(struct dma_buf_attachment *attachment, struct sg_table *table) { dma_buf_unmap_attachment(attachment, table, DMA_BIDIRECTIONAL); }
long gpudio_dma_buf_wait(struct dma_buf *buffer) { return dma_resv_wait_timeout(buffer->resv, DMA_RESV_USAGE_KERNEL, true, MAX_SCHEDULE_TIMEOUT); }
struct scatterlist *gpudio_sg_next(struct scatterlist *entry) { return sg_next(entry); }
u64 gpudio_sg_dma_address(struct scatterlist *entry) { return sg_dma_address(entry); }
u32 gpudio_sg_dma_len(struct scatterlist *entry) { return sg_dma_len(entry); }
