"""Trains on shuffled fixed-size samples that are prefetched from a file into GPU memory.

    python training_data.py tokens.bin --sample-bytes 4096 --batch-size 256

The file holds samples back to back. Without a GPU the batches go to host memory.
"""

import argparse
import os
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future

import gpudio
import torch


def shuffled_batches(
    path: str,
    sample_bytes: int,
    batch_size: int,
    device: torch.device,
    *,
    seed: int = 0,
    prefetch: int = 2,
) -> Iterator[torch.Tensor]:
    """Yields each sample once, in uint8 batches of shape (samples, sample_bytes).

    The batches live in a ring of buffers on `device`, and `prefetch` of them are read ahead. A
    batch is valid only until the next one is asked for, because its buffer is then filled again.

    Raises ValueError if the file does not hold a whole number of samples, and EOFError if it
    shrinks meanwhile.
    """
    count, rest = divmod(os.path.getsize(path), sample_bytes)
    if rest:
        raise ValueError(f"{path} ends with {rest} bytes that are not a whole sample")
    if count == 0:
        return
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    ring = torch.empty(prefetch + 1, batch_size, sample_bytes, dtype=torch.uint8, device=device)
    pending: deque[tuple[torch.Tensor, Future[list[int]]]] = deque()

    def oldest() -> torch.Tensor:
        batch, future = pending.popleft()
        if sum(future.result()) != batch.nbytes:
            raise EOFError(f"{path} was truncated while it was being read")
        return batch

    with gpudio.Registration(ring), gpudio.File(path) as file:
        for step, samples in enumerate(order.split(batch_size)):
            batch = ring[step % len(ring), : len(samples)]
            # read_batch returns at once. Its reads start when the kernels that still use this
            # buffer have ended.
            pending.append((batch, file.read_batch(batch, samples * sample_bytes, sample_bytes)))
            if len(pending) > prefetch:
                yield oldest()
        while pending:
            yield oldest()


def positive(text: str) -> int:
    if int(text) <= 0:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--sample-bytes", type=positive, default=4096)
    parser.add_argument("--batch-size", type=positive, default=256)
    parser.add_argument("--epochs", type=positive, default=1)
    args = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # This layer stands in for a real model. It learns to predict each sample's first byte.
    model = torch.nn.Linear(args.sample_bytes, 1, device=device)
    for epoch in range(args.epochs):
        start, seen, loss = time.perf_counter(), 0, torch.zeros(())
        batches = shuffled_batches(
            args.file, args.sample_bytes, args.batch_size, device, seed=epoch
        )
        for batch in batches:
            inputs = batch.float() / 255
            loss = (model(inputs) - inputs[:, :1]).square().mean()
            model.zero_grad()
            loss.backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    assert parameter.grad is not None
                    parameter.sub_(parameter.grad / args.sample_bytes)
            seen += len(batch)
        summary = f"epoch {epoch}: {seen} samples on {device}, loss {loss.item():.4f}"
        print(f"{summary}, {seen / (time.perf_counter() - start):.0f} samples/s")
    routes = gpudio.stats()["read"]["routes"]
    print("bytes by route:", {name: n["bytes"] for name, n in routes.items() if n["bytes"]})


if __name__ == "__main__":
    main()
