"""`kvtier doctor`'s check of whether the store shares its volume with the models that Hugging Face's hub caches."""

import os
from pathlib import Path

from kvtier.cli.doctor.check import DoctorCheck
from kvtier.io.block import is_device
from kvtier.runtime import machine
from kvtier.settings import SsdSettings
from kvtier.tiers.ssd.store import directory

_PLACES = {"HF_HUB_CACHE": "", "HUGGINGFACE_HUB_CACHE": "", "HF_HOME": "hub"}  # the first that is set counts


def examine_volume(ssd: SsdSettings) -> DoctorCheck | None:
    """Return None for a device, which a store has to itself."""
    if is_device(ssd.path) or directory.is_missing_device(ssd.path):
        return None
    variable = next((name for name in _PLACES if os.environ.get(name)), None)
    if variable:
        models = _expanded(os.environ[variable]) / _PLACES[variable]
    else:
        models = _expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "huggingface/hub"
        if not os.path.isdir(models):
            return DoctorCheck("volume", "ok", "There is no model cache to share one with.")
    ours, theirs = machine.mount_of(ssd.path), machine.mount_of(models)
    if ours is None or theirs is None:
        return DoctorCheck("volume", "warn", "Which volume holds the store cannot be told.", "Mount /proc.")
    if ours.device != theirs.device:
        return DoctorCheck("volume", "ok", f"The model cache at {models} is on another.")
    return DoctorCheck(
        "volume",
        "warn",
        f"The store shares {ours.path} with the model cache at {models}. It takes all of its capacity at once, which "
        "a download may then lack, and loading a model slows its reads.",
        f"Put ssd.path on a drive of its own, or point {variable or 'HF_HOME'} at another volume.",
    )


def _expanded(text: str) -> Path:
    return Path(os.path.expandvars(os.path.expanduser(text)))
