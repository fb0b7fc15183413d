"""A store's commands as NVMe commands, through io_uring on the namespace's character device."""

import asyncio
import errno
import io
from array import array
from itertools import chain

from kvtier.io import nvme
from kvtier.io.block import BlockDevice
from kvtier.io.drive import Command
from kvtier.io.namespace import Namespace
from kvtier.io.uring import Next, Operation, UringDrive
from kvtier.memory.buffers import address_of, aligned

_IO, _IO_VECTORED = 0xC0484E80, 0xC0484E81
_OPCODES = {Operation.READ: nvme.READ, Operation.WRITE: nvme.WRITE}
_MAX_RETRIES = 5  # the default of nvme_core.max_retries


class PassthruDrive(UringDrive):
    """A drive reached past the block layer, so it splits and retries commands itself."""

    def __init__(self, file: io.FileIO, namespace: Namespace, device: BlockDevice) -> None:
        super().__init__(file, wide=True)
        self._namespace, self._lba_bytes = namespace, namespace.format.lba_bytes
        self._awaits_path = device.awaits_path
        self.command_bytes = min(device.command_bytes, nvme.MAX_COMMAND_BLOCKS * self._lba_bytes)
        self._max_bytes = dict.fromkeys(Operation, self.command_bytes) | {Operation.DISCARD: device.discard_bytes}

    def discard(self, commands: list[Command]) -> asyncio.Future[None]:
        return self._start(Operation.DISCARD, commands if self._max_bytes[Operation.DISCARD] else [], None)

    def _push(self, tag: int, job: Operation, command: Command) -> object:
        nsid, size_bytes = self._namespace.nsid, self._step_bytes(job, command)
        lba, blocks = (command.offset + command.done_bytes) // self._lba_bytes, size_bytes // self._lba_bytes
        if job is Operation.SYNC:
            self._ring.push_command(tag, self._fd, _IO, nvme.command(nvme.FLUSH, nsid))
            return None
        if job is Operation.DISCARD:
            ranges, dwords = nvme.deallocation(lba, blocks)
            data = aligned(len(ranges))
            data[:] = ranges
            encoded = nvme.command(nvme.DATASET_MANAGEMENT, nsid, address_of(data), len(data), *dwords)
            self._ring.push_command(tag, self._fd, _IO, encoded)
            return data
        # The drive trusts the count of blocks and the kernel the vectors, so both come from one size.
        vectors = array("Q", chain.from_iterable(command.remainder(size_bytes)))
        address, words = vectors.buffer_info()
        # A drive takes a placement id that it never listed, and writes to its default handle.
        placement_id = self._namespace.placement_ids[command.hint - 1] if command.hint else None
        dwords = nvme.transfer_dwords(lba, blocks, placement_id)
        encoded = nvme.command(_OPCODES[job], nsid, address, words // 2, *dwords)
        self._ring.push_command(tag, self._fd, _IO_VECTORED, encoded)
        return vectors

    def _take(self, job: Operation, command: Command, result: int) -> Next:
        """Take in a completion. Its result is not a count of bytes: 0 is success, and above 0 is the drive's status."""
        command.errno, command.status = (errno.EIO, result) if result > 0 else (-result, 0)
        if not result:
            command.done_bytes += self._step_bytes(job, command)
            command.retries = 0
            return Next.DONE if command.complete else Next.NOW
        if nvme.will_pass(command.status) or command.errno in (errno.EAGAIN, errno.EINTR):
            return Next.LATER
        # The kernel says EINVAL while a namespace has no usable path, and ENODEV on a path that is being removed.
        if result < 0 and self._awaits_path():
            return Next.LATER
        # A path may have come back since, so those two are retried even if sysfs shows nothing wrong.
        maybe_no_path = command.errno in (errno.EINVAL, errno.ENODEV)
        if command.retries == _MAX_RETRIES or not (maybe_no_path or nvme.may_retry(command.status)):
            return Next.DONE
        command.retries += 1
        return Next.LATER if maybe_no_path or nvme.asks_for_delay(command.status) else Next.NOW

    def _step_bytes(self, job: Operation, command: Command) -> int:
        return min(command.size_bytes - command.done_bytes, self._max_bytes[job])
