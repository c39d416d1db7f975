"""Settings whose effect shows only where the direct route is open."""

import json
import os

import pytest
from client import MIB, Session, cold_file
from dma_trace import Meter


@pytest.mark.parametrize("key", ["mounts", "devices", "drivers", "filesystems"])
def test_denied_storage_takes_a_host_route(folder, key):
    names = {
        "mounts": "/mnt/nvme",
        "devices": os.path.realpath("/dev/lab/nvme"),
        "drivers": "nvme",
        "filesystems": "ext4",
    }
    (folder / "cufile.json").write_text(json.dumps({"denylist": {key: [names[key]]}}))
    with Session(CUFILE_ENV_PATH_JSON=folder / "cufile.json") as session:
        file, meter = session.open(cold_file(folder / "file", bytes(MIB))), Meter()
        assert file.read(session.buffer(MIB), MIB) == MIB
        assert (file.routes("read"), file.reasons(), meter.bytes()) == (
            {"staged": MIB},
            {"denied"},
            0,
        )


def test_without_compat_mode_even_cached_data_goes_peer_to_peer(folder, rng):
    data = rng.randbytes(MIB + 199)
    (folder / "file").write_bytes(data)
    with Session(CUFILE_ALLOW_COMPAT_MODE="false") as session:
        file, buffer = session.open(folder / "file"), session.buffer(2 * MIB)
        assert file.read(buffer, 2 * MIB) == len(data)
        assert session.cuda.download(buffer, len(data)) == data
        assert file.routes("read")["direct"] == MIB
        assert file.write(buffer, MIB, MIB) == MIB
        assert file.routes("write") == {"direct": MIB}
