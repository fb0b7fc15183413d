"""Stands in for the parts of SGLang that need CUDA. Import it before SGLang. It changes nothing of storage."""

import sys
from unittest.mock import Mock

import torch

sys.modules.setdefault("IPython.display", Mock())  # older versions import it for notebooks

# PyPI's torchvision cannot load its operators beside a CPU build of torch, and SGLang only imports it.
_vision = torch.library.Library("torchvision", "FRAGMENT")
for _name in ("nms", "qnms"):
    _vision.define(f"{_name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


def _between_layers(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, dest in zip(src_layers, dst_layers, strict=True):
        dest[dst_indices] = source[src_indices]


def _layers_to_pages(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    pages, tokens, layers = dst_indices // page_size, dst_indices % page_size, len(src_ptrs) // len(dst_ptrs)
    for position, source in enumerate(src_ptrs):
        buffer, layer = divmod(position, layers)
        dst_ptrs[buffer][pages, layer, tokens] = source[src_indices]


def _pages_to_layer(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    pages, tokens = src_indices // page_size, src_indices % page_size
    for source, dest in zip(src_ptrs, dst_ptrs, strict=True):
        dest[dst_indices] = source[pages, layer_id, tokens]


def _stand_in():
    from sglang.srt.layers.rotary_embedding import base as rotary
    from sglang.srt.mem_cache.pool_host import base, mha, mla

    rotary._is_cpu = True  # for its path in plain torch
    base.HostKVCache.pin_memory = property(lambda pool: False, lambda pool, value: None)
    for module in (mha, mla):
        module.transfer_kv_direct = _between_layers
        module.transfer_kv_all_layer_direct_lf_pf = _layers_to_pages
        module.transfer_kv_per_layer_direct_pf_lf = _pages_to_layer


def absorb_mla():
    """The attention in plain torch has only the absorbed form of MLA."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    handlers.AttentionBackendRegistry.register("torch_native", handlers._dispatch_mla_subtype)


_stand_in()
