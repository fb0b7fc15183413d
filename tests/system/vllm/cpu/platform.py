from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The wheel has only CUDA's."""

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return f"{__package__}.attention.Backend"

    @classmethod
    def check_and_update_config(cls, config):
        scheduler, parallel = config.scheduler_config, config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.worker.Worker"
        as_on_a_gpu = scheduler.async_scheduling, parallel.distributed_executor_backend
        super().check_and_update_config(config)
        scheduler.async_scheduling, parallel.distributed_executor_backend = as_on_a_gpu
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False
