/*
 * Storage that stalls, fails and stutters on request. Opened with RTLD_DEEPBIND, it loads
 * libcufile as its dependency and takes that library's positioned reads and writes.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static atomic_int held, waiting, calls, bad_errno, most_bytes;
static atomic_long synced_bytes;
static atomic_int spared_fd = -1;
static atomic_long bad_offset = -1;

/* While on, no read or write returns. Meanwhile the page cache seems to be empty. */
void storage_hold(int on)
{
	held = !!on;
	syscall(SYS_futex, &held, FUTEX_WAKE_PRIVATE, INT_MAX);
}

/* This descriptor is never held. */
void storage_spare(int fd)
{
	spared_fd = fd;
}

/* Returns once this many calls are being held together. */
void storage_await(int count)
{
	while (waiting < count)
		usleep(500);
}

/* Calls that cover this offset fail; -1 is none. */
void storage_fail_at(int offset, int error)
{
	bad_errno = error;
	bad_offset = offset;
}

/* Calls move at most this many bytes, and every third is interrupted. */
void storage_stutter(int bytes)
{
	most_bytes = bytes;
}

int storage_calls(void)
{
	return calls;
}

/* The bytes written through descriptors that have O_DSYNC. */
int storage_synced_bytes(void)
{
	return synced_bytes;
}

static ssize_t transfer(long call, int fd, void *data, size_t size, off_t offset)
{
	int nth = calls++;

	/* Held calls sleep, because hundreds that poll would starve an emulated CPU. */
	for (waiting++; held && fd != spared_fd;)
		syscall(SYS_futex, &held, FUTEX_WAIT_PRIVATE, 1, NULL);
	waiting--;
	if (bad_offset >= offset && (size_t)(bad_offset - offset) < size)
		return errno = bad_errno, -1;
	if (most_bytes && nth % 3 == 0)
		return errno = EINTR, -1;
	if (most_bytes && size > (size_t)most_bytes)
		size = most_bytes;
	return syscall(call, fd, data, size, offset);
}

ssize_t pread(int fd, void *data, size_t size, off_t offset)
{
	return transfer(SYS_pread64, fd, data, size, offset);
}

ssize_t pwrite(int fd, const void *data, size_t size, off_t offset)
{
	ssize_t written = transfer(SYS_pwrite64, fd, (void *)data, size, offset);

	if (written > 0 && fcntl(fd, F_GETFL) & O_DSYNC)
		synced_bytes += written;
	return written;
}

ssize_t preadv2(int fd, const struct iovec *parts, int count, off_t offset, int flags)
{
	if (held && fd != spared_fd && flags & RWF_NOWAIT)
		return errno = EAGAIN, -1;
	return count ? pread(fd, parts->iov_base, parts->iov_len, offset) : 0;
}

__typeof__(pread64) pread64 __attribute__((alias("pread")));
__typeof__(pwrite64) pwrite64 __attribute__((alias("pwrite")));
