"""Reads arrays with DALI's GPU numpy reader."""

import numpy
from nvidia.dali import Pipeline, fn

arrays = [numpy.random.rand(1000 + index, 777).astype(numpy.float32) for index in range(8)]
names = [f"{index}.npy" for index in range(len(arrays))]
for name, array in zip(names, arrays, strict=True):
    numpy.save(name, array)

pipeline = Pipeline(batch_size=len(arrays), num_threads=4, device_id=0)
with pipeline:
    pipeline.set_outputs(fn.readers.numpy(device="gpu", file_root=".", files=names))
pipeline.build()
batch = pipeline.run()[0].as_cpu()
for index, array in enumerate(arrays):
    assert numpy.array_equal(batch.at(index), array), index
print(f"moved: read {sum(array.nbytes for array in arrays)} write 0")
