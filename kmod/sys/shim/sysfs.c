// SPDX-License-Identifier: GPL-2.0
/* Our own files in sysfs, and other drivers' directories there. */

#include "compat.h"

#include <linux/kernfs.h>
#include <linux/kobject.h>
#include <linux/rcupdate.h>
#include <linux/sysfs.h>

struct file_with_callbacks {
	struct kobj_attribute raw;
	gpudio_show show;
	gpudio_store store;
};

FITS(struct file_with_callbacks, struct gpudio_attribute);

struct kobject *gpudio_kobject_create(const char *name, struct kobject *parent)
{
	return kobject_create_and_add(name, parent ?: kernel_kobj);
}

void gpudio_kobject_get(struct kobject *dir)
{
	kobject_get(dir);
}

void gpudio_kobject_put(struct kobject *dir)
{
	kobject_put(dir);
}

static ssize_t show_file(struct kobject *dir, struct kobj_attribute *raw, char *page)
{
	struct file_with_callbacks *file = container_of(raw, struct file_with_callbacks, raw);

	return file->show((struct gpudio_attribute *)file, page);
}

static ssize_t store_file(struct kobject *dir, struct kobj_attribute *raw, const char *text,
			  size_t len)
{
	struct file_with_callbacks *file = container_of(raw, struct file_with_callbacks, raw);

	return file->store((struct gpudio_attribute *)file, text, len);
}

int gpudio_attribute_add(struct kobject *dir, struct gpudio_attribute *attribute,
			 const char *name, u16 mode, gpudio_show show, gpudio_store store)
{
	struct file_with_callbacks *file = (struct file_with_callbacks *)attribute;

	*file = (struct file_with_callbacks){ .show = show, .store = store };
	file->raw.attr.name = name;
	file->raw.attr.mode = mode;
	file->raw.show = show_file;
	/*
	 * Each use of sysfs_attr_init() makes a lockdep class. Writable files need a class of their
	 * own, since their store callbacks remove read-only files.
	 */
	if (mode & 0200) {
		file->raw.store = store_file;
		sysfs_attr_init(&file->raw.attr);
	} else {
		sysfs_attr_init(&file->raw.attr);
	}
	return sysfs_create_file(dir, &file->raw.attr);
}

void gpudio_attribute_remove(struct kobject *dir, struct gpudio_attribute *attribute)
{
	sysfs_remove_file(dir, &((struct file_with_callbacks *)attribute)->raw.attr);
}

struct kernfs_node *gpudio_kernfs_root(void)
{
	/* The root is the parent of /sys/kernel, which never moves, so no lock is needed. */
#ifdef HAVE_KERNFS_RCU_PARENT
	struct kernfs_node *root = rcu_dereference_raw(kernel_kobj->sd->__parent);
#else
	struct kernfs_node *root = kernel_kobj->sd->parent;
#endif

	kernfs_get(root);
	return root;
}

struct kernfs_node *gpudio_kernfs_child(struct kernfs_node *node, const char *name)
{
	if (kernfs_type(node) != KERNFS_DIR || kernfs_ns_enabled(node))
		return NULL;
	return kernfs_find_and_get(node, name);
}

struct kernfs_node *gpudio_kernfs_link_target(struct kernfs_node *node)
{
	if (kernfs_type(node) != KERNFS_LINK)
		return NULL;
	/* A link holds its target, which never changes. */
	kernfs_get(node->symlink.target_kn);
	return node->symlink.target_kn;
}

void gpudio_kernfs_put(struct kernfs_node *node)
{
	kernfs_put(node);
}

bool gpudio_kernfs_is_linked(struct kernfs_node *node)
{
	return !data_race(RB_EMPTY_NODE(&node->rb));
}

u64 gpudio_kernfs_revision(struct kernfs_node *node)
{
	return kernfs_type(node) == KERNFS_DIR ? READ_ONCE(node->dir.rev) : 0;
}

int gpudio_kernfs_path(struct kernfs_node *node, char *buffer, size_t size)
{
	int len = kernfs_path(node, buffer, size);

	/* Before 6.8 a path that does not fit gives its full length. */
	return len >= 0 && len >= size ? -E2BIG : len;
}
