"""A QEMU guest with emulated NVMe drives. It has no network card, and cannot write to the host's files.

To try a command in one: python -m tests.system.fdp.machine --kernel 6.12 -- kvtier store inspect /dev/nvme0n1
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.emulated import BAD_READ_OFFSET, BAD_WRITE_OFFSET, DRIVES
from tests.system.fdp import parts


def run(command, *, kernel, disks, timeout_s=900, **options):
    """Boot, run a command and cut the power. Return its status. The drives and /run/job stay in `disks`."""
    image, initramfs = parts.kernel(kernel)
    (job := Path(disks, "job")).mkdir(parents=True, exist_ok=True)
    (job / "status").unlink(missing_ok=True)
    (job / "nvme").write_text(f'#!/bin/sh\nexec {shlex.join(parts.program("nvme"))} "$@"\n')
    (job / "nvme").chmod(0o755)
    (job / "run").write_text(_script(command))
    arguments = f"""
        -machine q35,sata=off,smbus=off,usb=off -accel tcg -cpu Nehalem -m 2G
        -nodefaults -nic none -display none -serial stdio -no-reboot
        -virtfs local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap
        -virtfs local,path={shlex.quote(str(job))},mount_tag=job,security_model=none
        -kernel {shlex.quote(str(image))} -initrd {shlex.quote(str(initramfs))}
        -append "console=ttyS0 quiet loglevel=2 panic=-1 mitigations=off cryptomgr.notests kvtier.guest"
    """
    qemu = [*parts.program("qemu-system-x86_64"), *shlex.split(arguments)]
    for name, drive in DRIVES.items():
        qemu += _attach(name, drive, Path(disks))
    subprocess.run(qemu, stdin=subprocess.DEVNULL, timeout=timeout_s, check=True, **options)
    return int((job / "status").read_text())


def _script(command):
    path = f"/run/job:{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
    return f"""
        export HOME=/run/tmp TMPDIR=/run/tmp PYTHONDONTWRITEBYTECODE=1 PATH={shlex.quote(path)}
        for second in $(seq 60); do [ "$(ls /dev | grep -c ^ng)" = {len(DRIVES)} ] && break; sleep 1; done
        cd {shlex.quote(str(parts.ROOT))} && {shlex.join(map(str, command))}
    """


def _attach(name, drive, disks):
    file = disk = disks / name
    with disk.open("ab") as image:
        image.truncate(drive.size_bytes)
    if drive.faulty:
        rules = {"read_aio": BAD_READ_OFFSET, "write_aio": BAD_WRITE_OFFSET}
        rule = '[inject-error]\nevent = "{}"\nerrno = "5"\nsector = "{}"\n'
        (disks / "faults").write_text("".join(rule.format(event, at // 512) for event, at in rules.items()))
        file = f"blkdebug:{disks / 'faults'}:{disk}"
    fdp = f",fdp=on,fdp.runs={drive.unit_bytes},fdp.nrg={drive.groups},fdp.nruh={drive.handles}" * bool(drive.handles)
    devices = [
        f"nvme-subsys,id={name}-subsystem,nqn={name}{fdp}" * drive.multipath,
        f"nvme,id={name}-controller,serial=kvtier-{name},mdts={drive.mdts}"
        + f",subsys={name}-subsystem" * drive.multipath,
        f"nvme-ns,bus={name}-controller,drive={name}-disk,nsid={drive.nsid},ms={drive.metadata_bytes}"
        + f",logical_block_size={drive.lba_bytes},physical_block_size=4096"
        + f",fdp.ruhs=0-{drive.handles - 1}" * bool(drive.handles),
    ]
    options = ["-drive", f"file={file},if=none,id={name}-disk,format=raw,discard=unmap,cache=unsafe"]
    return options + [word for device in devices if device for word in ("-device", device)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", choices=parts.KERNELS, default="newest")
    parser.add_argument("--disks", help="a folder in which the drives' contents stay for the next boot")
    parser.add_argument("command", nargs="+")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(run(given.command, kernel=given.kernel, disks=given.disks or scratch))
