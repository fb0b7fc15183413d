"""vLLM's stream of KV events, by which routers such as llm-d and Dynamo learn what a node holds."""

from kvtier.integrations.routers.publisher import EventPublisher

__all__ = ["EventPublisher"]
