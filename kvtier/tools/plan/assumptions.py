"""The speeds, sizes and prices that a plan assumes, each with its command-line option.

The defaults are round figures for Llama-3-8B on a node of H100s. They were not measured.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from kvtier.errors import KVTierError
from kvtier.settings.units import GIB, TIB, exact_size
from kvtier.tools.sizing.blocks import PACKING_RATIO

ValueKind = Literal[
    "count", "drives", "spares", "number", "share", "price", "size", "rate", "time", "policy", "host", "packing"
]


class OptionSpec(NamedTuple):
    """The command-line option for one assumption: its flag, the kind of value that it takes, and its help."""

    flag: str
    kind: ValueKind
    meaning: str

    def format(self, value: Any) -> str:
        """Format a value as a user would type it."""
        if self.kind in ("size", "rate"):
            units = {"TB": 10**12, "GB": 10**9}.items()
            decimal = [f"{value / unit:.15g}{name}" for name, unit in units if not value % (unit // 100)]
            size = min([exact_size(value), *decimal], key=len)
            return size + "/s" * (self.kind == "rate") if value else "0"
        if self.kind == "time":
            return f"{value * 1e3:g}ms"
        return f"{value:g}" if self.kind in ("number", "share", "price", "packing") else str(value)


def _option(default: Any, flag: str, kind: ValueKind, meaning: str) -> Any:
    return field(default=default, metadata={"option": OptionSpec(flag, kind, meaning)})


@dataclass(frozen=True, slots=True)
class Assumptions:
    """The inputs of a plan, apart from the trace and the model."""

    gpus: int = _option(8, "--gpus", "count", "The GPUs of the node that serves the trace.")
    tensor_parallel: int = _option(1, "--tensor-parallel", "count", "The GPUs that one copy of the model runs on.")
    prefill_tokens_per_s: float = _option(
        20_000.0, "--prefill-speed", "number", "Tokens a second of one copy of the model, on short prompts."
    )
    prefill_doubles_at_tokens: int = _option(
        27_000, "--prefill-doubles-at", "count", "The depth, in tokens, at which attention makes a token twice as dear."
    )
    hbm_bytes: int = _option(16 * GIB, "--hbm", "size", "Each GPU's memory that is free for cached KV.")
    max_host_bytes: int = _option(TIB, "--max-host", "size", "The most RAM that the node could give. 0 for none.")
    host: str = _option("private", "--host", "host", "Whether each process has its own RAM tier, or all share a pool.")
    drive_bytes: int = _option(12_800 * 10**9, "--drive", "size", "The size of a drive to buy. 0 for none.")
    drives: int = _option(1, "--drives", "drives", "How many such drives the node's store would be spread over.")
    pcie_bytes_per_s: int = _option(50 * 10**9, "--pcie-bandwidth", "rate", "Between RAM and one GPU, each way.")
    read_bytes_per_s: int = _option(12 * 10**9, "--read-bandwidth", "rate", "One drive's.")
    write_bytes_per_s: int = _option(6 * 10**9, "--write-bandwidth", "rate", "The same for writes.")
    read_latency_s: float = _option(0.002, "--read-latency", "time", "What a get from flash takes beyond its bytes.")
    drive_writes_per_day: float = _option(3.0, "--dwpd", "number", "The drive writes a day that it is rated for.")
    years: float = _option(5.0, "--years", "number", "The term of that rating. RAM and flash are paid off over it.")
    gpu_price_per_hour: float = _option(2.5, "--gpu-price", "number", "Dollars for one GPU for an hour.")
    ram_price_per_gib: float = _option(8.0, "--ram-price", "price", "Dollars for a GiB of RAM.")
    drive_price_per_tb: float = _option(200.0, "--drive-price", "price", "Dollars for a TB of flash.")
    policy: str = _option("arc", "--policy", "policy", "The eviction policy of each local tier.")
    bfloat16_packing: float = _option(
        PACKING_RATIO, "--packing", "packing", "How many times packing shrinks bfloat16 KV. 1 or off for none."
    )
    nodes: int = _option(1, "--nodes", "count", "Nodes, each with as much traffic as the trace. Several share a tier.")
    affinity: float = _option(
        0.9, "--affinity", "share", "The share of requests that go to their conversation's node. The rest go to any."
    )
    network_bytes_per_s: int = _option(12_500 * 10**6, "--network-bandwidth", "rate", "A node's, each way.")
    primary_bytes_per_s: int = _option(
        2 * 10**9, "--primary-bandwidth", "rate", "What one Valkey primary moves, in and out together."
    )
    shared_replicas: int = _option(0, "--shared-replicas", "spares", "The replicas of each primary.")

    def __post_init__(self) -> None:
        if self.gpus % self.tensor_parallel:
            raise KVTierError(f"--gpus is {self.gpus}, but must be a multiple of --tensor-parallel.")
        for each in fields(self):
            if self.nodes == 1 and each.name in _FLEET_ONLY and getattr(self, each.name) != each.default:
                raise KVTierError(f"{OPTIONS[each.name].flag} describes a fleet. Give --nodes too, with 2 or more.")

    def formatted(self) -> Iterator[tuple[OptionSpec, str]]:
        """Yield each option that applies, with its value as a user would type it."""
        for name, option in OPTIONS.items():
            if self.nodes > 1 or name not in _FLEET_ONLY:
                yield option, option.format(getattr(self, name))


_FLEET_ONLY = ("affinity", "network_bytes_per_s", "primary_bytes_per_s", "shared_replicas")
OPTIONS: dict[str, OptionSpec] = {each.name: each.metadata["option"] for each in fields(Assumptions)}
