"""Runs the GPU tests and benchmarks on this machine's own torch, and writes a report: python benchmarks/gpu_report.py

It installs, builds and downloads nothing. It needs only the standard library to start, and says what is missing.
"""

import argparse
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = {
    "aiofiles": "aiofiles",
    "click": "click",
    "cryptography": "cryptography",
    "hypothesis": "hypothesis",
    "numpy": "numpy",
    "pydantic": "pydantic",
    "pydantic_settings": "pydantic-settings",
    "pytest": "pytest",
    "pytest_asyncio": "pytest-asyncio",
    "pytest_timeout": "pytest-timeout",
    "transformers": "transformers",
    "uvloop": "uvloop",
    "xxhash": "xxhash",
    "yaml": "pyyaml",
}
"""What the tests and benchmarks import besides torch, with each one's name for pip."""
TEST_FILES = [
    "tests/api/test_real_gpu.py tests/api/test_real_gpu_scale.py",
    "tests/api/test_gpu_order.py tests/api/test_gpu_memory.py tests/api/test_gpu_blocks.py",
    "tests/api/test_by_layer.py tests/api/pool/test_by_layer.py tests/api/pool/test_loop.py",
    "tests/api/test_tensors.py tests/api/test_kv_requests.py tests/tiers/test_conformance.py"
    " tests/integrations/test_transformers_gpu.py",
]
"""Each entry gets a process of its own, since one illegal access fails all later CUDA calls of a process."""
BENCHMARKS = {
    "Copies between the GPU and RAM": "host hbm short both numa pool",
    "Layer by layer, and beside other work": "layers matmul busy",
    "From and to the disk": "ssd",
}
TESTS_SHARE = 0.6  # of the time, so that tests which hang leave some for the benchmarks

MISSING = f"import importlib.util as u; print(*(name for name in {list(PACKAGES)} if not u.find_spec(name)))"
CARD = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no GPU.")
runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
print(torch.cuda.get_device_name(), f"torch {torch.__version__}, {runtime}", sep="\\n")
"""


def run(arguments, variables, timeout_s):
    """Run this Python. Return its exit status, or None if its time ran out, and its output and its errors."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
    child = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=variables, start_new_session=True, **pipes)
    try:
        output = child.communicate(timeout=max(timeout_s, 0))
        return child.returncode, *output
    except BaseException as error:
        os.killpg(child.pid, signal.SIGKILL)
        if not isinstance(error, subprocess.TimeoutExpired):
            raise
        return None, *child.communicate()


def how_to_carry(missing):
    platforms = " ".join(f"--platform manylinux{tag}_{platform.machine()}" for tag in ("2014", "_2_17", "_2_28"))
    version, names = "{}.{}".format(*sys.version_info), " ".join(PACKAGES[name] for name in missing)
    return (
        f"This Python lacks {names}. On a machine with a network, run\n\n"
        f"    pip download --only-binary=:all: --python-version {version} {platforms} --dest wheels {names}\n\n"
        "Bring the folder here, and add --wheels wheels. Nothing is installed."
    )


def stages(options, temporary):
    """Yield each stage's title, its arguments, and by which share of the time it must have ended."""
    marks = "gpu and not driver" if options.stand_in else "gpu"
    plugins = ["-p", "pytest_asyncio.plugin", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
    pytest = ["-m", "pytest", *plugins, "-q", "--tb=short", "--no-skips", "-m", marks, f"--basetemp={temporary}/tests"]
    for files in TEST_FILES:
        yield f"Tests: {files.replace('tests/', '').replace(' ', ', ')}", [*pytest, *files.split()], TESTS_SHARE
    size = ["--total", "64MiB", "--matrix", "64", "--rounds", "1"] if options.stand_in else ["--rounds", "3"]
    for title, parts in BENCHMARKS.items():
        chosen = [word for part in parts.split() for word in ("--part", part)]
        yield title, ["benchmarks/gpu.py", "--model", "Llama-3-8B", "--dir", temporary, *size, *chosen], 1
    if not options.stand_in:
        yield "A model's first token", ["benchmarks/gpu_model.py", "--dir", temporary], 1


def section(title, status, output, errors, taken_s):
    """Return a stage's row of the summary, and its text."""
    verdict = "passed" if status == 0 else "ran out of time" if status is None else f"FAILED with status {status}"
    counts = re.findall(r"\d+ (?:passed|failed|errors?)\b", output.strip().rpartition("\n")[2])
    row = f"| {title} | {verdict} | {', '.join(counts)} | {taken_s:.0f} |"
    if status == 0:
        return row, "" if counts else f"## {title}\n\n{output.strip()}\n"
    return row, f"## {title}\n\n````text\n{output[-20_000:]}\n{errors[-5_000:]}\n````\n"


def report(options, temporary):
    began_s, site = time.monotonic(), Path(temporary, "site")
    for wheel in sorted(options.wheels.glob("*.whl")) if options.wheels else ():
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    paths = os.pathsep.join(filter(None, [str(ROOT), str(site), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    if missing := run(["-c", MISSING], variables, 60)[1].split():
        return how_to_carry(missing)
    status, output, errors = run(["-c", CARD], variables, 120)
    if status != 0:
        return errors.strip() or "torch did not answer."
    card, versions = output.splitlines()[-2:]
    head = [f"# kvtier on: {card}", "", f"{versions}, Python {platform.python_version()}, {platform.platform()}.", ""]
    head += ["**No GPU ran this, and its speeds mean nothing.**", ""] * options.stand_in
    head += ["| Stage | Result | Tests | Seconds |", "|---" * 4 + "|"]
    rows, texts, has_failed = [], [], False
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for title, arguments, share in stages(options, temporary):
        stage_began_s = time.monotonic()
        result = run(arguments, variables, began_s + share * options.seconds - stage_began_s)
        row, text = section(title, *result, time.monotonic() - stage_began_s)
        print(row, flush=True)
        rows, texts, has_failed = [*rows, row], [*texts, text], has_failed or result[0] != 0
        options.out.write_text("\n".join([*head, *rows, "", *filter(None, texts)]))
    print(f"The report is in {options.out}.")
    return int(has_failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("bench-results/gpu-report.md"), help="the report")
    parser.add_argument("--wheels", type=Path, help="a folder with wheels of the packages that this Python lacks")
    parser.add_argument("--dir", type=Path, default=Path(), help="a folder on the disk to test, with 10 GB free")
    parser.add_argument("--seconds", type=float, default=570, help="after which whatever still runs is ended")
    parser.add_argument("--stand-in", action="store_true", help="for the stand-in runtime: small sizes, and no overlap")
    options = parser.parse_args()
    for folder in filter(None, (options.wheels, options.dir)):
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    with tempfile.TemporaryDirectory(prefix="kvtier-bench-", dir=options.dir.resolve()) as temporary:
        return report(options, temporary)


if __name__ == "__main__":
    sys.exit(main())
