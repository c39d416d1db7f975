/* What the timing of a sample shares with the ways to move its data. A lane is one thread. */
#ifndef LANE_H
#define LANE_H

#include <pthread.h>

#include "worker.h"

#define POISON 0xa5

struct lane;

/* A way to move data. `move` carries job->batch slots, from `slot` on. */
struct api {
	const char *name;
	bool uses_cufile, uses_host_memory;
	void (*move)(struct lane *, size_t slot);
};

struct sample {
	const struct job *job;
	const struct api *api;
	int *fds;
	CUfileHandle_t *handles;
	off_t *offsets;
	size_t slots_per_lane, file_slots;
	pthread_barrier_t ready;
};

struct lane {
	struct sample *sample;
	pthread_t thread;
	size_t index, calls;
	uint64_t random;
	double start, end;
	float *latencies;
	char *host;
	off_t host_offset;
	void *stream;
	CUfileBatchHandle_t batch;
	CUfileIOParams_t *entries;
	CUfileIOEvents_t *events;
} __attribute__((aligned(128)));

extern struct buffer {
	char *base;
	size_t length;
	bool registered;
} buffer;

const struct api *find_api(const char *name);
void check_count(ssize_t count, size_t wanted);
void open_lane(struct lane *lane);
void close_lane(struct lane *lane);

#endif
