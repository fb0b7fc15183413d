"""Stand-ins that let vLLM's ordinary wheel run on a CPU, unedited and with nothing compiled.

The scheduler, the cache manager, the offloading and the model runner are those that a GPU uses. Triton's kernels are
interpreted, attention is plain torch over the pages of the GPU backends, and a copy to or from the device is a memmove.

These two are entry points. vLLM calls the first while it is being imported, so nothing of vLLM is imported up here.
"""


def platform():
    return f"{__name__}.platform.Platform"


def register_copies():
    from vllm.platforms import PlatformEnum
    from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory

    DeviceRuntimeFactory.register(PlatformEnum.CPU, f"{__name__}.copies", "Runtime")
