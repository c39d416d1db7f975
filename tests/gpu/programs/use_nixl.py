"""use_nixl.py GDS|GDS_MT: a tensor to a file and back through one of NIXL's cuFile back ends."""

import os
import sys
import time
from pathlib import Path

import torch
from nixl_cu13 import nixl_agent, nixl_agent_config

source = torch.randn(10 << 20, device="cuda")
target = torch.zeros_like(source)
torch.cuda.synchronize()

agent = nixl_agent("agent", nixl_agent_config(backends=[]))
agent.create_backend(sys.argv[1])
fd = os.open("tensor", os.O_RDWR | os.O_CREAT, 0o600)
file = agent.register_memory([(0, source.nbytes, fd, "")], "FILE")

for operation, tensor in [("WRITE", source), ("READ", target)]:
    memory = agent.register_memory([(tensor.data_ptr(), tensor.nbytes, 0, "")], "VRAM")
    transfer = agent.initialize_xfer(operation, memory.trim(), file.trim(), "agent")
    state = agent.transfer(transfer)
    while state == "PROC":
        time.sleep(0.001)
        state = agent.check_xfer_state(transfer)
    assert state == "DONE", f"{operation}: {state}"
    agent.release_xfer_handle(transfer)
    agent.deregister_memory(memory)
agent.deregister_memory(file)

assert torch.equal(source, target)
assert Path("tensor").read_bytes() == source.cpu().numpy().tobytes()
print(f"moved: read {source.nbytes} write {source.nbytes}")
