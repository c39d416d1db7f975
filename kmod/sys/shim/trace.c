// SPDX-License-Identifier: GPL-2.0
/* Functions around the tracepoints, which are macros. */

#include "compat.h"

#define CREATE_TRACE_POINTS
#include "trace.h"

void gpudio_trace_submit(const struct gpudio_request *request, const struct gpudio_pci_address *gpu,
			 u32 volume, u64 bytes)
{
	trace_gpudio_submit(request, gpu, volume, bytes);
}

void gpudio_trace_complete(const struct gpudio_completion *completion, u64 time_ns)
{
	trace_gpudio_complete(completion, time_ns);
}

void gpudio_trace_refuse(const char *call, const char *reason)
{
	trace_gpudio_refuse(call, reason);
}
