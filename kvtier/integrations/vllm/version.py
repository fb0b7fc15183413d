"""Which versions of vLLM kvtier runs in. The interfaces that it uses change from one minor version to the next."""

from importlib import metadata

from kvtier import KVTierError

SUPPORTED = "0.36"


def installed_version() -> str | None:
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return None


def check_version() -> None:
    """Raise unless the installed vLLM is one whose interface kvtier knows."""
    if not (version := installed_version() or "not installed").startswith(f"{SUPPORTED}."):
        raise KVTierError(
            f"kvtier knows the interface of vLLM {SUPPORTED} only, and this vLLM is {version}. "
            f"Install vllm=={SUPPORTED}.*, or start it without kvtier's flags."
        )
