"""What the user has told W&B itself, read as W&B reads it.

W&B may report telemetry once it is loaded, so whether to stay offline is settled without it.
"""

import configparser
import netrc
import os
from pathlib import Path
from urllib.parse import urlparse

from batchline.checks import SettingError


def own_setting(name: str) -> str | None:
    """From the environment, or else this directory's settings file, or else the user's."""
    if from_environment := os.environ.get(f"WANDB_{name.upper()}"):
        return from_environment
    user = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    workspace = Path(".wandb" if Path(".wandb").exists() else "wandb")
    files = configparser.ConfigParser(interpolation=None, strict=False)
    for path in (user / "settings", workspace / "settings"):
        try:
            files.read(path, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError):  # it may have been meant to say "offline"
            raise SettingError(
                f"W&B's settings file {path} cannot be read: repair it, or set wandb.mode=offline"
            ) from None
    return files.get("default", name, fallback=None)


def has_key() -> bool:
    if own_setting("api_key"):
        return True
    host = urlparse(own_setting("base_url") or "https://api.wandb.ai").netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
