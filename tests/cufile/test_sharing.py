"""What a read leaves to the program: its CPUs, its priority, and turns on the copy engine."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from rig import MIB, noise, wait_until


def threads_named(name):
    tasks = Path("/proc/self/task").iterdir()
    return [int(task.name) for task in tasks if (task / "comm").read_text() == f"{name}\n"]


def nice_of(thread):
    return os.getpriority(os.PRIO_PROCESS, thread)


@pytest.mark.parametrize("direct", [0, os.O_DIRECT], ids=["buffered", "direct"])
def test_workers_have_a_lower_priority_and_the_caller_keeps_its_own(rig, direct):
    rig.env(GPUDIO_THREADS=4, GPUDIO_ROUTE="staged")
    data, buffer = noise(16 * MIB), rig.buffer(16 * MIB)
    handle = rig.handle(data, os.O_RDONLY | direct)
    nice, cpus = nice_of(0), os.sched_getaffinity(0)
    assert rig.lib.Read(handle, buffer.address, len(data), 0, 0) == len(data)
    buffer.holds(data)
    wait_until(lambda: set(map(nice_of, threads_named("gpudio-io"))) == {min(nice + 5, 19)})
    assert (nice_of(0), os.sched_getaffinity(0)) == (nice, cpus)


def test_the_buffered_descriptor_is_read_on_the_callers_cpu(rig):
    rig.env(GPUDIO_ROUTE="staged")
    data, buffer = noise(4096), rig.buffer(4096)
    handle, cpus = rig.handle(data, os.O_RDONLY | os.O_DIRECT), sorted(os.sched_getaffinity(0))[:4]
    for cpu in cpus:
        os.sched_setaffinity(0, {cpu})
        buffer.clear()
        assert rig.lib.Read(handle, buffer.address, 4096, 0, 0) == 4096
        buffer.holds(data)
    places = [os.sched_getaffinity(thread) for thread in threads_named("gpudio-file")]
    if not places:
        pytest.skip("this kernel does not say what it has cached, so the reads went to the disk")
    assert all({cpu} in places for cpu in cpus)


@pytest.mark.parametrize("failing", [None, "cuStreamWaitEvent", "cuStreamCreateWithPriority"])
def test_a_long_run_of_copies_takes_turns(rig, failing):
    rig.env(GPUDIO_THREADS=16, GPUDIO_ROUTE="staged", CUDA_STANDIN_QUEUES=1)
    rig.needs_standin()
    cuda, data, buffer = rig.cuda, noise(64 * MIB), rig.buffer(64 * MIB)
    handle, stream = rig.handle(data), cuda.stream()
    if failing:
        cuda.fail(failing, nth=2)
    # With one queue for all streams, the copies pile up behind the held one.
    with ThreadPoolExecutor(1) as pool, cuda.held(stream):
        read = pool.submit(rig.lib.Read, handle, buffer.address, len(data), 0, 0)
        wait_until(lambda: cuda.calls("cuStreamWaitEvent") >= 2)
    if read.result() == len(data):
        buffer.holds(data)
    else:
        assert failing == "cuStreamWaitEvent" and read.result() < 0
