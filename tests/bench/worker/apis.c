/* The ways to move a sample's data, and what each needs in a lane. */
#include "lane.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

void check_count(ssize_t count, size_t wanted)
{
	if (count != (ssize_t)wanted)
		fail("a request for %zu bytes gave %zd%s%s", wanted, count, count == -1 ? ": " : "",
		     count == -1 ? strerror(errno) : "");
}

static CUfileHandle_t next_handle(const struct lane *lane)
{
	return lane->sample->handles[lane->calls % lane->sample->job->handles];
}

static void move_blocking(struct lane *lane, size_t slot)
{
	const struct job *job = lane->sample->job;
	off_t offset = lane->sample->offsets[slot], position = slot * job->size;
	CUfileHandle_t file = next_handle(lane);

	check_count(job->write ? cufile.cuFileWrite(file, buffer.base, job->size, offset, position) :
				 cufile.cuFileRead(file, buffer.base, job->size, offset, position),
		    job->size);
}

/* A blocking read into host memory. The lane's one buffer takes every slot's data. */
static void move_host(struct lane *lane, size_t slot)
{
	size_t size = lane->sample->job->size;

	lane->host_offset = lane->sample->offsets[slot];
	check_count(cufile.cuFileRead(next_handle(lane), lane->host, size, lane->host_offset, 0), size);
}

static void move_batch(struct lane *lane, size_t slot)
{
	const struct job *job = lane->sample->job;

	for (size_t i = 0; i < job->batch; i++) {
		CUfileIOParams_t *entry = &lane->entries[i];
		entry->mode = CUFILE_BATCH;
		entry->opcode = CUFILE_READ;
		entry->fh = next_handle(lane);
		entry->cookie = entry;
		entry->u.batch.devPtr_base = buffer.base;
		entry->u.batch.devPtr_offset = (slot + i) * job->size;
		entry->u.batch.file_offset = lane->sample->offsets[slot + i];
		entry->u.batch.size = job->size;
	}
	CUFILE(cuFileBatchIOSubmit, lane->batch, job->batch, lane->entries, 0);
	for (unsigned left = job->batch, count; left; left -= count) {
		count = left;
		CUFILE(cuFileBatchIOGetStatus, lane->batch, left, &count, lane->events, NULL);
		if (count > left)
			fail("%u events for %u entries", count, left);
		for (unsigned i = 0; i < count; i++)
			check_count(lane->events[i].ret, job->size);
	}
}

static void move_stream(struct lane *lane, size_t slot)
{
	size_t size = lane->sample->job->size;
	off_t offset = lane->sample->offsets[slot], position = slot * size;
	ssize_t count = 0;

	CUFILE(cuFileReadAsync, next_handle(lane), buffer.base, &size, &offset, &position, &count,
	       lane->stream);
	CUDA(cuStreamSynchronize, lane->stream);
	check_count(count, size);
}

/* The link's ceiling: copies from pinned memory, queued back to back. */
static void move_pinned(struct lane *lane, size_t slot)
{
	size_t size = lane->sample->job->size;

	for (size_t done = 0; done < size; done += STAGING_BYTES)
		CUDA(cuMemcpyHtoDAsync_v2, buffer.base + slot * size + done, staging(),
		     MIN(STAGING_BYTES, size - done), lane->stream);
	CUDA(cuStreamSynchronize, lane->stream);
}

/* The disk's ceiling: plain I/O on host memory. */
static void move_posix(struct lane *lane, size_t slot)
{
	const struct job *job = lane->sample->job;
	off_t offset = lane->sample->offsets[slot];
	int fd = lane->sample->fds[0];

	check_count(job->write ? pwrite(fd, lane->host, job->size, offset) :
				 pread(fd, lane->host, job->size, offset),
		    job->size);
}

const struct api *find_api(const char *name)
{
	static const struct api apis[] = {
		{ "blocking", true, false, move_blocking }, { "batch", true, false, move_batch },
		{ "stream", true, false, move_stream },     { "pinned", false, false, move_pinned },
		{ "posix", false, true, move_posix },       { "host", true, true, move_host },
	};
	for (size_t i = 0; i < sizeof apis / sizeof *apis; i++)
		if (!strcmp(name, apis[i].name))
			return &apis[i];
	fail("unknown api %s", name);
}

void open_lane(struct lane *lane)
{
	const struct job *job = lane->sample->job;
	const struct api *api = lane->sample->api;

	lane->random = (job->seed * 1000 + lane->index + 1) * 0x9e3779b97f4a7c15;
	if (api->uses_host_memory) {
		lane->host = aligned_alloc(2 * MIB, MAX(job->size, 2 * MIB));
		if (!lane->host)
			fail("out of memory");
		madvise(lane->host, MAX(job->size, 2 * MIB), MADV_HUGEPAGE);
		if (api->move == move_host)
			memset(lane->host, POISON, job->size);
		else
			fill_pattern(lane->host, job->size, 0);
	}
	if (api->move == move_stream || api->move == move_pinned)
		CUDA(cuStreamCreate, &lane->stream, 1 /* non-blocking */);
	if (api->move == move_stream)
		CUFILE(cuFileStreamRegister, lane->stream, 15 /* fixed and page-aligned inputs */);
	if (api->move == move_batch) {
		lane->entries = zeroed(job->batch, sizeof *lane->entries);
		lane->events = zeroed(job->batch, sizeof *lane->events);
		CUFILE(cuFileBatchIOSetUp, &lane->batch, job->batch);
	}
}

void close_lane(struct lane *lane)
{
	if (lane->sample->api->move == move_batch)
		cufile.cuFileBatchIODestroy(lane->batch);
	if (lane->sample->api->move == move_stream)
		CUFILE(cuFileStreamDeregister, lane->stream);
	if (lane->stream)
		CUDA(cuStreamDestroy_v2, lane->stream);
	free(lane->entries);
	free(lane->events);
	free(lane->host);
}
