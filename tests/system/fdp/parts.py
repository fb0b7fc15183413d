"""What a guest is made of: Debian's kernels and busybox, QEMU and nvme-cli. All of it is kept in `.guest/`."""

import functools
import getpass
import hashlib
import io
import lzma
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[3]
CACHE = ROOT / ".guest"
MIRROR = os.environ.get("DEBIAN_MIRROR", "https://deb.debian.org/debian")

KERNELS = {"newest": "trixie-backports", "6.12": "trixie", "6.1": "bookworm"}
"""The Debian suite of each. Only the newest has write streams."""

_MODULES = "virtio_pci 9pnet_virtio 9p crc32c_generic nvme nvme_tcp nvmet_tcp ext4 sd_mod scsi_debug"
_BOOT = Path(__file__).with_name("boot.sh")
_MIN_QEMU = 8  # the first to emulate FDP


def kernel(name):
    """Return the paths of a kernel and of its initramfs."""
    recipe = hashlib.sha256(_MODULES.encode() + _BOOT.read_bytes()).hexdigest()[:8]
    folder = CACHE / f"linux-{name}-{recipe}"
    if not folder.exists():
        with _drafted(folder) as draft, tempfile.TemporaryDirectory(dir=CACHE) as unpacked:
            suite = KERNELS[name]
            image = re.search(r"linux-image-\d\S+", _index(suite)["linux-image-amd64"]["Depends"])[0]
            # Newer kernels come in two packages, on which the image depends.
            for package in re.findall(r"linux-(?:binary|modules)-\d\S+", _index(suite)[image]["Depends"]) or [image]:
                _unpack(suite, package, unpacked)
            _unpack("bookworm", "busybox-static", unpacked)
            shutil.copy(next(p for p in Path(unpacked).rglob("vmlinuz*") if p.is_file()), draft / "vmlinuz")
            (draft / "initramfs").write_bytes(_initramfs(Path(unpacked)))
    return folder / "vmlinuz", folder / "initramfs"


def program(name):
    """Return the command that runs QEMU or nvme-cli: the installed one, else one unpacked from Debian 12."""
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if found and (name == "nvme" or _major_version(found) >= _MIN_QEMU):
        return [found]
    tools = _tools()
    libraries = [tools / "usr/lib/x86_64-linux-gnu", tools / "lib/x86_64-linux-gnu"]
    command = ["env", f"LD_LIBRARY_PATH={':'.join(map(str, libraries))}", f"QEMU_MODULE_DIR={libraries[0]}/qemu"]
    if name == "nvme":
        return [*command, f"{tools}/usr/sbin/nvme"]
    return [*command, f"{tools}/usr/bin/{name}", "-L", f"{tools}/usr/share/qemu", "-L", f"{tools}/usr/share/seabios"]


def _major_version(qemu):
    return int(re.search(r"version (\d+)", subprocess.check_output([qemu, "--version"], text=True))[1])


def _tools():
    """Have apt download them and what they need, with lists of its own, so that nothing is installed."""
    folder = CACHE / "tools"
    if folder.exists():
        return folder
    if "VERSION_CODENAME=bookworm" not in Path("/etc/os-release").read_text():
        raise RuntimeError(f"Install qemu-system-x86_64 ({_MIN_QEMU}.0 or later) and nvme-cli.")
    with _drafted(folder) as draft, tempfile.TemporaryDirectory(dir=CACHE) as state:
        for partial in ("lists/partial", "archives/partial"):
            Path(state, partial).mkdir(parents=True)
        signed = "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]"
        Path(state, "sources").write_text(
            "".join(f"deb {signed} {MIRROR} {suite} main\n" for suite in ("bookworm", "bookworm-backports"))
        )
        options = {
            "Dir::Etc::sourcelist": f"{state}/sources",
            "Dir::Etc::sourceparts": "-",
            "Dir::State::lists": f"{state}/lists",
            "Dir::Cache": state,
            "Debug::NoLocking": 1,
            "APT::Sandbox::User": getpass.getuser(),
        }
        apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
        qemu = ("qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios")
        wanted = [*(f"{package}/bookworm-backports" for package in qemu), "nvme-cli"]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run(
            [*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", *wanted], check=True
        )
        for package in Path(state, "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, draft], check=True)
    return folder


@contextmanager
def _drafted(folder):
    """Give a folder its name only once it is whole."""
    CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as parent:
        (draft := Path(parent, "draft")).mkdir()
        yield draft
        draft.rename(folder)


def _fetch(path):
    with urllib.request.urlopen(f"{MIRROR}/{path}", timeout=120) as response:
        return response.read()


@functools.cache
def _index(suite):
    text = lzma.decompress(_fetch(f"dists/{suite}/main/binary-amd64/Packages.xz")).decode()
    entries = (entry for entry in text.split("\n\n") if entry.startswith(("Package: linux-", "Package: busybox")))
    fields = (dict(re.findall(r"^([\w-]+): (.*)", entry, re.MULTILINE)) for entry in entries)
    return {found["Package"]: found for found in fields}


def _unpack(suite, package, folder):
    entry = _index(suite)[package]
    archive = _fetch(entry["Filename"])
    assert hashlib.sha256(archive).hexdigest() == entry["SHA256"], f"{package} arrived damaged"
    at = 8  # an ar archive: each member follows a header of 60 bytes, which has its name and its size
    while not archive.startswith(b"data.tar", at):
        at += 60 + (int(archive[at + 48 : at + 58]) + 1) // 2 * 2
    with tarfile.open(fileobj=io.BytesIO(archive[at + 60 :]), mode="r|*") as tar:
        tar.extractall(folder, (member for member in tar if member.isfile()), filter="data")


def _initramfs(unpacked):
    """Busybox, and the modules numbered in an order in which they load."""
    paths = {path.name.partition(".")[0].replace("-", "_"): path for path in unpacked.rglob("*.ko*")}
    modules = {}

    def add(name):
        if name in paths and name not in modules:  # those that have no file are built in
            code = paths[name].read_bytes()
            code = lzma.decompress(code) if paths[name].suffix == ".xz" else code
            for needed in re.search(rb"\0depends=([^\0]*)", code)[1].decode().split(","):
                add(needed.replace("-", "_"))
            modules[name] = code

    for name in _MODULES.split():
        add(name)
    root = unpacked / "initramfs"
    (root / "modules").mkdir(parents=True)
    for position, (name, code) in enumerate(modules.items()):
        (root / f"modules/{position:02}-{name}.ko").write_bytes(code)
    busybox = shutil.copy(unpacked / "bin/busybox", root)
    (root / "init").write_text("#!/busybox sh\n. /boot.sh\n")
    (root / "init").chmod(0o755)
    shutil.copy(_BOOT, root)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*"))).encode()
    return subprocess.run([busybox, "cpio", "-oH", "newc"], cwd=root, input=names, capture_output=True).stdout


if __name__ == "__main__":
    for name in sys.argv[1:]:
        kernel(name)
    program("qemu-system-x86_64")
    program("nvme")
