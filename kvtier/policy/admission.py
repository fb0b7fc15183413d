"""Which chains may go to flash."""

from kvtier.keys import Chain


def flash_admits(chain: Chain, *, more: bool, chunk_tokens: int, min_prefix_tokens: int) -> bool:
    """A chain is admitted whole, from its root, or not at all.

    Its length is unknown when the caller says that more is coming, or when its keys are independent.
    """
    return more or not chain.linked or len(chain.keys) * chunk_tokens >= min_prefix_tokens
