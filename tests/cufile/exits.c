/* exits WAY FILE: reads FILE into GPU memory, then leaves the process in one of many ways. */
#include <assert.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include <cuda.h>
#include <cufile.h>

#define SIZE (4 << 20)
#define ENTRIES 16

/* Through dlopen, so that the program can also dlclose. */
#define CALL(name) ((__typeof__(name) *)dlsym(library, #name))

static const char *way = "";
static void *library, *buffer;
static CUfileHandle_t handle;

static int is(const char *name)
{
	return !strcmp(way, name);
}

static void clean_up(void)
{
	/* CUDA may be gone by now; then an error is right. */
	ssize_t result = CALL(cuFileRead)(handle, buffer, SIZE, 0, 0);

	assert(result == SIZE || result < 0);
	assert(!CALL(cuFileBufDeregister)(buffer).err);
	CALL(cuFileHandleDeregister)(handle);
	assert(!CALL(cuFileDriverClose_v2)().err);
}

__attribute__((destructor)) static void destructor(void)
{
	if (is("destructor"))
		clean_up();
}

static void thread_destructor(void *unused)
{
	(void)unused;
	clean_up();
}

static void *read_and_end(void *unused)
{
	pthread_key_t key;

	assert(CALL(cuFileRead)(handle, buffer, SIZE, 0, 0) == SIZE);
	assert(!pthread_key_create(&key, thread_destructor));
	assert(!pthread_setspecific(key, buffer));
	return unused;
}

static void *read_for_ever(void *unused)
{
	__typeof__(cuFileRead) *read_file = CALL(cuFileRead);

	for (;;)
		read_file(handle, buffer, SIZE, 0, 0);
	return unused;
}

static void leave_io_in_flight(void)
{
	static size_t size = SIZE;
	static off_t zero;
	static ssize_t result;
	CUfileIOParams_t entries[ENTRIES];
	CUfileBatchHandle_t batch;
	pthread_t thread;

	for (int i = 0; i < ENTRIES; i++)
		entries[i] = (CUfileIOParams_t){ CUFILE_BATCH, { { buffer, 0, 0, SIZE } }, handle,
						 CUFILE_READ, NULL };
	assert(!CALL(cuFileBatchIOSetUp)(&batch, ENTRIES).err);
	assert(!CALL(cuFileBatchIOSubmit)(batch, ENTRIES, entries, 0).err);
	for (int i = 0; i < ENTRIES; i++)
		assert(!CALL(cuFileReadAsync)(handle, buffer, &size, &zero, &zero, &result, NULL).err);
	assert(!pthread_create(&thread, NULL, read_for_ever, NULL));
}

int main(int argc, char **argv)
{
	CUfileDescr_t descriptor = { .type = CU_FILE_HANDLE_TYPE_OPAQUE_FD };
	CUcontext context;
	CUdeviceptr memory;
	pthread_t thread;

	assert(argc == 3);
	way = argv[1];
	assert((library = dlopen("libcufile.so.0", RTLD_NOW)));
	/* Handlers run in reverse, so this one runs after CUDA's own. */
	if (is("atexit-after-cuda") || is("busy-atexit-after-cuda"))
		atexit(clean_up);
	assert(!CALL(cuFileDriverOpen)().err);

	assert(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
	assert(!cuMemAlloc(&memory, SIZE));
	buffer = (void *)memory;
	descriptor.handle.fd = open(argv[2], O_RDONLY);
	assert(!CALL(cuFileHandleRegister)(&handle, &descriptor).err);
	assert(!CALL(cuFileBufRegister)(buffer, SIZE, 0).err);
	assert(CALL(cuFileRead)(handle, buffer, SIZE, 0, 0) == SIZE);

	if (is("atexit"))
		atexit(clean_up);
	if (is("busy") || is("busy-atexit-after-cuda"))
		leave_io_in_flight();
	if (is("context-gone")) {
		assert(!cuDevicePrimaryCtxReset(0));
		assert(!CALL(cuFileDriverClose_v2)().err);
	}
	if (is("thread-destructor"))
		assert(!pthread_create(&thread, NULL, read_and_end, NULL) && !pthread_join(thread, NULL));
	if (is("dlclose")) {
		assert(!dlclose(library));
		assert(dlopen("libcufile.so.0", RTLD_NOW | RTLD_NOLOAD));
	}
	return 0;
}
