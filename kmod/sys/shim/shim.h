/* SPDX-License-Identifier: GPL-2.0 */
/*
 * This header is all that the Rust code sees of the kernel. Nothing here depends on the kernel's
 * version or configuration, so one Rust object serves every kernel. A kernel structure is either
 * behind a pointer, or in opaque storage that Rust allocates and FITS() checks to be large enough.
 *
 * Unless a comment says otherwise, a function does what the kernel's function of that name does,
 * must be called in process context, and returns 0 or a negative errno.
 */
#ifndef GPUDIO_SHIM_H
#define GPUDIO_SHIM_H

#include <linux/errno.h>
#include <linux/fiemap.h>
#include <linux/types.h>
#ifndef __KERNEL__
#include <stdbool.h>
#include <stddef.h>
/* RANDSTRUCT shuffles any struct of function pointers unless it has this mark. Rust would not. */
#define __no_randomize_layout
#endif

#include "../../uapi/gpudio.h"

struct block_device;
struct dev_pagemap;
struct dma_buf;
struct dma_buf_attachment;
struct file;
struct kernfs_node;
struct kobject;
struct pci_dev;
struct poll_table_struct;
struct scatterlist;
struct sg_table;
struct workqueue_struct;

/* The kernel's private errnos, and the fields of an I/O priority. task.c checks them. */
enum gpudio_constant {
	GPUDIO_ERESTARTSYS = 512,
	GPUDIO_ERESTARTNOINTR = 513,
	GPUDIO_ERESTARTNOHAND = 514,
	GPUDIO_ENOTSUPP = 524,
	GPUDIO_EIOCBQUEUED = 529,
	GPUDIO_IOPRIO_CLASS_SHIFT = 13,
	GPUDIO_IOPRIO_DEFAULT = 2 << GPUDIO_IOPRIO_CLASS_SHIFT | 4,
	GPUDIO_IOPRIO_HINT_SHIFT = 3,
	GPUDIO_IOPRIO_HINT_MASK = 1023,
};

/* module.c: the module's parameters */

enum gpudio_limit {
	GPUDIO_LIMIT_REGIONS,
	GPUDIO_LIMIT_REGISTERED_BYTES,
	GPUDIO_LIMIT_REQUESTS,
	GPUDIO_LIMIT_PAGES_BYTES,
	GPUDIO_LIMITS,
};

__u64 gpudio_limit_get(enum gpudio_limit limit);
void gpudio_limit_set(enum gpudio_limit limit, __u64 value);

/* trace.c: the tracepoints */

void gpudio_trace_submit(const struct gpudio_request *request, const struct gpudio_pci_address *gpu,
			 __u32 volume, __u64 bytes);
void gpudio_trace_complete(const struct gpudio_completion *completion, __u64 time_ns);
void gpudio_trace_refuse(const char *call, const char *reason);

/* task.c: the calling task and its memory */

int gpudio_copy_struct_from_user(void *to, size_t size, __u64 from, size_t given);
int gpudio_copy_struct_to_user(__u64 to, size_t given, const void *from, size_t size);
bool gpudio_fatal_signal_pending(void);
void gpudio_cond_resched(void);
void gpudio_msleep(__u32 milliseconds);
__u64 gpudio_ktime_get_ns(void);
__u32 gpudio_current_euid(void);
bool gpudio_is_admin(void);
__u64 gpudio_file_size_limit(void);
__u16 gpudio_current_ioprio(void);

/* task.c: arrays of per-CPU counters */

struct gpudio_counters;

struct gpudio_counters *gpudio_counters_alloc(size_t count);
void gpudio_counters_free(struct gpudio_counters *counters);
void gpudio_counters_add(struct gpudio_counters *counters, size_t index, __u64 value);
__u64 gpudio_counters_sum(struct gpudio_counters *counters, size_t index);

/*
 * task.c: work items and waiting. The four structures are storage for a work_struct, a
 * delayed_work, a completion and a wait_queue_head. Queueing, completing and waking are allowed in
 * any context.
 */

struct gpudio_work { __u64 opaque[24]; };
struct gpudio_ticker { __u64 opaque[48]; };
struct gpudio_done { __u64 opaque[20]; };
struct gpudio_wait_queue { __u64 opaque[24]; };

struct workqueue_struct *gpudio_workqueue_alloc(void);
/*
 * Destroys the queue. It first waits until no task is still returning from a callback of the
 * module's, and then for the queued work.
 */
void gpudio_workqueue_destroy(struct workqueue_struct *queue);
void gpudio_work_init(struct gpudio_work *work, void (*run)(struct gpudio_work *));
/* Returns false if the work was queued already. */
bool gpudio_work_queue(struct workqueue_struct *queue, struct gpudio_work *work);
/* Calls `tick` in process context about once a second. Stopping waits for a running call. */
void gpudio_ticker_start(struct gpudio_ticker *ticker, void (*tick)(struct gpudio_ticker *));
void gpudio_ticker_stop(struct gpudio_ticker *ticker);
void gpudio_done_init(struct gpudio_done *done);
void gpudio_done_complete_all(struct gpudio_done *done);
void gpudio_done_wait_io(struct gpudio_done *done);
void gpudio_wait_queue_init(struct gpudio_wait_queue *waiters);
void gpudio_wait_queue_wake_all(struct gpudio_wait_queue *waiters);
int gpudio_wait_queue_wait(struct gpudio_wait_queue *waiters, bool (*ready)(const void *),
			   const void *data, __s64 timeout_ns);
void gpudio_wait_queue_poll(struct gpudio_wait_queue *waiters, struct file *file,
			    struct poll_table_struct *table);

/* node.c: the module's one misc device */

struct gpudio_node {
	int (*open)(const struct gpudio_node *node, void **state);
	void (*release)(void *state);
	int (*ioctl)(void *state, __u32 command, __u64 argument);
	/* Returns whether the file is readable. */
	bool (*poll)(void *state, struct file *file, struct poll_table_struct *table);
	/* Writes the lines for /proc/PID/fdinfo, and returns their length. */
	size_t (*describe)(void *state, char *buffer, size_t size);
} __no_randomize_layout;

int gpudio_node_register(const struct gpudio_node *node, const char *name);
void gpudio_node_deregister(void);
/* Sends a change uevent with this null-terminated list of variables, if the node is registered. */
void gpudio_node_uevent(const char *const *variables);

/* sysfs.c: our own directories and files */

struct gpudio_attribute { __u64 opaque[16]; };
typedef int (*gpudio_show)(struct gpudio_attribute *attribute, char *page);
typedef int (*gpudio_store)(struct gpudio_attribute *attribute, const char *text, size_t len);

/* A null parent means /sys/kernel. */
struct kobject *gpudio_kobject_create(const char *name, struct kobject *parent);
void gpudio_kobject_get(struct kobject *dir);
void gpudio_kobject_put(struct kobject *dir);
int gpudio_attribute_add(struct kobject *dir, struct gpudio_attribute *attribute,
			 const char *name, __u16 mode, gpudio_show show, gpudio_store store);
void gpudio_attribute_remove(struct kobject *dir, struct gpudio_attribute *attribute);

/* sysfs.c: other drivers' directories. A node that is returned is null or has a new reference. */

struct kernfs_node *gpudio_kernfs_root(void);
struct kernfs_node *gpudio_kernfs_child(struct kernfs_node *node, const char *name);
struct kernfs_node *gpudio_kernfs_link_target(struct kernfs_node *node);
void gpudio_kernfs_put(struct kernfs_node *node);
/* Returns false once the node has been removed from its directory. */
bool gpudio_kernfs_is_linked(struct kernfs_node *node);
/* Returns a directory's revision, which grows as entries come and go, or 0 for any other node. */
__u64 gpudio_kernfs_revision(struct kernfs_node *node);
/* Writes the node's path to `buffer`, and returns the path's length. */
int gpudio_kernfs_path(struct kernfs_node *node, char *buffer, size_t size);

/* file.c */

struct gpudio_file_info {
	bool readable, writable, appends, regular, block_device;
};

struct gpudio_inode_info {
	__u32 block_size;
	/* The offset alignment of direct I/O, or 0 if direct I/O would use the page cache. */
	__u32 direct_alignment;
	bool dax, verity, encrypted, inline_data, extents, realtime;
};

struct file *gpudio_fget(__u32 fd);
void gpudio_fput(struct file *file);
void gpudio_file_info(struct file *file, struct gpudio_file_info *info);
int gpudio_inode_info(struct file *file, struct gpudio_inode_info *info);
const char *gpudio_file_system(struct file *file);
/*
 * Returns the device of a block device file, or else the main device of the file system. The result
 * is null or has a new reference.
 */
struct block_device *gpudio_file_bdev(struct file *file);
__u64 gpudio_file_size(struct file *file);
bool gpudio_file_needs_stable_writes(struct file *file);
int gpudio_file_permit_read(struct file *file, __s64 start, size_t len);
void gpudio_file_wait_for_thaw(struct file *file);
int gpudio_cache_flush(struct file *file, __s64 first, __s64 last);
bool gpudio_cache_has_page(struct file *file, __s64 first, __s64 last);
int gpudio_cache_drop(struct file *file, __s64 first, __s64 last);
/* Lists up to `capacity` extents in user memory, and returns their number. */
int gpudio_file_map_extents(struct file *file, __u64 start, __u64 len, __u64 list, __u32 capacity);

/* file.c: direct I/O */

struct gpudio_iocb { __u64 opaque[16]; };
/* Storage for a kvec or a bio_vec: contiguous memory within one pagemap. */
struct gpudio_segment { __u64 opaque[2]; };

struct gpudio_dio {
	struct file *file;
	__s64 position;
	/* The segments must stay in place until the I/O has ended. */
	const struct gpudio_segment *segments;
	size_t count;
	size_t len;
	/* If the I/O was queued, this is called once, in any context. */
	void (*complete)(struct gpudio_iocb *iocb, __s64 result);
	__u16 priority;
	bool write;
};

void gpudio_segment_set(struct gpudio_segment *segment, __u64 physical, __u32 len);
/* Returns the bytes moved, an errno, or -EIOCBQUEUED. */
__s64 gpudio_dio_start(struct gpudio_iocb *iocb, const struct gpudio_dio *dio);
/*
 * Must be called after queued I/O has completed. It drops a write's freeze protection, and sends
 * the fsnotify event.
 */
void gpudio_dio_end(struct gpudio_iocb *iocb);
/* Returns false if the file system has turned the I/O into buffered I/O. */
bool gpudio_dio_is_direct(struct gpudio_iocb *iocb);

/* block.c. Each device that is returned is null or has a new reference. */

struct gpudio_bdev_cursor { __u64 opaque[12]; };
struct gpudio_plug { __u64 opaque[16]; };

struct gpudio_bdev_info {
	__u64 diskseq;
	__u32 number, block_size, dma_alignment_mask;
	bool p2pdma, nowait, stable_writes, integrity, zoned;
};

int gpudio_lookup_bdev(const char *path, __u32 *number);
/*
 * Returns the block device whose sysfs directory is or was `dir`, or null if the device has been
 * removed. `dir` must not be any other kind of node.
 */
struct block_device *gpudio_bdev_of_dir(struct kernfs_node *dir);
bool gpudio_bdev_has_dir(struct block_device *bdev, struct kernfs_node *dir);
struct block_device *gpudio_bdev_whole(struct block_device *bdev);
void gpudio_bdev_put(struct block_device *bdev);
const char *gpudio_bdev_name(struct block_device *bdev);
void gpudio_bdev_info(struct block_device *bdev, struct gpudio_bdev_info *info);
/*
 * Returns the priority that the caller's bios have after its cgroup's policy. On kernels where
 * merging is harmless, returns the task's own priority.
 */
__u16 gpudio_bdev_effective_ioprio(struct block_device *bdev);
void gpudio_bdev_cursor_init(struct gpudio_bdev_cursor *cursor, struct block_device *any);
struct block_device *gpudio_bdev_cursor_next(struct gpudio_bdev_cursor *cursor);
void gpudio_bdev_cursor_exit(struct gpudio_bdev_cursor *cursor);
void gpudio_blk_start_plug(struct gpudio_plug *plug);
void gpudio_blk_finish_plug(struct gpudio_plug *plug);

/* pci.c. Each device that is returned is null or has a new reference. */

struct gpudio_pci_info {
	__u16 vendor, device;
	bool root_port;
	/* ACS sends peer traffic that comes through this port upstream. */
	bool redirects;
};

struct gpudio_dma_info {
	/* The highest address that the device can put on the bus. */
	__u64 limit;
	/* An IOMMU translates the addresses that the DMA API gives the device. */
	bool translated;
	/* swiotlb may copy any of the device's DMA through host memory. */
	bool bounces;
};

struct gpudio_bar {
	__u64 first, last;
};

struct pci_dev *gpudio_pci_find(__u32 domain, __u8 bus, __u8 devfn);
struct pci_dev *gpudio_pci_on_same_bus(struct pci_dev *pdev, __u8 devfn);
struct pci_dev *gpudio_pci_upstream_bridge(struct pci_dev *pdev);
void gpudio_pci_put(struct pci_dev *pdev);
bool gpudio_pci_is_registered(struct pci_dev *pdev);
/* The answer stays true only while the device lock is held. */
bool gpudio_pci_has_driver(struct pci_dev *pdev);
void gpudio_pci_info(struct pci_dev *pdev, struct gpudio_pci_info *info);
void gpudio_pci_dma_info(struct pci_dev *pdev, struct gpudio_dma_info *info);
/* Returns false unless `index` is that of an assigned memory BAR. */
bool gpudio_pci_bar(struct pci_dev *pdev, __u32 index, struct gpudio_bar *bar);
/* Returns the BAR's bus address, which a peer behind the same switch uses. */
__u64 gpudio_pci_bus_address(struct pci_dev *pdev, __u32 index);
/* Returns 1 if `client` may do DMA to `provider`, 0 if not, and -EOPNOTSUPP without P2PDMA. */
int gpudio_pci_p2pdma_allowed(struct pci_dev *provider, struct pci_dev *client);
/* Returns the processor's family, or 0 unless the processor is AMD's. */
__u32 gpudio_amd_cpu_family(void);
bool gpudio_pci_trylock(struct pci_dev *pdev);
void gpudio_pci_unlock(struct pci_dev *pdev);
/*
 * Adds a pagemap for part of a BAR. The caller holds the device lock, and a driver is bound. The
 * pagemap lasts until that driver unbinds.
 */
int gpudio_pci_add_pages(struct pci_dev *pdev, __u32 bar, __u64 offset, __u64 size);
/*
 * Makes an unregistered PCI function that sits where `pdev` does, and whose DMA addresses are
 * physical ones. `Proxy` in ../pci.rs says why.
 */
struct pci_dev *gpudio_pci_proxy(struct pci_dev *pdev);

/* pci.c: pagemaps */

struct dev_pagemap *gpudio_pagemap_get(__u64 physical);
void gpudio_pagemap_put(struct dev_pagemap *map);
/*
 * Gives the pagemap's range. Returns false unless the pagemap is for peer-to-peer DMA, has one
 * range, and has its pages ready.
 */
bool gpudio_pagemap_peer_range(struct dev_pagemap *map, __u64 *first, __u64 *last);

/* dmabuf.c. Getting, attaching and mapping return an error pointer on failure. */

struct gpudio_importer {
	/* The exporter wants its memory back. This is called under the reservation lock. */
	void (*revoke)(const struct gpudio_importer *importer);
} __no_randomize_layout;

struct dma_buf *gpudio_dma_buf_get(int fd);
void gpudio_dma_buf_put(struct dma_buf *buffer);
__u64 gpudio_dma_buf_size(struct dma_buf *buffer);
struct file *gpudio_dma_buf_file(struct dma_buf *buffer);
void gpudio_dma_buf_lock(struct dma_buf *buffer);
void gpudio_dma_buf_unlock(struct dma_buf *buffer);
/* Waits for the exporter's own work on the memory. */
int gpudio_dma_buf_wait(struct dma_buf *buffer);
struct dma_buf_attachment *gpudio_dma_buf_attach(struct dma_buf *buffer, struct pci_dev *pdev,
						 const struct gpudio_importer *importer);
void gpudio_dma_buf_detach(struct dma_buf *buffer, struct dma_buf_attachment *attachment);
int gpudio_dma_buf_pin(struct dma_buf_attachment *attachment);
void gpudio_dma_buf_unpin(struct dma_buf_attachment *attachment);
struct sg_table *gpudio_dma_buf_map(struct dma_buf_attachment *attachment);
void gpudio_dma_buf_unmap(struct dma_buf_attachment *attachment, struct sg_table *table);
struct scatterlist *gpudio_sg_first(struct sg_table *table, __u32 *count);
/* Gives an entry's DMA address and length, and returns the next entry. */
struct scatterlist *gpudio_sg_read(struct scatterlist *entry, __u64 *address, __u32 *len);

/* ../portable/runtime.c: only the portable build has these */

struct gpudio_mutex { __u64 opaque[32]; };
struct gpudio_lock_class { __u64 opaque[4]; };

/*
 * Allocates memory that is aligned to 8 bytes and charged to the caller's cgroup. Returns null on
 * failure, without a warning.
 */
void *gpudio_alloc(size_t size);
void gpudio_free(void *memory);
void gpudio_mutex_init(struct gpudio_mutex *mutex, const char *name,
		       struct gpudio_lock_class *lock_class);
void gpudio_mutex_lock(struct gpudio_mutex *mutex);
void gpudio_mutex_unlock(struct gpudio_mutex *mutex);
void gpudio_log(bool warning, const char *text, int len);
/* Logs the text and calls BUG(). */
void gpudio_bug(const char *text, int len);

#endif
