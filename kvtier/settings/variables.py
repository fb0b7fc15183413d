"""Reading KVTIER_* environment variables."""

import os
import re
from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic_settings import EnvSettingsSource

from kvtier.errors import KVTierError
from kvtier.settings.files import parse_json
from kvtier.settings.quoting import shortened
from kvtier.settings.units import as_typed

T = TypeVar("T")

PREFIX = "kvtier_"
KEY_VARIABLES = {
    "ssd": ("KVTIER_SSD_KEY", "KVTIER_SSD__KEY"),
    "shared": ("KVTIER_SHARED_KEY", "KVTIER_SHARED__KEY"),
}
"""Read when the store opens. A key is never a setting, since settings are printed and passed around."""

# What Kubernetes injects into every pod for a service named kvtier, or kvtier-something. It is matched with its value.
_INJECTED = re.compile(r"(\w+_)?((service_host|service_port(_\w+)?|port_\d+_(tcp|udp|sctp)(_\w+)?)=|port=\w+://)")


class Variables(EnvSettingsSource):
    """Takes KVTIER_HOST_CAPACITY as well as KVTIER_HOST__CAPACITY, and lets no misspelt name and no blank pass."""

    def __call__(self) -> dict[str, Any]:
        spellings: dict[tuple[str, str], list[str]] = {}
        for variable, text in os.environ.items():
            name = variable.lower().removeprefix(PREFIX)
            if name != variable.lower() and not _INJECTED.match(f"{name}={text}"):
                spellings.setdefault(self._setting(name), []).append(variable)
        values: dict[str, Any] = {}
        for (name, rest), variables in sorted(spellings.items()):  # a whole section comes before its settings
            if rest == "key" and name in KEY_VARIABLES:  # checked at open, where a blank is no key either
                if len(variables) > 1:
                    one_value(variables)
                continue
            text, variable = one_value(variables), variables[0]
            if rest.startswith("tenant_shares__"):
                raise KVTierError(
                    f"{shortened(variable, 80)} cannot keep the case of a tenant's name. "
                    'Give JSON in KVTIER_QUOTA_TENANT_SHARES, such as {"Acme": 0.5}.'
                )
            if (name, rest) == ("ssd", "path") and text.lstrip().startswith("["):
                values.setdefault(name, {})[rest] = _parsed(
                    variable, text, list, 'list, such as ["/one/kv", "/other/kv"]'
                )
            elif rest:
                values.setdefault(name, {})[rest] = _object(variable, text) if rest == "tenant_shares" else text
            else:
                values[name] = _object(variable, text) if self._is_section(name) else text
        return as_typed(values)

    def _setting(self, name: str) -> tuple[str, str]:
        """Return a section and a name in it, or a top-level name and nothing."""
        if name in self.settings_cls.model_fields:
            return name, ""
        for section in filter(self._is_section, self.settings_cls.model_fields):
            if name.startswith(f"{section}_") and (rest := name.removeprefix(f"{section}_").removeprefix("_")):
                return section, rest
        return f"{PREFIX}{name}".upper(), ""  # refused by name, as any extra keyword is

    def _is_section(self, name: str) -> bool:
        field = self.settings_cls.model_fields.get(name)
        return field is not None and self._field_is_complex(field)[0]


def one_value(spellings: Iterable[str]) -> str:
    """Return what these names for one setting hold, or nothing if none is set.

    A blank is refused: it is what a script or a container file gives when its own variable is missing.
    """
    given = {shortened(name, 80): os.environ[name] for name in spellings if name in os.environ}
    for name, text in given.items():
        if not text.strip():
            raise KVTierError(f"{name} is set, but blank. Give it a value, or unset it.")
    if len(set(given.values())) > 1:
        raise KVTierError(f"{' and '.join(list(given)[:3])} are one setting, but differ. Unset one.")
    return next(iter(given.values()), "")


def _object(variable: str, text: str) -> dict[str, Any]:
    return _parsed(variable, text, dict, "object")


def _parsed(variable: str, text: str, kind: type[T], what: str) -> T:
    try:
        value = parse_json(text)
    except (ValueError, RecursionError) as error:
        cause = shortened(str(error))
    else:
        if isinstance(value, kind):
            return value
        cause = "it holds another kind of value"
    raise KVTierError(f"{variable} must hold a JSON {what} ({cause}). One setting is given like KVTIER_HOST_CAPACITY.")
