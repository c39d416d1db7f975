/*
 * Copies a file through GPU memory, and prints the routes that its bytes took.
 *
 *   cc roundtrip.c -o roundtrip -I/usr/local/cuda/include \
 *      $(pkg-config --cflags --libs gpudio-cufile) -lcuda
 *   ./roundtrip SOURCE NEW_FILE
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <cuda.h>
#include <cufile.h>

#define BUFFER_SIZE (16 << 20)

static void check_cuda(CUresult result, const char *what)
{
	if (result != CUDA_SUCCESS) {
		fprintf(stderr, "%s: CUDA error %d\n", what, result);
		exit(1);
	}
}

/* A negative result is -1 with errno set, or minus a cuFile error code. */
static ssize_t check(ssize_t result, const char *what)
{
	if (result >= 0)
		return result;
	if (result == -1)
		perror(what);
	else
		fprintf(stderr, "%s: %s\n", what, CUFILE_ERRSTR((int)result));
	exit(1);
}

static CUfileHandle_t open_handle(const char *path, int flags)
{
	CUfileDescr_t descriptor = { .type = CU_FILE_HANDLE_TYPE_OPAQUE_FD };
	CUfileHandle_t handle;

	descriptor.handle.fd = check(open(path, flags, 0666), path);
	check(-(ssize_t)cuFileHandleRegister(&handle, &descriptor).err, path);
	return handle;
}

/* Only gpudio's library has this function, so only its header declares it. */
static void print_report(CUfileHandle_t handle)
{
#ifdef GPUDIO_CUFILE_H
	size_t room = check(gpudioGetReport(handle, NULL, 0), "report") + 1;
	char *json = malloc(room);

	if (json && gpudioGetReport(handle, json, room) > 0)
		puts(json);
	free(json);
#else
	(void)handle;
#endif
}

int main(int argc, char **argv)
{
	CUdevice gpu;
	CUcontext context;
	CUdeviceptr memory;

	if (argc != 3) {
		fprintf(stderr, "usage: %s SOURCE NEW_FILE\n", argv[0]);
		return 2;
	}
	check_cuda(cuInit(0), "cuInit");
	check_cuda(cuDeviceGet(&gpu, 0), "cuDeviceGet");
	check_cuda(cuDevicePrimaryCtxRetain(&context, gpu), "cuDevicePrimaryCtxRetain");
	check_cuda(cuCtxSetCurrent(context), "cuCtxSetCurrent");
	check_cuda(cuMemAlloc(&memory, BUFFER_SIZE), "cuMemAlloc");

	void *buffer = (void *)memory;
	CUfileHandle_t source = open_handle(argv[1], O_RDONLY);
	CUfileHandle_t copy = open_handle(argv[2], O_WRONLY | O_CREAT | O_EXCL);

	/* Optional, and worth it for a buffer that is used again and again. */
	check(-(ssize_t)cuFileBufRegister(buffer, BUFFER_SIZE, 0).err, "cuFileBufRegister");

	for (off_t offset = 0;; offset += BUFFER_SIZE) {
		ssize_t size = check(cuFileRead(source, buffer, BUFFER_SIZE, offset, 0), argv[1]);

		check(cuFileWrite(copy, buffer, size, offset, 0), argv[2]);
		if (size < BUFFER_SIZE)
			break;
	}
	print_report(source);
	print_report(copy);

	cuFileBufDeregister(buffer);
	cuFileHandleDeregister(source);
	cuFileHandleDeregister(copy);
	cuFileDriverClose();
	check_cuda(cuMemFree(memory), "cuMemFree");
	return 0;
}
