// The real kernels that I/O is ordered against, or runs beside.
typedef unsigned long long u64;

static __device__ u64 nanoseconds()
{
	u64 time;
	asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
	return time;
}

// Runs until the host sets flags[0], or for `limit` nanoseconds. flags[1] says that it has begun,
// flags[2] that it has ended.
extern "C" __global__ void spin(volatile unsigned *flags, u64 limit)
{
	u64 start = nanoseconds();
	flags[1] = 1;
	__threadfence_system();
	while (!flags[0] && nanoseconds() - start < limit)
		__nanosleep(1000);
	flags[2] = 1;
	__threadfence_system();
}

// Takes its time first, so that whatever fails to wait for it sees the old bytes.
extern "C" __global__ void add(unsigned char *target, const unsigned char *source, u64 count,
			       u64 amount, u64 delay)
{
	for (u64 start = nanoseconds(); nanoseconds() - start < delay;)
		__nanosleep(1000);
	for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
		target[i] = source[i] + amount;
}
