"""Parses kv-cache-tester's traces: one JSON object for each conversation, with its own and its sub-agents' requests."""

from collections.abc import Callable, Iterator
from typing import Any

from kvtier.tools.traces import fields
from kvtier.tools.traces.fields import BadField, ParsedRequest
from kvtier.tools.traces.ids import digest, merged, pack
from kvtier.tools.traces.records import MAX_NESTING, brief_json


class _ParsedEntry(list[ParsedRequest]):
    """The requests of one entry in a conversation's `requests`: one request, or all those of a sub-agent.

    The type marks an entry that `JsonObjects.compact` has parsed already.
    """


class ConversationParser:
    """Flattens conversations into requests, and keeps the ids of different conversations apart."""

    def __init__(self, check_size: Callable[[int, int], None]) -> None:
        self.count = 0
        self._check_size = check_size
        self._held_requests = self._held_ids = 0

    def requests(self, record: dict[str, Any], block_tokens: int) -> Iterator[ParsedRequest]:
        """Yield one conversation's requests. `block_tokens` may be a multiple of its `block_size`."""
        own_tokens, scope = fields.tokens(record, "block_size", 1), record.get("hash_id_scope") or "local"
        if block_tokens % own_tokens:
            raise BadField(f"block_size is {own_tokens}, so --block-tokens must be a multiple, not {block_tokens}")
        if not isinstance(scope, str) or (scope := scope.strip().lower()) not in ("local", "global"):
            raise BadField(f"hash_id_scope must be local or global, not {brief_json(scope)}")
        for request in self._inner(record, 0):
            ids = merged(request.ids, block_tokens // own_tokens)
            if ids and scope == "local":  # changing the first id changes every prefix of this conversation
                ids[0] = digest((self.count, ids[0]))
            yield request._replace(ids=ids)
        self.count += 1
        self._held_requests = self._held_ids = 0

    def parse(self, entry: Any, depth: int = 0) -> list[ParsedRequest]:
        """Parse one entry of a conversation's `requests`."""
        if isinstance(entry, _ParsedEntry):
            return entry
        if not isinstance(entry, dict):
            raise BadField(f"a request must be a JSON object, not {brief_json(entry)}")
        if depth > MAX_NESTING:
            raise BadField("sub-agents are nested too deeply")
        arrival_s, self._held_requests = fields.seconds(entry, "t", 1), self._held_requests + 1
        self._check_size(self._held_requests, self._held_ids)
        if entry.get("type") != "subagent" and not fields.has(entry, "requests"):
            ids = fields.ids(entry, "hash_ids")
            self._held_ids += len(ids)
            output_tokens = fields.tokens(entry, "out") if fields.has(entry, "out") else 0
            return _ParsedEntry([ParsedRequest(arrival_s, fields.tokens(entry, "in"), output_tokens, ids, pack([]))])
        inner = self._inner(entry, depth + 1) if fields.has(entry, "requests") else []
        # Some traces count a sub-agent's times from its own start, and others from the conversation's.
        offset_s = arrival_s if any(request.arrival_s < arrival_s - 0.001 for request in inner) else 0.0
        return _ParsedEntry(request._replace(arrival_s=request.arrival_s + offset_s) for request in inner)

    def _inner(self, record: dict[str, Any], depth: int) -> list[ParsedRequest]:
        return [request for entry in fields.items(record, "requests") for request in self.parse(entry, depth)]
