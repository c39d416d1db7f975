"""The lab itself: a run fails when it should."""


def test_output_and_status_are_passed_on(vm):
    script = "echo out; echo err >&2; sleep 1000 & exit 3"
    done = vm("--no-module", command=["sh", "-c", script], capture=True, status=3)
    assert done.stdout == "out\n" and done.stderr.endswith("err\n")


def test_a_kernel_warning_fails_the_run(vm):
    script = "echo '<4>WARNING: on purpose' >/dev/kmsg"
    done = vm("--no-module", command=["sh", "-c", script], capture=True, status=125)
    assert "WARNING: on purpose" in done.stderr


def test_registers_read_right_while_another_cpu_switches_a_bar(vm):
    options = ["--no-module", "--gpu-driver", "none", "--append", "iomem=relaxed"]
    done = vm(*options, command=["python3", "tests/lab/guest/remap.py"], capture=True)
    assert done.stdout.startswith("1 value(s): 0xfee"), done.stdout
