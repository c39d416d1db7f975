/* A plug-in that runs a batch in its constructor, while its loader holds the dynamic linker's lock. */
#include <assert.h>
#include <fcntl.h>
#include <stdlib.h>

#include <cufile.h>

static char data[4096];
size_t bytes_read;

__attribute__((constructor)) static void read_on_load(void)
{
	CUfileDescr_t descriptor = { .type = CU_FILE_HANDLE_TYPE_OPAQUE_FD };
	CUfileIOParams_t entry = { .mode = CUFILE_BATCH, .opcode = CUFILE_READ };
	CUfileBatchHandle_t batch;
	CUfileIOEvents_t event;
	unsigned count = 1;

	descriptor.handle.fd = open(getenv("FILE_TO_READ"), O_RDONLY);
	entry.u.batch.devPtr_base = data;
	entry.u.batch.size = sizeof(data);
	assert(!cuFileHandleRegister(&entry.fh, &descriptor).err);
	assert(!cuFileBatchIOSetUp(&batch, 1).err);
	assert(!cuFileBatchIOSubmit(batch, 1, &entry, 0).err);
	assert(!cuFileBatchIOGetStatus(batch, 1, &count, &event, NULL).err && count == 1);
	bytes_read = event.ret;
}
