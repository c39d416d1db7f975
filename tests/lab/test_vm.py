"""The lab itself: a run fails when it should."""


def test_output_and_status_are_passed_on(vm):
    script = "echo out; echo err >&2; sleep 1000 & exit 3"
    done = vm("--no-module", command=["sh", "-c", script], capture=True, status=3)
    assert done.stdout == "out\n" and done.stderr.endswith("err\n")


def test_a_kernel_warning_fails_the_run(vm):
    script = "echo '<4>WARNING: on purpose' >/dev/kmsg"
    done = vm("--no-module", command=["sh", "-c", script], capture=True, status=125)
    assert "WARNING: on purpose" in done.stderr
