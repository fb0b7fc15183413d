"""`kvtier doctor`'s checks of a model: whether a cache would take its parts, and how much of it each tier holds."""

from dataclasses import dataclass
from typing import Self

from kvtier.cli.doctor.check import Diagnosis
from kvtier.cli.doctor.drives import PlannedDrive, planned_drives
from kvtier.errors import KVTierError
from kvtier.policy.compression import PACKED_DTYPE, Compression
from kvtier.policy.reclaim import live_capacity_bytes
from kvtier.settings import Settings
from kvtier.settings.units import format_size
from kvtier.tiers.packing import VECTORS
from kvtier.tiers.ssd.format.superblock import Superblock
from kvtier.tools.sizing.blocks import PACKING_RATIO, ReplicaLayout, writers
from kvtier.tools.sizing.model import ModelSize


@dataclass(frozen=True, slots=True)
class TierFit:
    """How much of one copy of a model a tier holds. The fields are keys in the JSON of `kvtier doctor`."""

    size_bytes: int
    """What blocks may fill, over all ranks."""
    tokens: int | None
    """The tokens whose rows would fill the tier, or None for a model without rows."""
    conversations: int
    checkpoint_bytes: int
    """The windows and states at the end of one conversation."""
    conversation_bytes: int
    packing_ratio: float
    """How many times bfloat16 is taken to shrink in the tier. The sizes are those that it stores."""

    @classmethod
    def of(cls, size_bytes: int, blocks: ReplicaLayout, chunks: int) -> Self:
        tokens = size_bytes // blocks.chunk_bytes * blocks.chunk_tokens if blocks.rows else None
        each_bytes = blocks.prefix_bytes(chunks)
        checkpoint_bytes = blocks.checkpoint_bytes(chunks)
        return cls(size_bytes, tokens, size_bytes // each_bytes, checkpoint_bytes, each_bytes, blocks.packing_ratio)


def check_model(
    model: ModelSize, settings: Settings, ranks: int, conversation_tokens: int
) -> tuple[list[Diagnosis], dict[str, TierFit]]:
    """Return the checks, and the room in each tier whose size the settings give."""
    chunk_tokens = settings.chunk_tokens
    try:
        in_memory = ReplicaLayout(model, chunk_tokens, ranks)
    except KVTierError as error:
        return [Diagnosis("model", "fail", f"A cache would not open for {model}.", str(error))], {}
    tiers = {
        name: (own.capacity * ranks, in_memory) for name, own in (("hbm", settings.hbm), ("host", settings.host)) if own
    }
    if settings.host and settings.host.path:
        tiers["host"] = settings.host.capacity, ReplicaLayout(model, chunk_tokens, writers(model, ranks))
    if settings.ssd and (layouts := list(filter(None, map(_store_layout, planned_drives(settings.ssd))))):
        size_bytes = sum(max(live_capacity_bytes(own.segments, own.segment_bytes), 0) for own in layouts)
        packs = Compression(settings.compression, 1).packs(PACKED_DTYPE, 0, has_vectors=VECTORS is not None)
        ratio = PACKING_RATIO if packs else 1
        tiers["ssd"] = size_bytes, ReplicaLayout(model, chunk_tokens, writers(model, ranks)).packed(ratio)
    chunks = -(-conversation_tokens // chunk_tokens)
    rooms = {name: TierFit.of(size, blocks, chunks) for name, (size, blocks) in tiers.items()}
    checks = [Diagnosis("model", "ok", " ".join((f"{model}.", *model.notes)))]
    return checks + [_diagnosis(name, room, chunks * chunk_tokens) for name, room in rooms.items()], rooms


def _store_layout(drive: PlannedDrive) -> Superblock | None:
    """Return the layout of the store that is there or would be made. The disk check reports why there is neither."""
    return Superblock.plan(b"", drive.capacity_bytes, 0) if drive.settings.capacity else drive.layout


def _diagnosis(tier: str, room: TierFit, tokens: int) -> Diagnosis:
    name, size, each = f"{tier} room", format_size(room.size_bytes), format_size(room.conversation_bytes)
    if room.conversations:
        rows = f"the rows of {room.tokens:,} tokens, or " if room.tokens else ""
        count = f"{room.conversations:,} conversation{'s' * (room.conversations > 1)}"
        checkpoint = ", each with one checkpoint" if room.checkpoint_bytes else ""
        packed = f", if packing shrinks bfloat16 {room.packing_ratio:g} times" if room.packing_ratio > 1 else ""
        return Diagnosis(name, "ok", f"{size} holds {rows}{count} of {tokens:,} tokens{checkpoint}{packed}.")
    if room.checkpoint_bytes > room.size_bytes:
        found = (
            f"The windows and states of a conversation of {tokens:,} tokens take {format_size(room.checkpoint_bytes)}, "
            f"and the tier holds {size}. It can never serve such a hit by itself."
        )
    else:
        found = f"A conversation of {tokens:,} tokens takes {each}, and the tier holds {size}."
    times = f"{room.conversation_bytes / max(room.size_bytes, 1):.3g}"
    return Diagnosis(name, "warn", found, f"Make {tier}.capacity more than {times} times as large.")
