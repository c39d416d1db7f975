// SPDX-License-Identifier: GPL-2.0
/* The module's version and parameters. */

#include "compat.h"

#include <linux/module.h>
#include <linux/sizes.h>

/* The version must be that of the workspace in Cargo.toml; a test compares the two. */
MODULE_VERSION("0.1.0");

static u64 limits[GPUDIO_LIMITS] = {
	[GPUDIO_LIMIT_REGIONS] = 16384,
	[GPUDIO_LIMIT_REGISTERED_BYTES] = 4096ULL * SZ_1G,
	[GPUDIO_LIMIT_REQUESTS] = 4096,
};

module_param_named(max_regions, limits[GPUDIO_LIMIT_REGIONS], ullong, 0644);
MODULE_PARM_DESC(max_regions, "Registrations of one user (16384)");
module_param_named(max_registered_bytes, limits[GPUDIO_LIMIT_REGISTERED_BYTES], ullong, 0644);
MODULE_PARM_DESC(max_registered_bytes, "Registered bytes of one user (4 TiB)");
module_param_named(max_requests, limits[GPUDIO_LIMIT_REQUESTS], ullong, 0644);
MODULE_PARM_DESC(max_requests, "Requests of one user, in flight or not yet reaped (4096)");
module_param_named(max_pages_bytes, limits[GPUDIO_LIMIT_PAGES_BYTES], ullong, 0644);
MODULE_PARM_DESC(max_pages_bytes, "Bytes of one GPU that get page structures (0: its largest BAR)");

u64 gpudio_limit_get(enum gpudio_limit limit)
{
	return READ_ONCE(limits[limit]);
}

void gpudio_limit_set(enum gpudio_limit limit, u64 value)
{
	WRITE_ONCE(limits[limit], value);
}
