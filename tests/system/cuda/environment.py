"""A CUDA build of torch on a stand-in for the CUDA runtime: `python -m tests.system.cuda.environment ARGS`.

It runs this Python on the arguments, with that torch first on the path. The wheel and CUDA's headers take 1.2 GB, and
are kept in kvtier/cuda under the user's cache directory. The stand-in is built there too, which takes g++.
"""

import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
PACKAGES = ["torch==2.14.1", "nvidia-cuda-runtime==13.0.96", "nvidia-cuda-crt==13.0.88"]
RUNTIME = "libcudart.so.13"

_NVIDIA_SYMBOL = re.compile(r"__cuda|cu[A-Zbdfprs]|p?nccl|nvrtc|nvshmem")
_NVIDIA_LIBRARY = re.compile(r"\[(lib(?:cu|nccl|nvrtc|nvshmem_host)\w*\.so\.\d+)\]")


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _symbols(*arguments):
    lines = _output("nm", "--format=posix", *arguments).splitlines()
    return {line.split()[0].partition("@")[0] for line in lines if " " in line}


def fetch(home):
    """Install the wheels without their dependencies, which are NVIDIA's libraries. Return the folder."""
    site = home / "site"
    if not (home / "fetched").exists():
        print(f"Installing a CUDA build of torch in {home} ...", flush=True)
        options = ["--quiet", "--disable-pip-version-check", "--no-deps", "--no-compile", "--upgrade"]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", site, *PACKAGES], check=True)
        for real in (site / "nvidia/cu13/lib").glob("libcudart*"):  # torch would prefer it to the stand-in
            real.unlink()
        (home / "fetched").touch()
    return site


def build(home, site):
    """Build the stand-in, and an empty library for each other one that torch links to. Return the folder."""
    source = HERE / "runtime.cpp"
    out = home / f"lib-{_digest(source.read_text())}"
    if (out / "built").exists():
        return out
    out.mkdir(exist_ok=True)
    libraries, own, rest = sorted((site / "torch/lib").glob("lib*.so")), out / "runtime.o", out / "rest.c"
    headers = site / "nvidia/cu13/include"
    subprocess.run(
        ["g++", "-std=c++17", "-O1", "-Wall", "-fPIC", "-isystem", headers, "-c", source, "-o", own], check=True
    )
    wanted = _symbols("--dynamic", "--undefined-only", *libraries) - _symbols("--defined-only", own)
    rest.write_text(
        "".join(f"int {name}(void) {{ return 0; }}\n" for name in sorted(filter(_NVIDIA_SYMBOL.match, wanted)))
    )
    link = ["g++", "-shared", "-fPIC"]
    subprocess.run([*link, own, "-x", "c", rest, f"-Wl,-soname,{RUNTIME}", "-o", out / RUNTIME], check=True)
    for name in set(_NVIDIA_LIBRARY.findall(_output("readelf", "--dynamic", *libraries))) - {RUNTIME}:
        subprocess.run([*link, f"-Wl,--no-as-needed,-soname,{name}", out / RUNTIME, "-o", out / name], check=True)
    (out / "built").touch()
    return out


if __name__ == "__main__":
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = cache / "kvtier/cuda" / _digest(PACKAGES, sys.version_info[:2])
    site = fetch(home)
    paths = os.pathsep.join(map(str, [site, HERE / "startup", ROOT]))
    variables = {"LD_LIBRARY_PATH": str(build(home, site)), "PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process compiles torch anew
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | variables)
