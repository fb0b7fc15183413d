"""The packing kernels of every kind of CPU, under packing/fuzz.c: make kernels

It needs an x86 machine with Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross, qemu-user and libsimde-dev.
"""

import random
import subprocess
from pathlib import Path

import pytest

from tests.support.packing import KERNELS
from tests.trust.fuzzing import SCALE

pytestmark = pytest.mark.kernels

HERE, NATIVE = Path(__file__).with_name("packing"), Path(__file__).parents[2] / "native"
SOURCES = [HERE / "fuzz.c", *(path for path in NATIVE.glob("packing*.c") if path.name != "packing_module.c")]
SEED = 0 if SCALE == 1 else random.randrange(1 << 32)
SANITIZED = ["gcc", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# Under QEMU, AddressSanitizer's shadow memory takes gigabytes. The fuzzer's guards still show a stray write.
ARM = ["aarch64-linux-gnu-gcc", "-O2", "-static", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"]
SIMDE = ["-I", HERE / "emulated", "-fno-sanitize=shift-base"]  # its own code shifts a bit into the sign


@pytest.fixture(scope="module")
def fuzz(tmp_path_factory):
    folder, objects = tmp_path_factory.mktemp("kernels"), {}

    def compiled(command, source):
        if (key := (*command, source)) not in objects:
            objects[key] = folder / f"{len(objects)}.o"
            flags = [
                "-Wall",
                "-Wextra",
                "-Werror",
                "-Wno-psabi",
                "-I",
                NATIVE,
                "-c",
                "-x",
                "c",
                "-",
                "-o",
                objects[key],
            ]
            subprocess.run([*command, *flags], input=source, text=True, check=True)
        return objects[key]

    def run(cpu, cases, fault=("", "", "")):
        """A fault is a file's name, and some text in it with its replacement."""
        command, parts = ARM if cpu == "arm" else SANITIZED, []
        for path in SOURCES:
            source = path.read_text()
            if path.name == fault[0]:
                assert source.count(fault[1]) == 1
                source = source.replace(*fault[1:])
            emulated = cpu == "simde" and path.name == "packing_avx512.c"
            parts.append(compiled(command + SIMDE if emulated else command, source))
        subprocess.run([*command, *parts, "-o", folder / "fuzz"], check=True)
        emulator = ["qemu-aarch64"] if cpu == "arm" else []
        return subprocess.run([*emulator, folder / "fuzz", str(SEED), str(cases)], capture_output=True, text=True)

    return run


def report(done):
    assert done.returncode == 0, f"seed {SEED}: {done.stderr}"
    kernels, counts, digest = done.stdout.splitlines()
    return kernels.split(), [int(count) for count in counts.split()], digest


def test_the_kernels_of_this_cpu_are_exact_and_safe(fuzz):
    kernels, counts, _ = report(fuzz("own", cases := 1000 * SCALE))
    assert kernels == KERNELS
    assert min(counts) > cases / 10, "blocks are to be packed and left raw, and damaged ones accepted and refused"


@pytest.mark.parametrize(("cpu", "kernel"), [("simde", "avx512"), ("arm", "neon")])
def test_an_emulated_kernel_gives_the_same_bytes(fuzz, cpu, kernel):
    kernels, *outcome = report(fuzz(cpu, 250 * SCALE))
    assert kernels[0] == kernel
    assert outcome == [*report(fuzz("own", 250 * SCALE))[1:]]


@pytest.mark.parametrize(
    ("cpu", "fault", "symptom"),
    [
        ("own", ("packing.c", "directory_bytes <= room", "directory_bytes <= 2 * room"), "READ of size"),
        ("own", ("packing.c", "saved_bytes < TILE_BYTES;", "saved_bytes < 64;"), "memcpy-param-overlap"),
        ("simde", ("packing_avx512.c", "set1_epi16(PATCH_BITS)", "set1_epi16(0x7800)"), "kernel avx512: expected"),
        ("arm", ("packing_neon.c", "PATCH_BITS >> 8", "0x78"), "kernel neon: expected"),
    ],
    ids=["a read past the input", "an overlap in place", "a lost bit in AVX-512", "a lost bit in NEON"],
)
def test_a_planted_fault_is_caught(fuzz, cpu, fault, symptom):
    done = fuzz(cpu, 1000, fault)
    assert done.returncode and symptom in done.stderr
