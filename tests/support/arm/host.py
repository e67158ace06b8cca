"""Stands for the ctypes library, and has an Arm process under qemu do the work, on copies of this one's memory."""

import contextlib
import ctypes
import enum
import mmap
import os
import struct
import subprocess
from pathlib import Path

import numpy as np

from tests.support.arm.build import QEMU, build_program
from tokenloom_shard.kernels.cpu.abi import KernelSet, Op

CPUS = {"portable": "cortex-a53", "dotprod": "neoverse-n1"}  # for each kernel set, one that has no later set

# These mirror guest.c.
LOAN_BYTES = 2**16
Function = enum.IntEnum("Function", "TL_KERNELS TL_FIND_KERNEL TL_RUN TL_OP_BYTES MEMCPY", start=0)
Message = enum.IntEnum("Message", "BORROW GIVE_BACK RESULT", start=0)
REQUEST = struct.Struct("<4Q")
MESSAGE = struct.Struct("<2Q")

ROOM_TO_GROW_BYTES = 16 * 2**30
MOST_STARTS = 20


class ArmLibrary:
    """Owns one emulated process, on the CPU that qemu knows by this name. `CpuKernels` takes it for its library."""

    def __init__(self, cpu):
        """The guest notices our addresses only if it has nothing there itself. Each start puts it somewhere new."""
        command = [QEMU, "-cpu", cpu, build_program()]
        for _ in range(MOST_STARTS):
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert self._call(Function.TL_OP_BYTES) == ctypes.sizeof(Op)
            if _lies_far_from_us(self._process.pid):
                return
            self.close()
        raise RuntimeError("qemu always takes the addresses that Python has: is address randomisation off?")

    def close(self):
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()

    def tl_kernels(self, name):
        address = self._call(Function.TL_KERNELS, ctypes.create_string_buffer(name))
        if not address:
            return None
        copy = KernelSet()
        self._call(Function.MEMCPY, copy, address, ctypes.sizeof(copy))
        return ctypes.pointer(copy)

    def tl_find_kernel(self, kernel_set, name):
        return self._call(Function.TL_FIND_KERNEL, kernel_set, ctypes.create_string_buffer(name))

    def tl_run(self, ops, count):
        self._call(Function.TL_RUN, ops, count)

    def tl_start_threads(self, count):
        """The guest keeps to one thread, since another could read a loan that is only half there."""

    def _call(self, function, a=0, b=0, c=0):
        words = [value if isinstance(value, int) else ctypes.addressof(value) for value in (a, b, c)]
        lent = {}
        try:
            self._send(REQUEST.pack(function, *words))
            while True:
                message, value = MESSAGE.unpack(self._receive(MESSAGE.size))
                if message == Message.RESULT:
                    return value
                start = value - value % LOAN_BYTES
                if message == Message.BORROW:
                    assert start not in lent, f"the Arm code faults twice at {value:#x}"
                    lent[start] = _read_loan(start, needed=value)
                    self._send(lent[start])
                else:
                    _write_changes(start, lent[start], self._receive(LOAN_BYTES))
        except BaseException:  # the guest is in the middle of a call
            self.close()
            raise

    def _send(self, data):
        self._process.stdin.write(data)
        self._process.stdin.flush()

    def _receive(self, size):
        data = self._process.stdout.read(size)
        assert len(data) == size, f"the Arm process has ended with status {self._process.wait()}"
        return data


def _read_loan(start, needed):
    """Give a piece of our memory, with zeros for the pages that we lack. `needed` must not be in one of those."""
    loan = bytearray(LOAN_BYTES)
    with Path("/proc/self/mem").open("rb", buffering=0) as memory:
        for offset in range(0, LOAN_BYTES, mmap.PAGESIZE):
            try:
                loan[offset : offset + mmap.PAGESIZE] = os.pread(memory.fileno(), mmap.PAGESIZE, start + offset)
            except (OSError, OverflowError):
                is_needed = offset <= needed - start < offset + mmap.PAGESIZE
                assert not is_needed, f"the Arm code touches {needed:#x}, where there is nothing"
    return loan


def _write_changes(start, before, after):
    """Write only the bytes that the guest changed. Python's own objects lie between them, and have moved on."""
    if before != after:
        new = np.frombuffer(after, np.uint8)
        ours = np.frombuffer((ctypes.c_uint8 * LOAN_BYTES).from_address(start), np.uint8)
        np.copyto(ours, new, where=new != np.frombuffer(before, np.uint8))


def _lies_far_from_us(pid):
    theirs = _mappings(pid)
    return all(
        end + ROOM_TO_GROW_BYTES < their_start or their_end + ROOM_TO_GROW_BYTES < start
        for start, end in _mappings("self")
        for their_start, their_end in theirs
    )


def _mappings(pid):
    """Give the ranges of a process's addresses, but for those near the top that no operation points to."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    lines = [line for line in lines if not line.split()[-1].startswith(("[stack", "[v"))]
    return [[int(address, 16) for address in line.split()[0].split("-")] for line in lines]
