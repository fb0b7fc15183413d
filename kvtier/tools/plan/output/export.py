"""A plan in machine-readable form: the JSON result, and a settings file for the cache."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kvtier.settings.units import exact_size
from kvtier.tools.plan.output import summary
from kvtier.tools.plan.planner import CapacityPlan
from kvtier.tools.sizing.blocks import packing_json

_POOL_PATH = "/dev/shm/kvtier"
_REMARKS = {
    "worker": "Give each process its own rank too, as in KVTIER_WORKER_RANK.",
    "hbm": "For each process. Leave it out if the engine keeps a prefix cache of its own on the GPU, as SGLang does.",
    "host": "For each process, or with a path for the pool that all of them share.",
    "ssd": "All processes share it. Its capacity and any budget are those of all drives together.",
    "shared": "Put a server's address here. The tier's size is the servers' own maxmemory, with volatile-lru.",
}


def result(plan: CapacityPlan, ssd_paths: Sequence[Path]) -> dict[str, Any]:
    return {
        "simulated": True,
        "gains": plan.recommended is not None,
        "conclusive": plan.conclusive,
        "verdict": summary.verdict(plan),
        "notes": list(summary.notes(plan)),
        "model": plan.model.as_json(),
        "packing": packing_json(plan.node.layout, plan.node.stored),
        "assumptions": asdict(plan.node.assumed),
        "traffic": asdict(plan.traffic),
        "break_even_tokens": plan.break_even_tokens,
        "fillable_bytes": plan.fillable_bytes,
        "baseline": asdict(plan.baseline),
        "by_gpus": asdict(plan.by_gpus),
        "recommended": plan.recommended and asdict(plan.recommended),
        "fleet": _fleet(plan),
        "settings": settings(plan, ssd_paths),
        "runs": [asdict(trial) for trial in plan.trials],
    }


def settings(plan: CapacityPlan, ssd_paths: Sequence[Path]) -> dict[str, Any] | None:
    """Return the cache settings that match the recommended trial, or None if there is no such trial."""
    if (best := plan.recommended) is None:
        return None
    node = plan.node
    values: dict[str, Any] = {
        "chunk_tokens": node.chunk_tokens,
        "eviction": node.assumed.policy,
        "worker": {"count": node.assumed.gpus},
    }
    for spec in node.tiers:
        if spec.name in best.tiers:
            values[spec.name] = section = dict[str, Any](capacity=exact_size(best.sizes[spec.name] // spec.processes))
            if spec.name == "host" and node.assumed.host == "pool":
                section["path"] = _POOL_PATH
            if spec.rated_bytes_per_day:
                path = list(map(str, ssd_paths)) if ssd_paths[1:] else str(ssd_paths[0])
                section |= {"path": path, "min_prefix_tokens": node.break_even_tokens(spec)}
                if best.budget_bytes:
                    section["write_budget_per_day"] = exact_size(best.budget_bytes)
    if best.valkey:
        values["shared"] = {"url": "valkey://127.0.0.1:6379", "min_prefix_tokens": plan.shared_break_even_tokens}
    return values


def _fleet(plan: CapacityPlan) -> dict[str, Any] | None:
    if not plan.fleet:
        return None
    return {
        "gains": bool(plan.recommended and plan.recommended.valkey),
        "common_token_share": plan.fleet.common_share,
        "break_even_tokens": plan.shared_break_even_tokens,
        "without_shared": asdict(plan.without_shared),
        "with_shared": plan.best_shared and asdict(plan.best_shared),
    }


def toml(values: dict[str, Any]) -> str:
    lines = ["# From `kvtier plan`, for one process on each GPU."]
    for name, value in values.items():
        if isinstance(value, dict):
            lines += ["", f"# {_REMARKS[name]}", f"[{name}]", *(_line(*item) for item in value.items())]
        else:
            lines.append(_line(name, value))
    return "\n".join(lines) + "\n"


def _line(name: str, value: str | int | list[str]) -> str:
    # JSON's escapes are TOML's too, but for surrogate pairs, and TOML escapes one more character.
    return f"{name} = " + json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
