"""Attention over pages of [page, head, token, key and value], with any strides."""

from itertools import pairwise
from typing import ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, MultipleOf


class Builder(AttentionMetadataBuilder):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class Attention(AttentionImpl):
    def __init__(self, num_heads, head_size, scale, num_kv_heads, alibi_slopes=None, sliding_window=None, *_, **__):
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, scale, num_kv_heads
        self.sliding_window, self.kv_cache_dtype = sliding_window, "auto"

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        real = (slot_mapping >= 0).nonzero().flatten()
        slots, page_tokens = slot_mapping[real], kv_cache.shape[2]
        kv_cache[slots // page_tokens, :, slots % page_tokens] = torch.cat([key[real], value[real]], -1)

    def forward(self, layer, query, key, value, kv_cache, batch, output, output_scale=None, output_block_scale=None):
        if batch is None:
            return output.zero_()
        spans = pairwise(batch.query_start_loc.tolist())
        for row, (length, (start, stop)) in enumerate(
            zip(batch.seq_lens[: batch.num_reqs].tolist(), spans, strict=False)
        ):
            if start < stop:
                output[start:stop] = self._attend(query[start:stop], kv_cache, batch.block_table_tensor[row], length)
        return output

    def _attend(self, query, pages, table, length):
        window, first, page_tokens = self.sliding_window or length, length - len(query), pages.shape[2]
        positions = torch.arange(max(first - window + 1, 0), length)
        keys, values = pages[table[positions // page_tokens], :, positions % page_tokens].transpose(0, 1).chunk(2, -1)
        distance = torch.arange(first, length).unsqueeze(1) - positions
        visible = (distance >= 0) & (distance < window)
        mixed = torch.nn.functional.scaled_dot_product_attention(
            query.transpose(0, 1)[None], keys[None], values[None], visible, scale=self.scale, enable_gqa=True
        )
        return mixed[0].transpose(0, 1)


class Backend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name():
        return "CUSTOM"

    @staticmethod
    def get_impl_cls():
        return Attention

    @staticmethod
    def get_builder_cls():
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [MultipleOf(16)]

    @classmethod
    def supports_sliding_window(cls):
        return True
