"""What the `kvtier store` commands share: turning their options into settings, and finding the key."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import click
import pydantic

from kvtier.errors import KVTierError
from kvtier.settings import DriveSettings, SsdSettings
from kvtier.settings.variables import one_value
from kvtier.tiers.host_pool import file as pool_file

_OPTION_OF_SETTING = {"path": "PATH", "capacity": "--capacity", "key_file": "--key-file", "erase": "--erase"}


def variables(setting: str) -> list[str]:
    """Return the environment variables from which a cache would read this setting of the SSD tier."""
    return [f"KVTIER_SSD__{setting.upper()}", f"KVTIER_SSD_{setting.upper()}"]


def no_blank_variable(ctx: click.Context, option: click.Parameter, value: str | None) -> str | None:
    """Refuse a blank environment variable. click takes it as unset, so a store would be made without its key."""
    if ctx.get_parameter_source(str(option.name)) is not click.core.ParameterSource.COMMANDLINE:
        one_value(option.envvar or ())
    return value


key_file_option = click.option(
    "--key-file",
    metavar="FILE",
    envvar=variables("key_file"),
    callback=no_blank_variable,
    help="An encrypted store's key.  [default: KVTIER_SSD__KEY_FILE, else the key in KVTIER_SSD_KEY, if set]",
)


def drive_settings(path: str, **given: str | None) -> DriveSettings:
    return ssd_settings([path], **given).drives()[0]


def ssd_settings(paths: Sequence[str], **given: str | None) -> SsdSettings:
    """Validate the options as SSD settings. An error names the option that is at fault."""
    try:
        settings = SsdSettings.model_validate({"path": paths, **given})
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        hint = _OPTION_OF_SETTING[str(problem["loc"][0])]
        raise click.BadParameter(problem["msg"].removeprefix("Value error, "), param_hint=hint) from None
    for path in settings.paths:
        if os.path.exists(path / pool_file.NAME):
            raise KVTierError(f"{path} is a host pool, not a store. `kvtier store purge --settings FILE` purges one.")
    return settings


@contextmanager
def key_errors_name_the_option() -> Iterator[None]:
    """Reword errors about the setting ssd.key_file to name the option --key-file."""
    try:
        yield
    except KVTierError as error:
        raise KVTierError(str(error).replace("ssd.key_file", "--key-file")) from None
