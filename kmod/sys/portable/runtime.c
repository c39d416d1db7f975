// SPDX-License-Identifier: GPL-2.0
/* What the portable run time needs of the kernel, and the module's entry points. */

#define pr_fmt(text) KBUILD_MODNAME ": " text

#include "../shim/compat.h"

#include <linux/mm.h>
#include <linux/module.h>
#include <linux/mutex.h>
#include <linux/slab.h>

static_assert(PAGE_SHIFT == 12 && ARCH_KMALLOC_MINALIGN >= 8);
FITS(struct mutex, struct gpudio_mutex);
FITS(struct lock_class_key, struct gpudio_lock_class);

void *gpudio_alloc(size_t size)
{
	/* Some kernels' kvmalloc() warns about a size above INT_MAX, even with __GFP_NOWARN. */
	if (size > INT_MAX)
		return NULL;
	return kvmalloc(size, GFP_KERNEL_ACCOUNT | __GFP_NOWARN);
}

void gpudio_free(void *memory)
{
	kvfree(memory);
}

void gpudio_mutex_init(struct gpudio_mutex *mutex, const char *name,
		       struct gpudio_lock_class *lock_class)
{
	__mutex_init((struct mutex *)mutex, name, (struct lock_class_key *)lock_class);
}

void gpudio_mutex_lock(struct gpudio_mutex *mutex)
{
	mutex_lock((struct mutex *)mutex);
}

void gpudio_mutex_unlock(struct gpudio_mutex *mutex)
{
	mutex_unlock((struct mutex *)mutex);
}

void gpudio_log(bool warning, const char *text, int len)
{
	if (warning)
		pr_warn("%.*s", len, text);
	else
		pr_info("%.*s", len, text);
}

/*
 * This uses BUG_ON() with a condition that always holds. objtool must see a path on which the
 * function returns, since the Rust object has code after the call.
 */
void gpudio_bug(const char *text, int len)
{
	pr_emerg("%.*s\n", len, text);
	BUG_ON(len >= 0);
}

/* The Rust object's only exports. */
int gpudio_rust_init(void);
void gpudio_rust_exit(void);

static int __init gpudio_init(void)
{
	return gpudio_rust_init();
}
module_init(gpudio_init);

static void __exit gpudio_exit(void)
{
	gpudio_rust_exit();
}
module_exit(gpudio_exit);

MODULE_DESCRIPTION("Peer-to-peer DMA between files on NVMe and GPU memory");
MODULE_LICENSE("GPL");
