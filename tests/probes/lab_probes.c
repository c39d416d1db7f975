// SPDX-License-Identifier: GPL-2.0
/*
 * A test rig for the lab's soft-RoCE adapters. It is never shipped, and shares no code with gpudio.
 *
 * Its files are in /sys/kernel/debug/lab_probes:
 *
 *   bar_size, bar  Write the size and then the physical address of a BAR, to start a new count.
 *   pages          How many of the BAR's pages soft-RoCE has entered in its memory regions: a line
 *                  for all pages, one for distinct pages, and one for each adapter.
 *   last_page      The physical address of the last of those pages.
 *   watch          Write a physical address to set a hardware watchpoint on that byte of the
 *                  kernel's direct map, or 0 to remove it.
 *   touches        A line for each access to the watched byte, with the functions on its stack.
 *   nvme_claim     Write 1 to make nvme-rdma take peer memory on soft-RoCE, as it does on a real
 *                  adapter. This fails with ENOENT if nvme-rdma never takes any.
 */
#include <linux/bitmap.h>
#include <linux/debugfs.h>
#include <linux/hw_breakpoint.h>
#include <linux/kprobes.h>
#include <linux/module.h>
#include <linux/stacktrace.h>
#include <linux/vmalloc.h>
#include <rdma/ib_verbs.h>

#define MAX_ADAPTERS 8
#define MAX_TOUCHES 16
#define MAX_FRAMES 12

static struct dentry *folder;
/* Serialises the writes to this module's files. A probe is off while its data is replaced. */
static DEFINE_MUTEX(control);

static u64 bar_size, last_page;
/*
 * A bit serves as the lock, because lockdep takes a kprobe's breakpoint for an NMI, and would turn
 * itself off. Only count_page() takes it, and kprobes never nest on a CPU.
 */
static unsigned long count_lock;
static struct {
	phys_addr_t address;
	unsigned long start, size;
	unsigned long *seen;
	unsigned long all, distinct;
	struct {
		char name[IB_DEVICE_NAME_MAX];
		unsigned long pages;
	} adapters[MAX_ADAPTERS];
} count;

/* Runs at rxe_set_page(mr, address). Soft-RoCE's DMA addresses are those of the direct map. */
static int count_page(struct kprobe *probe, struct pt_regs *regs)
{
	struct ib_mr *mr = (void *)regs_get_kernel_argument(regs, 0);
	unsigned long offset = regs_get_kernel_argument(regs, 1) - count.start;
	unsigned long flags;
	int i;

	if (offset >= count.size)
		return 0;
	local_irq_save(flags);
	while (test_and_set_bit_lock(0, &count_lock))
		cpu_relax();
	last_page = count.address + offset;
	count.all++;
	if (!__test_and_set_bit(offset >> PAGE_SHIFT, count.seen))
		count.distinct++;
	for (i = 0; i < MAX_ADAPTERS; i++) {
		if (!count.adapters[i].pages)
			strscpy(count.adapters[i].name, mr->device->name, IB_DEVICE_NAME_MAX);
		if (!strcmp(count.adapters[i].name, mr->device->name)) {
			count.adapters[i].pages++;
			break;
		}
	}
	clear_bit_unlock(0, &count_lock);
	local_irq_restore(flags);
	return 0;
}

static struct kprobe page_probe;

static void stop_counting(void)
{
	if (page_probe.pre_handler)
		unregister_kprobe(&page_probe);
	memset(&page_probe, 0, sizeof(page_probe));
	vfree(count.seen);
	memset(&count, 0, sizeof(count));
}

static int start_counting(u64 address)
{
	count.address = address;
	count.start = (unsigned long)__va(address);
	count.size = bar_size;
	count.seen = vzalloc(BITS_TO_LONGS(PFN_UP(count.size)) * sizeof(long));
	if (!count.seen)
		return -ENOMEM;
	page_probe.symbol_name = "rxe_set_page";
	page_probe.pre_handler = count_page;
	return register_kprobe(&page_probe);
}

static int bar_set(void *unused, u64 address)
{
	int error = 0;

	mutex_lock(&control);
	stop_counting();
	if (address && bar_size)
		error = start_counting(address);
	if (error) {
		page_probe.pre_handler = NULL;
		stop_counting();
	}
	mutex_unlock(&control);
	return error;
}
DEFINE_DEBUGFS_ATTRIBUTE(bar_fops, NULL, bar_set, "%llu\n");

static int pages_show(struct seq_file *file, void *unused)
{
	int i;

	mutex_lock(&control);
	seq_printf(file, "all %lu\ndistinct %lu\n", count.all, count.distinct);
	for (i = 0; i < MAX_ADAPTERS && count.adapters[i].pages; i++)
		seq_printf(file, "%s %lu\n", count.adapters[i].name, count.adapters[i].pages);
	mutex_unlock(&control);
	return 0;
}
DEFINE_SHOW_ATTRIBUTE(pages);

static struct perf_event *__percpu *watchpoint;
static unsigned long stacks[MAX_TOUCHES][MAX_FRAMES];
static atomic_t touches;

static void note_touch(struct perf_event *event, struct perf_sample_data *data,
		       struct pt_regs *regs)
{
	int index = atomic_fetch_inc(&touches);
	unsigned long stack[3 * MAX_FRAMES] = {};
	int first = 0, depth;

	if (index >= MAX_TOUCHES)
		return;
	/* The frames before the interrupted instruction are those of the debug exception. */
	depth = stack_trace_save(stack, 2 * MAX_FRAMES, 0);
	while (first < depth && stack[first] != instruction_pointer(regs))
		first++;
	if (first == depth)
		first = 0;
	memcpy(stacks[index], &stack[first], sizeof(stacks[index]));
}

static void stop_watching(void)
{
	if (watchpoint)
		unregister_wide_hw_breakpoint(watchpoint);
	watchpoint = NULL;
}

static int start_watching(u64 address)
{
	struct perf_event *__percpu *events;
	struct perf_event_attr attr;

	atomic_set(&touches, 0);
	hw_breakpoint_init(&attr);
	attr.bp_addr = (unsigned long)__va(address);
	attr.bp_len = HW_BREAKPOINT_LEN_1;
	attr.bp_type = HW_BREAKPOINT_RW;
	events = register_wide_hw_breakpoint(&attr, note_touch, NULL);
	if (IS_ERR_VALUE((__force unsigned long)events))
		return (__force long)events;
	watchpoint = events;
	return 0;
}

static int watch_set(void *unused, u64 address)
{
	int error;

	mutex_lock(&control);
	stop_watching();
	error = address ? start_watching(address) : 0;
	mutex_unlock(&control);
	return error;
}
DEFINE_DEBUGFS_ATTRIBUTE(watch_fops, NULL, watch_set, "%llu\n");

static int touches_show(struct seq_file *file, void *unused)
{
	int touch, frame;

	for (touch = 0; touch < min(atomic_read(&touches), MAX_TOUCHES); touch++) {
		for (frame = 0; frame < MAX_FRAMES && stacks[touch][frame]; frame++)
			seq_printf(file, "%ps ", (void *)stacks[touch][frame]);
		seq_putc(file, '\n');
	}
	return 0;
}
DEFINE_SHOW_ATTRIBUTE(touches);

static int answer_yes(struct kretprobe_instance *instance, struct pt_regs *regs)
{
	regs_set_return_value(regs, true);
	return 0;
}

static struct kretprobe claim_probe;

static int nvme_claim_set(void *unused, u64 wanted)
{
	int error = 0;

	mutex_lock(&control);
	if (claim_probe.handler)
		unregister_kretprobe(&claim_probe);
	memset(&claim_probe, 0, sizeof(claim_probe));
	if (wanted) {
		claim_probe.kp.symbol_name = "nvme_rdma_supports_pci_p2pdma";
		claim_probe.handler = answer_yes;
		error = register_kretprobe(&claim_probe);
	}
	if (error)
		claim_probe.handler = NULL;
	mutex_unlock(&control);
	return error;
}
DEFINE_DEBUGFS_ATTRIBUTE(nvme_claim_fops, NULL, nvme_claim_set, "%llu\n");

static int __init probes_init(void)
{
	folder = debugfs_create_dir("lab_probes", NULL);
	debugfs_create_u64("bar_size", 0600, folder, &bar_size);
	debugfs_create_file_unsafe("bar", 0200, folder, NULL, &bar_fops);
	debugfs_create_file("pages", 0400, folder, NULL, &pages_fops);
	debugfs_create_u64("last_page", 0400, folder, &last_page);
	debugfs_create_file_unsafe("watch", 0200, folder, NULL, &watch_fops);
	debugfs_create_file("touches", 0400, folder, NULL, &touches_fops);
	debugfs_create_file_unsafe("nvme_claim", 0200, folder, NULL, &nvme_claim_fops);
	return 0;
}
module_init(probes_init);

static void __exit probes_exit(void)
{
	debugfs_remove_recursive(folder);
	stop_counting();
	stop_watching();
	nvme_claim_set(NULL, 0);
}
module_exit(probes_exit);

MODULE_DESCRIPTION("A test rig that watches soft-RoCE's use of a GPU's memory");
MODULE_LICENSE("GPL");
