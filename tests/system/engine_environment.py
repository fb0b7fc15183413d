"""A virtual environment for one inference engine, in which commands run with no network but loopback.

It takes 2 to 3 GB, and is kept between runs in kvtier/ENGINE under the user's cache directory.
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

ROOT = Path(__file__).parents[2]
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


class EngineEnvironment:
    """`older` is a second version of the engine, which is installed into a folder of that name."""

    def __init__(self, engine, older=None):
        self._engine, self._older = engine, older
        self._requirements = Path(__file__).with_name(engine) / "requirements.txt"
        recipe = hashlib.sha256(self._requirements.read_bytes() + f"{older} {sys.version}".encode()).hexdigest()[:12]
        self.home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvtier", engine, recipe)
        self._python = self.home / "venv/bin/python"
        self._pip = [self._python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]

    def main(self, variables, paths=()):
        """Run Python with this process's arguments. `--fetch` only makes the environment, and builds nothing here."""
        if sys.argv[1] == "--inside":
            _raise_loopback()
            os.execve(self._python, [self._python, *sys.argv[2:]], os.environ | self._variables(paths) | variables)
        self._fetch()
        if sys.argv[1] == "--fetch":
            return
        self._install_kvtier()
        # torch's rendezvous listens on every interface, and an engine may probe for a route to find its own address.
        unshare = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
        # A killed engine leaves its shared memory behind, so it gets a /dev/shm that ends with the command.
        own_memory = ["sh", "-c", 'mount -t tmpfs shm /dev/shm && exec "$@"', "sh"]
        inside = [sys.executable, "-m", f"tests.system.{self._engine}.environment", "--inside", *sys.argv[1:]]
        os.execvp("unshare", [*unshare, *own_memory, *inside])

    def _variables(self, paths):
        return {
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "TORCHDYNAMO_DISABLE": "1",  # or tensor parallelism spends minutes compiling
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT, *paths])),
            "PYTHONDONTWRITEBYTECODE": "",
            "PATH": f"{self._python.parent}:{os.environ['PATH']}",
        }

    def _fetch(self):
        if not (self.home / "ready").exists():
            print(f"Installing {self._engine} in {self.home} ...", flush=True)
            venv.create(self.home / "venv", with_pip=True, clear=True)
            subprocess.run([*self._pip, "--requirement", self._requirements], check=True)
            if self._older:
                older = ["--upgrade", "--target", self.home / self._older, f"{self._engine}=={self._older}"]
                subprocess.run([*self._pip, *older], check=True)
            (self.home / "ready").touch()
        download = f"import huggingface_hub as hub\nfor name in {_MODEL_FILES}: hub.hf_hub_download({MODEL!r}, name)"
        subprocess.run([self._python, "-c", download], check=True, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"})

    def _install_kvtier(self):
        """For its entry points and its C module. The Python code comes from PYTHONPATH."""
        installed, wanted = self.home / "installed.toml", (ROOT / "pyproject.toml").read_text()
        if not installed.exists() or installed.read_text() != wanted:
            subprocess.run([*self._pip, "--editable", ROOT], check=True)
            installed.write_text(wanted)


def _raise_loopback():
    with socket.socket() as control:
        fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
