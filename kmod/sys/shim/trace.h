/* SPDX-License-Identifier: GPL-2.0 */
/* The tracepoints. The kernel's tracing headers read this file several times. */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM gpudio

#if !defined(GPUDIO_TRACE_H) || defined(TRACE_HEADER_MULTI_READ)
#define GPUDIO_TRACE_H

#include <linux/kdev_t.h>
#include <linux/tracepoint.h>

TRACE_EVENT(gpudio_submit,
	TP_PROTO(const struct gpudio_request *request, const struct gpudio_pci_address *gpu,
		 u32 volume, u64 bytes),
	TP_ARGS(request, gpu, volume, bytes),
	TP_STRUCT__entry(
		__field(u64, cookie)
		__field(u64, offset)
		__field(u64, bytes)
		__field(u32, volume)
		__field(u32, gpu_domain)
		__field(u8, gpu_bus)
		__field(u8, gpu_device)
		__field(u8, gpu_function)
		__field(bool, write)
	),
	TP_fast_assign(
		__entry->cookie = request->cookie;
		__entry->offset = request->file_offset;
		__entry->bytes = bytes;
		__entry->volume = volume;
		__entry->gpu_domain = gpu->domain;
		__entry->gpu_bus = gpu->bus;
		__entry->gpu_device = gpu->device;
		__entry->gpu_function = gpu->function;
		__entry->write = request->direction == GPUDIO_WRITE;
	),
	TP_printk("cookie=%llu %s gpu=%04x:%02x:%02x.%x volume=%u:%u offset=%llu bytes=%llu",
		  __entry->cookie, __entry->write ? "write" : "read", __entry->gpu_domain,
		  __entry->gpu_bus, __entry->gpu_device, __entry->gpu_function,
		  MAJOR(__entry->volume), MINOR(__entry->volume), __entry->offset, __entry->bytes)
);

TRACE_EVENT(gpudio_complete,
	TP_PROTO(const struct gpudio_completion *completion, u64 time_ns),
	TP_ARGS(completion, time_ns),
	TP_STRUCT__entry(
		__field(u64, cookie)
		__field(u64, bytes)
		__field(u64, detail)
		__field(u64, time_ns)
		__field(u32, stop)
	),
	TP_fast_assign(
		__entry->cookie = completion->cookie;
		__entry->bytes = completion->bytes;
		__entry->detail = completion->detail;
		__entry->time_ns = time_ns;
		__entry->stop = completion->stop;
	),
	/* The numbers are those of enum gpudio_stop: perf cannot read an enum's names. */
	TP_printk("cookie=%llu bytes=%llu stop=%s detail=%llu time_ns=%llu", __entry->cookie,
		  __entry->bytes,
		  __print_symbolic(__entry->stop, { 0, "done" }, { 1, "end_of_file" }, { 2, "hole" },
				   { 3, "short" }, { 4, "refused" }, { 5, "error" }),
		  __entry->detail, __entry->time_ns)
);

TRACE_EVENT(gpudio_refuse,
	TP_PROTO(const char *call, const char *reason),
	TP_ARGS(call, reason),
	TP_STRUCT__entry(
		__array(char, call, 12)
		__array(char, reason, 28)
	),
	TP_fast_assign(
		strscpy_pad(__entry->call, call, sizeof(__entry->call));
		strscpy_pad(__entry->reason, reason, sizeof(__entry->reason));
	),
	TP_printk("call=%s reason=%s", __entry->call, __entry->reason)
);

#endif

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#define TRACE_INCLUDE_FILE trace
#include <trace/define_trace.h>
