"""Runs Python with SGLang, and no network but loopback: `python -m tests.system.sglang.environment ARGS`.

The environment takes 2 GB, and is kept between runs in kvtier/sglang under the user's cache directory. `--fetch` only
makes it, and builds nothing in the checkout.
"""

import fcntl
import hashlib
import os
import socket
import struct
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).parents[3]
REQUIREMENTS = Path(__file__).with_name("requirements.txt")
OLDER = "0.5.23"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By name, since a mirror that has the files may lack the repository's listing.
_MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
]

_RECIPE = hashlib.sha256(REQUIREMENTS.read_bytes() + f"{OLDER} {sys.version}".encode()).hexdigest()[:12]
HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvtier/sglang", _RECIPE)
_PYTHON = HOME / "venv/bin/python"
_PIP = [_PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]

_VARIABLES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",  # or tensor parallelism spends minutes compiling
    "TORCH_EXTENSIONS_DIR": str(HOME / "extensions"),
    "SGLANG_CACHE_DIR": str(HOME / "cache"),
    "PYTHONPATH": str(ROOT),
    "PYTHONDONTWRITEBYTECODE": "",
    "PATH": f"{_PYTHON.parent}:{os.environ['PATH']}",
}


def _fetch():
    if not (HOME / "ready").exists():
        print(f"Installing SGLang in {HOME} ...", flush=True)
        venv.create(HOME / "venv", with_pip=True, clear=True)
        subprocess.run([*_PIP, "--requirement", REQUIREMENTS], check=True)
        subprocess.run([*_PIP, "--upgrade", "--target", HOME / OLDER, f"sglang=={OLDER}"], check=True)
        (HOME / "ready").touch()
    download = f"import huggingface_hub as hub\nfor name in {_MODEL_FILES}: hub.hf_hub_download({MODEL!r}, name)"
    subprocess.run([_PYTHON, "-c", download], check=True, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"})


def _install_plug_in():
    """For its entry point. The code itself comes from PYTHONPATH."""
    installed, wanted = HOME / "installed.toml", (ROOT / "pyproject.toml").read_text()
    if not installed.exists() or installed.read_text() != wanted:
        subprocess.run([*_PIP, "--editable", ROOT], check=True)
        installed.write_text(wanted)


def _raise_loopback():
    with socket.socket() as control:
        fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP


if __name__ == "__main__":
    if sys.argv[1] == "--inside":
        _raise_loopback()
        os.execve(_PYTHON, [_PYTHON, *sys.argv[2:]], os.environ | _VARIABLES)
    _fetch()
    if sys.argv[1] == "--fetch":
        sys.exit()
    _install_plug_in()
    # torch's rendezvous listens on every interface, and SGLang may probe for a route to find its own address.
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    os.execvp("unshare", [*unshare, sys.executable, "-m", __spec__.name, "--inside", *sys.argv[1:]])
