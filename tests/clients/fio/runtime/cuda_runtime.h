/*
 * The few CUDA runtime calls that fio makes, on top of the driver's. NVIDIA's runtime cannot run
 * on the stand-in driver, because it needs the real one's private tables.
 */
#ifndef STANDIN_CUDA_RUNTIME_H
#define STANDIN_CUDA_RUNTIME_H

#include <stddef.h>

typedef enum { cudaSuccess } cudaError_t;
enum cudaMemcpyKind { cudaMemcpyHostToDevice = 1, cudaMemcpyDeviceToHost };

int cuInit(unsigned flags);
int cuGetErrorName(int error, const char **name);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuMemAlloc_v2(void **address, size_t size);
int cuMemFree_v2(void *address);
int cuMemsetD8_v2(void *address, unsigned char value, size_t size);
int cuMemcpy(void *to, const void *from, size_t size);

#define cudaMalloc cuMemAlloc_v2
#define cudaFree cuMemFree_v2
#define cudaMemset cuMemsetD8_v2
#define cudaMemcpy(to, from, size, kind) cuMemcpy(to, from, size)

static inline cudaError_t cudaSetDevice(int device)
{
	void *context;

	return cuInit(0) ?: cuDevicePrimaryCtxRetain(&context, device) ?: cuCtxSetCurrent(context);
}

static inline const char *cudaGetErrorName(cudaError_t error)
{
	const char *name;

	return cuGetErrorName(error, &name) ? "unknown" : name;
}

#endif
