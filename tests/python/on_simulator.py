"""Saves and loads a stand-in for a CUDA tensor, whose memory is on the simulated driver.

PyTorch cannot use that driver. So the tensor is a CPU one, which is said to be at an address
on device 3, where work that has not run yet fills it on a stream.
"""

import ctypes
import sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import torch

import shardkeep
from shardkeep import _core
from shardkeep._torch import _tensors

DEVICE, SHAPE, BYTES = 3, (300, 200), 300 * 200
driver = ctypes.CDLL("libcuda.so.1")


def cuda(name, *arguments):
    assert getattr(driver, name)(*arguments) == 0, name


def main(path):
    context, stream, address = c_void_p(), c_void_p(), c_uint64()
    cuda("cuInit", 0)
    cuda("cuDevicePrimaryCtxRetain", byref(context), DEVICE)
    cuda("cuCtxPushCurrent_v2", context)
    cuda("cuStreamCreate", byref(stream), 1)
    cuda("cuMemAlloc_v2", byref(address), c_size_t(BYTES))

    torch.Tensor.data_ptr = lambda tensor: address.value
    _tensors.location_of = lambda device: _core.Location.cuda(DEVICE, stream.value)
    state = {"w": torch.zeros(SHAPE, dtype=torch.uint8)}

    cuda("cuMemsetD8Async", address, 7, c_size_t(BYTES), stream)
    saving = shardkeep.save_async(state, path, lazy=True)
    saving.wait_staged()
    cuda("cuMemsetD8Async", address, 9, c_size_t(BYTES), stream)
    saving.wait()
    shardkeep.load(state, path)
    loaded = ctypes.create_string_buffer(BYTES)
    cuda("cuStreamSynchronize", stream)
    cuda("cuMemcpyDtoH_v2", loaded, address, c_size_t(BYTES))
    assert set(loaded.raw) == {7}
    assert not state["w"].any()

    free, total = shardkeep.memory_info(f"cuda:{DEVICE}")
    assert total - free == BYTES
    flags, active = c_int(), [c_int() for _ in range(8)]
    for device in range(8):
        cuda("cuDevicePrimaryCtxGetState", device, byref(flags), byref(active[device]))
    print("contexts on", [device for device in range(8) if active[device].value])


if __name__ == "__main__":
    main(sys.argv[1])
