// SPDX-License-Identifier: GPL-2.0
/*
 * A driver for the lab's emulated GPU, for tests only. It acts out a series of NVIDIA's open driver:
 * its dma-bufs have no pin operation and are never revoked, and unbinding waits for them. With
 * revocable=1 it stands in for vfio-pci instead, on kernels whose vfio exports nothing.
 */
#include <linux/dma-mapping.h>
#include <linux/module.h>
#include <linux/wait_bit.h>

#include "gpu.h"

bool revocable;
module_param(revocable, bool, 0444);
MODULE_PARM_DESC(revocable, "Revoke dma-bufs on request, and when the file that made them closes");

unsigned int series = 615;
module_param(series, uint, 0444);
MODULE_PARM_DESC(series, "The series of NVIDIA's driver to act out: 535, 580 or 615");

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

static const struct pci_device_id ivshmem[] = { { PCI_DEVICE(0x1af4, 0x1110) }, {} };

bool is_gpu(struct pci_dev *pdev)
{
	return pci_match_id(ivshmem, pdev);
}

void gpu_put(struct gpu *gpu)
{
	if (atomic_dec_and_test(&gpu->users))
		wake_up_var(&gpu->users);
}

static long gpu_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	if (command == LAB_EXPORT)
		return buffer_export(file, argument);
	if (command != LAB_REVOKE || !revocable)
		return -ENOTTY;
	revoke_buffers(file, argument ? REVOKE : RESTORE);
	return 0;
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
	.mmap = bar_mmap,
	.unlocked_ioctl = gpu_ioctl,
};

/* /sys/class/misc/lab-gpuN/mappings: how many attachments are mapped now. */
static ssize_t mappings_show(struct device *dev, struct device_attribute *attribute, char *page)
{
	struct gpu *gpu = container_of(dev_get_drvdata(dev), struct gpu, node);

	return sysfs_emit(page, "%d\n", atomic_read(&gpu->mappings));
}
static DEVICE_ATTR_RO(mappings);

/*
 * /sys/class/misc/lab-gpuN/uvm: 1 gives the whole BAR a pagemap, as nvidia-uvm may when the GPU gets
 * its first user. 0 removes it, as 570 to 590 do when the last one leaves.
 */
static ssize_t uvm_store(struct device *dev, struct device_attribute *attribute, const char *text,
			 size_t len)
{
	struct gpu *gpu = container_of(dev_get_drvdata(dev), struct gpu, node);
	bool add;

	return kstrtobool(text, &add) ?: (add ? bar_add_pagemap : bar_remove_pagemap)(gpu->pdev) ?: len;
}
static DEVICE_ATTR_WO(uvm);

static struct attribute *gpu_attrs[] = { &dev_attr_mappings.attr, &dev_attr_uvm.attr, NULL };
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
	error = bar_map_objects(pdev);
	if (error)
		return error;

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
