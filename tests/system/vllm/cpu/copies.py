"""The offloading's copies between the device and host RAM. Each is done as soon as it is submitted."""

import ctypes

import numpy as np
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities


def _nothing(*_):
    return None


class Copies(CopyEngine, CopyStream):
    wait_for_compute = make_compute_wait = wait_for = abort = synchronize = elapsed_seconds = _nothing

    def new_stream(self):
        return self

    def new_batch(self, num_ops):
        return CopyBatch(np.empty(num_ops, np.uint64), np.empty(num_ops, np.uint64), np.empty(num_ops, np.int64))

    def submit(self, batch, num_ops):
        for copy in np.stack([batch.dst_ptrs, batch.src_ptrs, batch.sizes.astype(np.uint64)], 1)[:num_ops].tolist():
            ctypes.memmove(*copy)

    def done(self):
        return True


class Runtime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

    def create_copy_engine(self, *, device_to_cpu, **_):
        copies = Copies()
        copies.device_to_cpu = device_to_cpu
        return copies
