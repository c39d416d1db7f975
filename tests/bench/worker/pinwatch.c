/*
 * A preloaded library that counts the host memory a process pins through the CUDA driver, page
 * cache included, without taking the word of the library under test. That library finds the
 * driver's functions with dlsym, so dlsym is what we stand in front of.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct pin {
	void *address;
	size_t length;
	struct pin *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct pin *pins;
static size_t pinned, peak;

static int (*real_alloc)(void **, size_t, unsigned);
static int (*real_register)(void *, size_t, unsigned);
static int (*real_free)(void *);
static int (*real_unregister)(void *);

size_t pinwatch_peak(void)
{
	pthread_mutex_lock(&lock);
	size_t bytes = peak;
	pthread_mutex_unlock(&lock);
	return bytes;
}

static void remember(void *address, size_t length)
{
	struct pin *pin = malloc(sizeof *pin);
	if (!pin)
		abort();
	pthread_mutex_lock(&lock);
	*pin = (struct pin){ address, length, pins };
	pins = pin;
	pinned += length;
	if (pinned > peak)
		peak = pinned;
	pthread_mutex_unlock(&lock);
}

/* Drops the oldest entry: another thread may have pinned the freed address again already. */
static void forget(void *address)
{
	struct pin **oldest = NULL;

	pthread_mutex_lock(&lock);
	for (struct pin **link = &pins; *link; link = &(*link)->next)
		if ((*link)->address == address)
			oldest = link;
	if (oldest) {
		struct pin *pin = *oldest;
		pinned -= pin->length;
		*oldest = pin->next;
		free(pin);
	}
	pthread_mutex_unlock(&lock);
}

static int watch_alloc(void **address, size_t length, unsigned flags)
{
	int status = real_alloc(address, length, flags);
	if (!status)
		remember(*address, length);
	return status;
}

static int watch_register(void *address, size_t length, unsigned flags)
{
	int status = real_register(address, length, flags);
	if (!status)
		remember(address, length);
	return status;
}

static int watch_free(void *address)
{
	int status = real_free(address);
	if (!status)
		forget(address);
	return status;
}

static int watch_unregister(void *address)
{
	int status = real_unregister(address);
	if (!status)
		forget(address);
	return status;
}

void *dlsym(void *library, const char *name)
{
	static const struct { const char *name; void *real, *watcher; } watched[] = {
		{ "cuMemHostAlloc", &real_alloc, watch_alloc },
		{ "cuMemHostRegister_v2", &real_register, watch_register },
		{ "cuMemFreeHost", &real_free, watch_free },
		{ "cuMemHostUnregister", &real_unregister, watch_unregister },
	};
	void *(*real_dlsym)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
	if (!real_dlsym)
		abort();

	for (size_t i = 0; i < sizeof watched / sizeof *watched; i++) {
		if (!strcmp(name, watched[i].name)) {
			void *real = real_dlsym(library, name);
			if (real)
				memcpy(watched[i].real, &real, sizeof real);
			return real ? watched[i].watcher : NULL;
		}
	}
	return real_dlsym(library, name);
}
