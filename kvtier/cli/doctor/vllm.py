"""`kvtier doctor`'s checks of a vLLM deployment: its version, its RAM tier, and the flags of `vllm serve`.

vLLM itself is not imported. Flags that are not checked are never shown, since they may hold keys.
"""

import json
import os
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from kvtier.cli.doctor.check import Diagnosis
from kvtier.errors import KVTierError
from kvtier.integrations.vllm import config, version
from kvtier.settings import HostSettings, Settings
from kvtier.settings.units import GIB, format_size

SHARED_MEMORY = "/dev/shm"
_MODULE = "kvtier.integrations.vllm"
_SHORT_FLAGS = {
    "-n": "--nnodes",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpn": "--data-parallel-rank",
    "-dpe": "--data-parallel-external-lb",
    "-dpb": "--data-parallel-backend",
}
_PARALLEL_SIZES = [f"--{kind}-parallel-size" for kind in ("tensor", "pipeline", "prefill-context", "data")]
_USE_OURS = "Use the flags that `kvtier vllm-flags` prints."


@dataclass(frozen=True, slots=True)
class VllmFlags:
    """The flags of one `vllm serve`, as far as they concern kvtier."""

    values: dict[str, str] | None
    """The word after each flag, by its long name. It is None if only the JSON of --kv-transfer-config was given."""
    connector: dict[str, Any]
    """That JSON, or the part of a MultiConnector's that is about offloading."""

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            values = None if text.lstrip().startswith("{") else _by_flag(shlex.split(text.replace("\\\n", " ")))
        except ValueError as error:
            raise KVTierError(f"--vllm-flags cannot be split as a shell would: {error}.") from None
        try:
            whole = json.loads(text if values is None else values.get("--kv-transfer-config", "{}"))
        except (ValueError, RecursionError) as error:
            raise KVTierError(f"--kv-transfer-config is not JSON ({error}). Keep its quotes in --vllm-flags.") from None
        if not isinstance(whole, dict):
            raise KVTierError("--kv-transfer-config must be a JSON object.")
        inner = _objects(_extra(whole).get("connectors"))
        return cls(values, next((own for own in inner if "secondary_tiers" in _extra(own)), whole))

    @property
    def tiers(self) -> list[dict[str, Any]]:
        listed = _objects(_extra(self.connector).get("secondary_tiers"))
        return [tier for tier in listed if (tier.get("type"), tier.get("module_path")) == ("KVTier", _MODULE)]

    @property
    def settings(self) -> Settings | None:
        """The settings that vLLM would give kvtier."""
        return config.read_settings(self.tiers[0].get("settings")) if self.tiers else None

    @property
    def replicas(self) -> int:
        """How many engines the server has on this host."""
        if (self.values or {}).keys() & {"--data-parallel-rank", "--data-parallel-external-lb"}:
            return 1
        evenly = self.number("--data-parallel-size") // max(self.number("--nnodes"), 1)
        return max(int(self.number("--data-parallel-size-local") or evenly), 1)

    @property
    def executor_may_span_hosts(self) -> bool:
        """Whether the connector would refuse the executor that vLLM chooses."""
        values, has_ranks = self.values or {}, any(self.number(flag) > 1 for flag in _PARALLEL_SIZES)
        default = "ray" if has_ranks and values.get("--data-parallel-backend") == "ray" else "mp"
        return not config.stays_on_one_host(values.get("--distributed-executor-backend", default), has_ranks=has_ranks)

    @property
    def host_bytes(self) -> int | None:
        """The size of each engine's RAM tier."""
        given = self.number("--kv-offloading-size") * GIB or _extra(self.connector).get("cpu_bytes_to_use")
        return int(given) if isinstance(given, int | float) and 1 <= given < 1 << 62 else None

    def number(self, flag: str) -> float:
        """Return a flag's value, or 0 if it is absent."""
        text = (self.values or {}).get(flag, "0")
        if not (text.isascii() and text.replace(".", "", 1).isdigit() and len(text) < 16):
            raise KVTierError(f"{flag} in --vllm-flags must be a number, not {text!r}.")
        return float(text)


def under_vllm(settings: Settings, flags: VllmFlags | None) -> Settings:
    """Return the settings with vLLM's RAM tier as the host tier, and with a worker for each engine."""
    host = HostSettings(capacity=(flags and flags.host_bytes) or config.host_bytes(settings))
    worker = config.for_engine(settings, 0, flags.replicas if flags else 1, settings.chunk_tokens).worker
    return settings.model_copy(update={"host": host, "worker": worker})


def check_vllm(settings: Settings, flags: VllmFlags | None, engines: int) -> list[Diagnosis]:
    """`engines` is how many will run on this host."""
    checks = [_version(), _shared_memory(config.host_bytes(under_vllm(settings, flags)), engines)]
    if flags is None:
        return checks
    problems = [*_connector(flags), *_tier(flags, settings), *_server(flags)]
    return checks + (problems or [Diagnosis("flags", "ok", "They load kvtier, and none of them is against it.")])


def _version() -> Diagnosis:
    if (installed := version.installed_version()) is None:
        fix = f"Install kvtier in the environment of vLLM {version.SUPPORTED}, and run this there."
        return Diagnosis("vLLM", "fail", "vLLM is not installed in this environment.", fix)
    try:
        version.check_version()
    except KVTierError:
        found = f"vLLM is {installed}, and kvtier knows the interface of {version.SUPPORTED} only."
        return Diagnosis("vLLM", "fail", found, f"Install vllm=={version.SUPPORTED}.*.")
    return Diagnosis("vLLM", "ok", f"Version {installed}.")


def _shared_memory(host_bytes: int, engines: int) -> Diagnosis:
    fix = "Raise `--shm-size` in Docker or the emptyDir's sizeLimit in Kubernetes, or lower host.capacity."
    try:
        total_bytes, _, free_bytes = shutil.disk_usage(SHARED_MEMORY)
    except OSError as error:
        return Diagnosis("/dev/shm", "fail", f"vLLM keeps its RAM tier there: {error.strerror}.", "Mount a tmpfs.")
    found = f"vLLM's RAM tier takes {format_size(host_bytes)}" + f" for each of {engines} engines" * (engines > 1)
    found += f", and {format_size(free_bytes)} of {format_size(total_bytes)} is free."
    if host_bytes * engines <= free_bytes:
        return Diagnosis("/dev/shm", "ok", found)
    if host_bytes * engines <= total_bytes:
        fix = f"Stop the servers that use it, and delete the vllm_offload_* files that killed ones left. Or else: {fix}"
    return Diagnosis("/dev/shm", "fail", found, fix)


def _connector(flags: VllmFlags) -> Iterator[Diagnosis]:
    connector = flags.connector
    if not connector:
        yield Diagnosis("connector", "fail", "There is no --kv-transfer-config, so kvtier is not loaded.", _USE_OURS)
        return
    if (name := connector.get("kv_connector")) != "OffloadingConnector":
        found = (
            f"Its name is {name!r}, not OffloadingConnector. Under a name that vLLM does not know, "
            "a client can send token ids in place of its messages, and so bypass the chat template."
        )
        yield Diagnosis("connector", "fail", found, _USE_OURS)
    if connector.get("kv_connector_module_path") != _MODULE:
        found = f"kv_connector_module_path is not {_MODULE}, and kvtier's tier starts only under its own connector."
        yield Diagnosis("connector", "fail", found, _USE_OURS)
    if connector.get("kv_load_failure_policy") != "recompute":
        found = "A failed load would end its request with an error."
        yield Diagnosis("connector", "warn", found, 'Set "kv_load_failure_policy" to "recompute".')


def _tier(flags: VllmFlags, settings: Settings) -> Iterator[Diagnosis]:
    if not flags.connector:
        return
    if _extra(flags.connector).get("spec_name") != "TieringOffloadingSpec":
        yield Diagnosis("tier", "fail", "Only the spec_name TieringOffloadingSpec has secondary tiers.", _USE_OURS)
    if len(flags.tiers) != 1:
        found = f"secondary_tiers needs one tier of the type KVTier from {_MODULE}, and has {len(flags.tiers)}."
        yield Diagnosis("tier", "fail", found, _USE_OURS)
    elif flags.settings != settings:
        found = "The flags name other settings than --settings does, so vLLM would not use those checked here."
        yield Diagnosis("tier", "warn", found, "Leave --settings out, to check those of the flags.")
    if flags.host_bytes is None:
        yield Diagnosis("RAM tier", "fail", "cpu_bytes_to_use is not a size in bytes.", _USE_OURS)
    elif settings.host and flags.host_bytes != settings.host.capacity:
        found = f"The flags make it {format_size(flags.host_bytes)}, whatever host.capacity says."
        yield Diagnosis("RAM tier", "warn", found, "Print the flags again, and pass no --kv-offloading-size.")


def _server(flags: VllmFlags) -> Iterator[Diagnosis]:
    if (values := flags.values) is None:
        return
    if unread := [flag for flag in values if flag == "--config" or flag.startswith("--kv-transfer-config.")]:
        yield Diagnosis("flags", "warn", f"What {unread[0]} sets is not checked.", "Pass it as plain flags and JSON.")
    if "--kv-offloading-size" in values and values.get("--kv-offloading-backend", "native") != "native":
        found = "With --kv-offloading-backend, vLLM replaces the connector, so kvtier is not loaded."
        yield Diagnosis("connector", "fail", found, "Leave --kv-offloading-backend and --kv-offloading-size out.")
    if not flags.number("--shutdown-timeout"):
        found = "SIGTERM would kill the engine at once, lose its latest writes, and leave its RAM tier in /dev/shm."
        yield Diagnosis("shutdown", "warn", found, "Pass --shutdown-timeout 10.")
    if flags.number("--nnodes") > max(flags.number("--data-parallel-size"), 1):
        found = "An engine would span several hosts, and kvtier reads all of its ranks' rows from one host's memory."
        yield Diagnosis("hosts", "fail", found, "Run a replica on each host, and join them with the shared tier.")
    if flags.executor_may_span_hosts:
        found = "With this executor, an engine's ranks may span hosts, so kvtier refuses it."
        yield Diagnosis("hosts", "fail", found, "Pass --distributed-executor-backend mp.")
    algorithm = values.get("--prefix-caching-hash-algo", "")
    if algorithm.startswith("xxhash") and "PYTHONHASHSEED" not in os.environ:
        found = f"vLLM seeds {algorithm} anew in each process, so nothing would hit after a restart or on another host."
        yield Diagnosis("hashes", "warn", found, "Use sha256, or give PYTHONHASHSEED one value on all servers.")
    if "--disable-log-stats" in values:
        yield Diagnosis("metrics", "warn", "/metrics may lack kvtier's metrics.", "Leave --disable-log-stats out.")


def _by_flag(words: list[str]) -> dict[str, str]:
    """As in vLLM, _ stands for - in a flag's name, and the last use of a flag counts."""
    values = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("-"):
            flag, has_value, value = word.partition("=")
            values[_SHORT_FLAGS.get(flag, flag.replace("_", "-"))] = value if has_value else following
    return values


def _extra(connector: dict[str, Any]) -> dict[str, Any]:
    extra = connector.get("kv_connector_extra_config")
    return extra if isinstance(extra, dict) else {}


def _objects(listed: object) -> list[dict[str, Any]]:
    return [item for item in listed if isinstance(item, dict)] if isinstance(listed, list) else []
