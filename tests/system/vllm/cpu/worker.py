import torch
from vllm.v1.worker.cpu_worker import CPUWorker


def _convolve_one_token(token, states, weight, bias, activation, slots, *_):
    recent = torch.cat([states[slots], token.unsqueeze(-1)], -1)
    states[slots] = recent[..., 1:]
    mixed = (recent * weight).sum(-1)
    mixed = mixed if bias is None else mixed + bias
    return torch.nn.functional.silu(mixed) if activation else mixed


class Worker(CPUWorker):
    """Supplies the two functions of vLLM's C extension that these models reach."""

    def __init__(self, *arguments, **options):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.ops._C.causal_conv1d_update_cpu_vec = _convolve_one_token
        super().__init__(*arguments, **options)
