"""Checking an encryption key against a store. No message may quote the key."""

import hmac
from dataclasses import replace
from pathlib import Path

from kvtier.errors import KVTierError
from kvtier.settings.variables import KEY_VARIABLES
from kvtier.tiers.secret import Secret
from kvtier.tiers.ssd.format.superblock import ENCRYPTED, Superblock


def with_key(layout: Superblock, secret: Secret | None) -> Superblock:
    """Return a new store's superblock, with its flag for encryption and the value that a key is checked against."""
    if secret is None:
        return layout
    return replace(layout, features=ENCRYPTED, key_check=secret.key_check(layout.store_id))


def check(layout: Superblock, secret: Secret | None, where: Path) -> None:
    if not layout.features & ENCRYPTED:
        if secret is not None:
            raise KVTierError(
                f"{secret.source} asks for encryption, but the store at {where} was made without. It was left as it "
                "is. Replace it with `kvtier store init --erase` and the key, or choose another ssd.path."
            )
    elif secret is None:
        raise KVTierError(
            f"The store at {where} is encrypted. Give its key in ssd.key_file or {KEY_VARIABLES['ssd'][0]}. "
            "It was left as it is."
        )
    elif not hmac.compare_digest(with_key(layout, secret).key_check, layout.key_check):
        raise KVTierError(f"{secret.source} holds the wrong key for the store at {where}. It was left as it is.")
