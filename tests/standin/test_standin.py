"""The stand-in is as strict as its README says. Runs on the host and in the lab."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import unittest
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint64
from pathlib import Path

import standin
from standin import GRANULARITY, Cuda

cuda = Cuda()
MIB = 1 << 20
PAGE = os.sysconf("SC_PAGE_SIZE")
BUFFER_ID, CONTEXT, SYNC_MEMOPS = 7, 1, 6
CAN_EXPORT = cuda.attribute(124) == 1


def python(code, **variables):
    return subprocess.run(
        [sys.executable, "-c", f"from standin import *\n{code}"],
        cwd=Path(__file__).parent,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )


@contextmanager
def knob(name, value):
    before = cuda.get(name)
    cuda.set(name, value)
    try:
        yield
    finally:
        cuda.set(name, before)


def pointer(attribute, address):
    return cuda.result("cuPointerGetAttribute", attribute, address)


class Case(unittest.TestCase):
    def setUp(self):
        self.context = cuda.use(0)
        self.addCleanup(cuda.reset)

    def gives(self, status, name, *arguments):
        self.assertEqual(cuda.status(name, *arguments), status, name)


class Memory(Case):
    def test_the_cpu_cannot_touch_device_memory(self):
        ended = python("import ctypes; ctypes.string_at(Cuda().alloc(4096), 1)")
        self.assertEqual(ended.returncode, -signal.SIGSEGV)

    def test_every_kind_round_trips_and_is_bounded(self):
        data = os.urandom(8192)
        for kind in ("", "_pool", "_managed", "_pinned", "_virtual"):
            with self.subTest(kind):
                base = getattr(cuda, f"alloc{kind}")(4 * MIB)
                cuda.upload(base + GRANULARITY - 99, data)
                self.assertEqual(cuda.download(base + GRANULARITY - 99, len(data)), data)
                self.gives(standin.INVALID_VALUE, "cuMemcpy", base + 4 * MIB - 1, data, 2)
                owned = kind not in ("_pool", "_virtual")
                self.assertEqual(pointer(CONTEXT, base), self.context if owned else 0)

    def test_a_freed_address_returns_as_another_buffer(self):
        first = cuda.alloc(MIB)
        identity = pointer(BUFFER_ID, first)
        cuda.fill(first, 0, MIB)
        cuda.free(first)
        self.gives(standin.INVALID_VALUE, "cuMemsetD8_v2", first, 0, 1)
        self.assertEqual(cuda.alloc(MIB), first)
        self.assertNotEqual(pointer(BUFFER_ID, first), identity)
        self.assertEqual(cuda.download(first, 2), b"\xcd\xcd")

    def test_scattered_memory_round_trips(self):
        data = os.urandom(300_000)
        with knob("scatter", 1):
            base = cuda.alloc(MIB)
        cuda.fill(base, 5, MIB)
        cuda.upload(base + 99, data)
        self.assertEqual(cuda.download(base, MIB), (b"\5" * 99 + data).ljust(MIB, b"\5"))

    def test_skew_misaligns_small_allocations(self):
        with knob("skew", 1):
            self.assertEqual(cuda.alloc(4096) % 4096, 512)

    def test_pinned_bytes_and_their_peak(self):
        before = cuda.get("pinned_bytes")
        cuda.call("cuMemFreeHost", cuda.alloc_pinned(MIB))
        self.assertEqual(cuda.get("pinned_bytes"), before)
        self.assertEqual(cuda.get("pinned_peak"), before + MIB)
        with knob("pinned_limit", before):
            self.gives(standin.OUT_OF_MEMORY, "cuMemHostAlloc", byref(c_uint64()), 1, 0)

    def test_a_read_only_file_registers_only_as_such(self):
        libc = ctypes.CDLL(None)
        libc.mmap.restype = c_uint64
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(b"x" * 2 * PAGE)
            host = libc.mmap(None, c_uint64(2 * PAGE), 1, 1, file.fileno(), c_uint64(0))
            self.gives(standin.INVALID_VALUE, "cuMemHostRegister_v2", host, 2 * PAGE, 0)
            self.gives(0, "cuMemHostRegister_v2", host, 2 * PAGE, 8)
            self.gives(712, "cuMemHostRegister_v2", host + PAGE, PAGE, 8)
            device = cuda.alloc(2 * PAGE)
            self.gives(standin.INVALID_VALUE, "cuMemcpyDtoH_v2", host, device, 1)
            file.truncate(PAGE)
            cuda.call("cuMemcpyHtoD_v2", device, host, 2 * PAGE)
            self.assertEqual(cuda.download(device + PAGE - 1, 2), b"x\xdd")
            cuda.call("cuMemHostUnregister", host)


class Streams(Case):
    def test_a_source_reused_too_early_gives_wrong_data(self):
        stream, host, device = cuda.stream(), cuda.alloc_pinned(4), cuda.alloc(4)
        ctypes.memset(host, 1, 4)
        with cuda.held(stream):
            cuda.call("cuMemcpyHtoDAsync_v2", device, host, 4, stream)
            ctypes.memset(host, 2, 4)
            self.gives(standin.NOT_READY, "cuStreamQuery", stream)
        cuda.synchronize(stream)
        self.assertEqual(cuda.download(device, 4), b"\2" * 4)

    def test_work_is_late_unless_it_is_awaited(self):
        stream, host, device = cuda.stream(), cuda.alloc_pinned(4), cuda.alloc(4)
        with knob("latency_us", 3_600_000_000):
            cuda.call("cuMemsetD8Async", device, 7, 4, stream)
            cuda.call("cuMemcpyDtoHAsync_v2", host, device, 4, stream)
            self.assertEqual(ctypes.string_at(host, 4), bytes(4))
            cuda.synchronize(stream)
        self.assertEqual(ctypes.string_at(host, 4), b"\7" * 4)

    def test_plain_calls_return_early_without_sync_memops(self):
        managed = cuda.alloc_managed(4)
        with knob("latency_us", 3_600_000_000):
            cuda.call("cuMemcpyHtoD_v2", managed, b"late", 4)
            self.assertEqual(ctypes.string_at(managed, 4), bytes(4))
            cuda.call("cuPointerSetAttribute", byref(c_int(1)), SYNC_MEMOPS, managed)
            cuda.call("cuMemsetD8_v2", managed, ord("g"), 1)
            self.assertEqual(ctypes.string_at(managed, 4), b"gate")

    def test_events_and_the_default_stream_order_other_streams(self):
        first, second, blocking = cuda.stream(), cuda.stream(), cuda.stream(blocking=True)
        event = cuda.result("cuEventCreate", 2)
        with cuda.held(first):
            cuda.call("cuEventRecord", event, first)
            cuda.call("cuStreamWaitEvent", second, event, 0)
            self.gives(standin.NOT_READY, "cuStreamQuery", second)
            self.gives(0, "cuStreamQuery", 0)
        with cuda.held(blocking):
            self.gives(standin.NOT_READY, "cuStreamQuery", 0)
        cuda.synchronize(second)
        self.gives(0, "cuEventQuery", event)

    def test_a_stream_waits_for_a_value(self):
        stream, flag = cuda.stream(), cuda.alloc_pinned(8)
        cuda.call("cuStreamWaitValue32_v2", stream, flag, 5, 0)
        cuda.call("cuStreamWriteValue32_v2", stream, flag + 4, 9, 0)
        self.gives(standin.NOT_READY, "cuStreamQuery", stream)
        ctypes.c_uint32.from_address(flag).value = 6
        cuda.synchronize(stream)
        self.assertEqual(ctypes.c_uint32.from_address(flag + 4).value, 9)

    def test_a_batch_copies_every_entry(self):
        stream, host, device = cuda.stream(), cuda.alloc_pinned(4), cuda.alloc(4)
        ctypes.memmove(host, b"abcd", 4)
        pair = c_uint64 * 2
        copies = pair(device, device + 3), pair(host + 1, host), pair(3, 1), 2
        cuda.call("cuMemcpyBatchAsync_v2", *copies, (c_int * 6)(1), pair(), 1, stream)
        cuda.synchronize(stream)
        self.assertEqual(cuda.download(device, 4), b"bcda")

    def test_freeing_waits_for_running_work_and_blocks_other_threads(self):
        def free(name, address):
            cuda.use(0)
            cuda.call(name, address)

        plain = ctypes.create_string_buffer(64)
        cuda.call("cuMemHostRegister_v2", plain, 64, 0)
        for name, address in (
            ("cuMemFree_v2", cuda.alloc(1)),
            ("cuMemFreeHost", cuda.alloc_pinned(1)),
            ("cuMemHostUnregister", plain),
        ):
            freeing = threading.Thread(target=free, args=(name, address))
            with cuda.held(cuda.stream()):
                freeing.start()
                for _ in range(200):
                    other = threading.Thread(target=cuda.result, args=("cuDeviceGetCount",))
                    other.start()
                    other.join(0.05)
                    if other.is_alive():
                        break
                    freeing.join(0.05)
                self.assertTrue(freeing.is_alive() and other.is_alive())
            freeing.join()
            other.join()

    def test_the_copy_kernel_holds_its_stream_and_copies(self):
        stream, host, device = cuda.stream(), cuda.alloc_pinned(128), cuda.alloc(4)
        module = cuda.result("cuModuleLoadData", b"")
        kernel = cuda.result("cuModuleGetFunction", module, b"gpudio_copy")
        slot = (c_uint64 * 9).from_address(host)
        slot[0], slot[8] = 1, int.from_bytes(b"post", "little")
        arguments = byref(ctypes.pointer(c_uint64(host)))
        cuda.call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, None)
        event = cuda.result("cuEventCreate", 2)
        cuda.call("cuCtxRecordEvent", self.context, event)
        for order in ([device, host + 64, 4], [device + 1, 0, 2], [0, 0, 0]):
            while slot[4] != slot[0]:
                threading.Event().wait(0.001)
            self.gives(standin.NOT_READY, "cuEventQuery", event)
            slot[1:4] = order
            slot[0] += 1
        cuda.call("cuEventSynchronize", event)
        self.assertEqual(cuda.download(device, 4), b"p\0\0t")

    def test_streams_can_share_one_queue(self):
        with knob("queues", 1):
            context = cuda.result("cuCtxCreate_v2", 0, 0)
        first, second = cuda.stream(), cuda.stream()
        with cuda.held(first), knob("latency_us", 0):
            cuda.call("cuMemsetD8Async", cuda.alloc(1), 0, 1, second)
            threading.Event().wait(0.05)
            self.gives(standin.NOT_READY, "cuStreamQuery", second)
        cuda.call("cuCtxDestroy_v2", context)


class Rules(Case):
    def test_contexts_are_checked(self):
        created = cuda.get("contexts_created.0")
        context = cuda.result("cuCtxCreate_v2", 0, 0)
        self.assertEqual(cuda.get("contexts_created.0"), created + 1)
        address, stream = cuda.alloc(1), cuda.stream()
        event = cuda.result("cuEventCreate", 0)
        cuda.call("cuCtxSetCurrent", self.context)
        self.gives(standin.INVALID_HANDLE, "cuEventRecord", event, 0)
        cuda.call("cuCtxDestroy_v2", context)
        self.gives(standin.INVALID_HANDLE, "cuStreamQuery", stream)
        self.gives(standin.INVALID_VALUE, "cuMemFree_v2", address)
        while cuda.result("cuCtxGetCurrent"):
            cuda.call("cuCtxPopCurrent_v2", None)
        self.gives(standin.INVALID_CONTEXT, "cuMemAlloc_v2", byref(c_uint64()), 1)

    def test_the_second_gpu_leaves_the_first_alone(self):
        if cuda.result("cuDeviceGetCount") < 2:
            self.skipTest("this guest has one GPU")
        ended = python("c = Cuda(1); c.alloc(1); print(c.get('contexts.0'), c.get('contexts.1'))")
        self.assertEqual(ended.stdout, "0 1\n")

    def test_calls_are_refused_in_a_callback(self):
        seen = []
        function = standin.HostFunction(lambda _: seen.append(cuda.status("cuStreamQuery", 0)))
        cuda.call("cuLaunchHostFunc", 0, function, None)
        cuda.synchronize()
        self.assertEqual(seen, [standin.NOT_PERMITTED])

    def test_calls_are_refused_after_fork(self):
        ended = python(
            "import os; c = Cuda()\n"
            "if not os.fork(): os._exit(c.status('cuInit', 0))\n"
            "print(os.waitstatus_to_exitcode(os.wait()[1]))"
        )
        self.assertEqual(ended.stdout, f"{standin.NOT_INITIALIZED}\n")

    def test_the_nth_call_fails(self):
        before = cuda.calls("cuCtxSynchronize")
        cuda.fail("cuCtxSynchronize", nth=2, times=2, status=700)
        self.assertEqual([cuda.status("cuCtxSynchronize") for _ in range(4)], [0, 700, 700, 0])
        self.assertEqual(cuda.calls("cuCtxSynchronize"), before + 4)

    def test_the_environment_makes_calls_fail(self):
        code = "c = Cuda(); print([c.status('cuCtxSynchronize') for _ in range(3)])"
        ended = python(code, CUDA_STANDIN_FAIL="cuMemAlloc,cuCtxSynchronize:2+:719")
        self.assertEqual(ended.stdout, "[0, 719, 719]\n")
        self.assertEqual(python(code, CUDA_STANDIN_FAIL="cuTypo").returncode, -signal.SIGABRT)


class Export(Case):
    def refuses(self, status, address, size):
        self.gives(status, "cuMemGetHandleForAddressRange", byref(c_int()), address, size, 1, 0)

    def test_only_whole_pages_of_some_kinds(self):
        device = cuda.alloc(2 * PAGE)
        for offset, size in ((512, PAGE), (0, 512), (PAGE, 2 * PAGE)):
            self.refuses(standin.INVALID_VALUE, device + offset, size)
        for alloc in (cuda.alloc_pool, cuda.alloc_managed, cuda.alloc_pinned):
            self.refuses(standin.INVALID_VALUE, alloc(PAGE), PAGE)
        virtual = cuda.alloc_virtual(3 * GRANULARITY)
        cuda.call("cuMemUnmap", virtual + GRANULARITY, GRANULARITY)
        self.refuses(standin.INVALID_VALUE, virtual, 3 * GRANULARITY)
        with knob("export", 0):
            self.refuses(standin.NOT_SUPPORTED, device, PAGE)

    @unittest.skipUnless(CAN_EXPORT, "needs the lab's GPU")
    def test_a_virtual_range_is_one_dma_buf(self):
        fd = cuda.export(cuda.alloc_virtual(4 * MIB) + MIB, 2 * MIB)
        self.assertEqual(os.lseek(fd, 0, os.SEEK_END), 2 * MIB)
        os.close(fd)

    @unittest.skipUnless(CAN_EXPORT, "needs the lab's GPU")
    def test_a_dma_buf_pins_freed_memory(self):
        def available():
            return cuda.result("cuMemGetInfo_v2", None)

        before, first = available(), cuda.alloc(MIB)
        fd = cuda.export(first, MIB)
        cuda.free(first)
        self.assertEqual(cuda.alloc(MIB), first)
        self.assertEqual(available(), before - 2 * MIB)
        os.close(fd)
        self.assertEqual(available(), before - MIB)

    @unittest.skipUnless(CAN_EXPORT, "needs the lab's GPU")
    def test_weak_ordering_hides_a_peers_write_until_a_flush(self):
        with knob("weak_ordering", 1):
            device = cuda.alloc(4096)
        os.close(cuda.export(device, 4096))
        mark = os.urandom(16)
        cuda.upload(device, mark)
        # The peer is this test: it finds the buffer in a mapped BAR.
        maps = Path("/proc/self/maps").read_text()
        bars = re.findall(r"^(\w+)-.*(?:vfio-device|lab-gpu)", maps, re.M)
        pages = (int(bar, 16) + at for at in range(0, 256 * MIB, 64 << 10) for bar in bars)
        ctypes.memset(next(page for page in pages if ctypes.string_at(page, 16) == mark), 0, 16)
        self.assertEqual(cuda.download(device, 16), mark)
        cuda.call("cuFlushGPUDirectRDMAWrites", 0, 100)
        self.assertEqual(cuda.download(device, 16), bytes(16))

    @unittest.skipUnless(CAN_EXPORT and os.getuid() == 0, "needs the lab's GPU, and root")
    def test_a_plain_user_shares_the_gpu(self):
        mine = cuda.alloc(MIB)
        cuda.fill(mine, 1, MIB)
        ended = python(
            "import os; c = Cuda(None); os.setuid(65534); c.call('cuInit', 0); c.use(0)\n"
            "p = c.alloc(1 << 20); c.fill(p, 2, 1 << 20); c.export(p, 4096)"
        )
        self.assertEqual(ended.returncode, 0, ended.stderr)
        self.assertEqual(cuda.download(mine, MIB), b"\1" * MIB)


if __name__ == "__main__":
    unittest.main()
