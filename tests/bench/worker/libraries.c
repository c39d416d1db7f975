/* Loads the CUDA driver and a libcufile at run time, so that building needs no toolkit. */
#include "worker.h"

#include <dlfcn.h>
#include <string.h>

struct cuda cuda;
struct cufile cufile;

static void *context;
static void *cufile_library;

void check_status(const char *call, int status)
{
	if (status)
		fail("%s gave %d", call, status);
}

static void *open_library(const char *path)
{
	void *library = dlopen(path, RTLD_NOW);
	if (!library)
		fail("%s", dlerror());
	return library;
}

static void *find(void *library, const char *name)
{
	void *function = dlsym(library, name);
	if (!function)
		fail("%s", dlerror());
	return function;
}

void enter_context(void)
{
	CUDA(cuCtxSetCurrent, context);
}

void start_cuda(void)
{
	void *library = open_library("libcuda.so.1");
#define FIND_CUDA(name, ...) cuda.name = find(library, #name);
	CUDA_FUNCTIONS(FIND_CUDA)

	int device, version;
	char name[128];
	CUDA(cuInit, 0);
	CUDA(cuDeviceGet, &device, 0);
	CUDA(cuDeviceGetName, name, sizeof name, device);
	CUDA(cuDriverGetVersion, &version);
	CUDA(cuDevicePrimaryCtxRetain, &context, device);
	enter_context();
	reply("\"gpu\":\"%s\",\"cuda\":%d,", name, version);
}

void load_cufile(const char *path)
{
	cufile_library = open_library(path);
#define FIND_CUFILE(name) cufile.name = find(cufile_library, #name);
	CUFILE_FUNCTIONS(FIND_CUFILE)
}

/* Our library's own counters for the handle. NVIDIA's has no such function. */
void reply_counters(CUfileHandle_t handle)
{
	static char json[1 << 16];
	ssize_t (*report)(CUfileHandle_t, char *, size_t) = dlsym(cufile_library, "gpudioGetReport");
	if (!report)
		return;

	ssize_t length = report(handle, json, sizeof json);
	if (length <= 0 || (size_t)length >= sizeof json)
		fail("gpudioGetReport gave %zd", length);
	for (char *newline; (newline = strchr(json, '\n'));)
		*newline = ' ';
	reply("\"counters\":%s,", json);
}
