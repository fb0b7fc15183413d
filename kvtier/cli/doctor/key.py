"""`kvtier doctor`'s check of the store's encryption key. Nothing here may show it."""

import os
import stat
from contextlib import suppress
from typing import Any

from kvtier.cli.doctor.check import DoctorCheck
from kvtier.errors import KVTierError
from kvtier.settings import Settings, SsdSettings
from kvtier.tiers.secret import Secret
from kvtier.tiers.ssd.admin import survey
from kvtier.tiers.ssd.store import secret


def examine_key(ssd: SsdSettings) -> DoctorCheck | None:
    """Return None where no key is given or needed."""
    layout = None
    with suppress(KVTierError), survey.opened(ssd.path) as opened:  # the disk's check tells why there is no store
        layout = opened[0]
    try:
        key = Secret.find(ssd)
        if layout is not None:
            secret.check(layout, key, ssd.path)
    except KVTierError as error:
        return DoctorCheck("key", "fail", str(error))
    if key is None:
        return None
    found = f"{key.source} holds " + ("the store's key." if layout else "a key, so a new store will be encrypted.")
    if ssd.key_file and ssd.key_file.stat().st_mode & stat.S_IROTH:
        return DoctorCheck("key", "warn", f"{found} Its mode lets any user read it.", "Run `chmod o-r` on it.")
    return DoctorCheck("key", "ok", found)


def printable(settings: Settings) -> dict[str, Any]:
    """A `key_file` that names no file may be the key itself, given by mistake."""
    values = settings.model_dump(mode="json")
    for section in filter(None, (values["ssd"], values["shared"])):
        if section["key_file"] and not os.path.exists(section["key_file"]):
            section["key_file"] = "(no such file)"
    return values
