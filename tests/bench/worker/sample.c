/*
 * Times one sample. The GPU buffer is cut into slots of one request each, and every thread cycles
 * through slots of its own. Each slot remembers the file offset that it last got, for the check.
 */
#include "lane.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define MAX_CALLS ((size_t)1 << 18) /* of one thread in one sample */

struct buffer buffer;

static double seconds_on(clockid_t clock)
{
	struct timespec time;
	clock_gettime(clock, &time);
	return time.tv_sec + time.tv_nsec * 1e-9;
}

double now(void)
{
	return seconds_on(CLOCK_MONOTONIC);
}

static double cpu_seconds(void)
{
	return seconds_on(CLOCK_PROCESS_CPUTIME_ID);
}

static uint64_t next_random(uint64_t *state)
{
	*state = *state * 6364136223846793005 + 1442695040888963407;
	return *state >> 24;
}

/* Writes put a slot at its own offset. Reads walk the file with all threads abreast, or jump. */
static void choose_offsets(struct lane *lane, size_t slot)
{
	const struct sample *sample = lane->sample;
	const struct job *job = sample->job;

	for (size_t i = 0; i < job->batch; i++) {
		size_t in_turn = (lane->calls * job->threads + lane->index) * job->batch + i;
		size_t place = job->random ? next_random(&lane->random) : in_turn;
		place = job->write ? slot + i : place % sample->file_slots;
		sample->offsets[slot + i] = place * job->size;
	}
}

static void *run_lane(void *argument)
{
	struct lane *lane = argument;
	struct sample *sample = lane->sample;
	const struct job *job = sample->job;

	enter_context();
	pthread_barrier_wait(&sample->ready);
	lane->start = lane->end = now();
	do {
		size_t slot = lane->index * sample->slots_per_lane +
			      lane->calls * job->batch % sample->slots_per_lane;
		double due = job->pace ? lane->calls * job->size / (job->pace * 1e6) : 0;
		double early = lane->start + due - lane->end;
		if (early > 0) {
			usleep(early * 1e6);
			lane->end = now();
		}
		double before = lane->end;
		choose_offsets(lane, slot);
		sample->api->move(lane, slot);
		lane->end = now();
		lane->latencies[lane->calls++] = lane->end - before;
	} while (lane->calls < MAX_CALLS &&
		 (lane->calls < job->min_calls || lane->end - lane->start < job->millis * 1e-3));
	return NULL;
}

static void prepare_buffer(size_t length, bool registered)
{
	bool too_small = length > buffer.length;

	if (buffer.registered && (too_small || !registered)) {
		CUFILE(cuFileBufDeregister, buffer.base);
		buffer.registered = false;
	}
	if (too_small) {
		if (buffer.base)
			CUDA(cuMemFree_v2, buffer.base);
		CUDA(cuMemAlloc_v2, &buffer.base, length);
		buffer.length = length;
	}
	/* Registration is optional, so a library that refuses it is measured without. */
	if (registered && !buffer.registered)
		buffer.registered = !cufile.cuFileBufRegister(buffer.base, buffer.length, 0).err;
	CUDA(cuMemsetD8_v2, buffer.base, POISON, length);
	CUDA(cuCtxSynchronize);
}

static int open_file(const struct job *job)
{
	int flags = (job->write ? O_RDWR | O_CREAT : O_RDONLY) | (job->direct ? O_DIRECT : 0);
	int fd = open(job->path, flags, 0600);
	if (fd < 0)
		fail("cannot open %s: %s", job->path, strerror(errno));
	return fd;
}

static CUfileHandle_t register_file(int fd)
{
	CUfileDescr_t description = { .type = CU_FILE_HANDLE_TYPE_OPAQUE_FD, .handle.fd = fd };
	CUfileHandle_t handle;
	CUFILE(cuFileHandleRegister, &handle, &description);
	return handle;
}

static void open_files(struct sample *sample, size_t window)
{
	const struct job *job = sample->job;
	struct stat status;

	sample->fds = zeroed(job->handles, sizeof *sample->fds);
	sample->handles = zeroed(job->handles, sizeof *sample->handles);
	for (size_t i = 0; i < job->handles; i++) {
		sample->fds[i] = open_file(job);
		if (sample->api->uses_cufile)
			sample->handles[i] = register_file(sample->fds[i]);
	}
	/* Direct writes that extend a file run one at a time, whoever issues them. */
	if (job->write && job->direct)
		check_status("posix_fallocate", posix_fallocate(sample->fds[0], 0, window));
	if (fstat(sample->fds[0], &status))
		fail("fstat: %s", strerror(errno));
	sample->file_slots = MAX(status.st_size / job->size, 1);
}

static void close_files(struct sample *sample)
{
	for (size_t i = 0; i < sample->job->handles; i++) {
		if (sample->api->uses_cufile)
			cufile.cuFileHandleDeregister(sample->handles[i]);
		close(sample->fds[i]);
	}
	free(sample->fds);
	free(sample->handles);
}

static void open_driver(void)
{
	static bool opened;
	if (!opened)
		CUFILE(cuFileDriverOpen);
	opened = true;
}

/* Work that a library leaves to the background, such as unpinning, belongs to the sample. */
static double cpu_seconds_once_quiet(void)
{
	double used = cpu_seconds();
	for (int step = 0; step < 20; step++) {
		double before = used;
		usleep(5000);
		used = cpu_seconds();
		if (used - before < 0.001)
			break;
	}
	return used;
}

static int by_value(const void *a, const void *b)
{
	return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

/* Packs the lanes' latencies at the start of the array that they share, and sorts them. */
static void reply_times(const struct job *job, const struct lane *lanes)
{
	double start = lanes[0].start, end = lanes[0].end;
	float *latencies = lanes[0].latencies;
	size_t calls = 0;

	for (size_t i = 0; i < job->threads; i++) {
		start = MIN(start, lanes[i].start);
		end = MAX(end, lanes[i].end);
		memmove(latencies + calls, lanes[i].latencies, lanes[i].calls * sizeof *latencies);
		calls += lanes[i].calls;
	}
	qsort(latencies, calls, sizeof *latencies, by_value);
	reply("\"bytes\":%zu,\"calls\":%zu,\"seconds\":%.9f,\"p99_seconds\":%.9f,",
	      calls * job->batch * job->size, calls, end - start, latencies[calls * 99 / 100]);
}

static size_t anonymous_bytes(void)
{
	size_t resident, shared;
	FILE *statm = fopen("/proc/self/statm", "r");
	if (!statm || fscanf(statm, "%*s %zu %zu", &resident, &shared) != 2)
		fail("cannot read /proc/self/statm");
	fclose(statm);
	return (resident - shared) * getpagesize();
}

/* The worker's own staging memory is no part of the library's. */
static void reply_memory(size_t own_pinned)
{
	size_t (*peak)(void) = dlsym(RTLD_DEFAULT, "pinwatch_peak");
	if (peak)
		reply("\"pinned_bytes\":%zu,", peak() - own_pinned);
	reply("\"heap_bytes\":%zu,", anonymous_bytes());
}

void run_sample(const struct job *job)
{
	if (!job->size || !job->threads || job->threads > 256 || !job->batch || !job->handles)
		fail("size, batch and handles must not be 0, and threads must be 1 to 256");

	struct sample sample = { .job = job, .api = find_api(job->api) };
	size_t round = job->size * job->batch * job->threads;
	sample.slots_per_lane = MAX(job->window / round, 1) * job->batch;
	size_t slots = sample.slots_per_lane * job->threads, window = slots * job->size;
	sample.offsets = zeroed(slots, sizeof *sample.offsets);
	for (size_t slot = 0; slot < slots; slot++)
		sample.offsets[slot] = UNUSED_SLOT;

	staging();
	if (sample.api->uses_cufile)
		open_driver();
	if (sample.api->uses_cufile || !sample.api->uses_host_memory)
		prepare_buffer(window, sample.api->uses_cufile && job->registered);
	if (sample.api->uses_cufile && job->write)
		upload_pattern(buffer.base, window);
	open_files(&sample, window);

	struct lane lanes[job->threads];
	float *latencies = zeroed(job->threads * MAX_CALLS, sizeof *latencies);
	pthread_barrier_init(&sample.ready, NULL, job->threads);
	for (size_t i = 0; i < job->threads; i++) {
		lanes[i] = (struct lane){ .sample = &sample, .index = i,
					  .latencies = latencies + i * MAX_CALLS };
		open_lane(&lanes[i]);
	}

	if (job->trains)
		start_trainer();

	/* Lane 0 is this thread, which keeps whatever a library caches for each caller. */
	double cpu_before = cpu_seconds();
	for (size_t i = 1; i < job->threads; i++)
		check_status("pthread_create",
			     pthread_create(&lanes[i].thread, NULL, run_lane, &lanes[i]));
	run_lane(&lanes[0]);
	for (size_t i = 1; i < job->threads; i++)
		pthread_join(lanes[i].thread, NULL);
	if (job->trains)
		reply("\"steps_kept\":%.4f,", stop_trainer());
	reply("\"cpu_seconds\":%.6f,", cpu_seconds_once_quiet() - cpu_before);
	reply_times(job, lanes);
	free(latencies);
	reply_memory(STAGING_BYTES);

	if (sample.api->uses_cufile) {
		reply("\"registered\":%s,", buffer.registered ? "true" : "false");
		reply_counters(sample.handles[0]);
		if (job->write)
			verify_file(job, sample.offsets, slots);
		else if (sample.api->uses_host_memory)
			for (size_t i = 0; i < job->threads; i++)
				check_pattern(lanes[i].host, job->size, lanes[i].host_offset);
		else
			verify_device(buffer.base, job->size, sample.offsets, slots);
	}
	for (size_t i = 0; i < job->threads; i++)
		close_lane(&lanes[i]);
	close_files(&sample);
	pthread_barrier_destroy(&sample.ready);
	free(sample.offsets);
}

/* Means something only as a process's first command. */
void run_first_read(const struct job *job)
{
	const off_t offset = 0;
	prepare_buffer(job->size, false);

	double cpu_before = cpu_seconds(), start = now();
	open_driver();
	int fd = open_file(job);
	CUfileHandle_t handle = register_file(fd);
	check_count(cufile.cuFileRead(handle, buffer.base, job->size, offset, 0), job->size);
	double seconds = now() - start;

	reply("\"bytes\":%zu,\"calls\":1,\"seconds\":%.9f,\"p99_seconds\":%.9f,\"cpu_seconds\":%.6f,",
	      job->size, seconds, seconds, cpu_seconds_once_quiet() - cpu_before);
	usleep(job->millis * 1000); /* Pools may grow in the background. */
	reply_memory(0);
	reply_counters(handle);
	verify_device(buffer.base, job->size, &offset, 1);
	cufile.cuFileHandleDeregister(handle);
	close(fd);
}

void run_idle(const struct job *job)
{
	double cpu_before = cpu_seconds(), start = now();
	usleep(job->millis * 1000);
	reply("\"idle_cores\":%.6f,", (cpu_seconds() - cpu_before) / (now() - start));
}
