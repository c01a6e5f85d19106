#!/usr/bin/env python3
"""Regenerates the PTX that the crates ship, so that a machine with only a driver runs their kernels.

Each `NAME.cu` in a folder called `kernels` under `crates/` becomes `NAME.ptx` beside it, with the
library's prelude before it. To pass options to NVRTC, or to get several builds, give the source one
comment for each output:

    // ptx: narrow.ptx --fmad=false
    // ptx: wide.ptx --fmad=false -DWIDE

Every output is declared as PTX 6.5, and must assemble for a Jetson Nano as such.

Needs pip and no GPU: the compiler and the assembler are pinned wheels, installed under `target/`.
"""

import argparse
import ctypes
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

COMPILER = "nvidia-cuda-nvrtc-cu12==12.0.140"
ASSEMBLER = "nvidia-cuda-nvcc-cu12==12.0.140"
# The oldest GPUs that the compiler supports. Drivers compile this for every later one.
ARCHITECTURE = "compute_50"
# A driver loads no PTX that is newer than itself, and a Jetson Nano's last is that of CUDA 10.2.
# NVRTC always declares its own version. The assembler refuses whatever the declared one lacks.
PTX_VERSION = "6.5"
JETSON_NANO = "sm_53"

ROOT = Path(__file__).resolve().parent.parent
PRELUDE = ROOT / "crates/pinflow/src/kernels/prelude.h"
# Blank lines, comments, and constants of NVRTC's own headers that no kernel reads.
UNUSED = re.compile(r"^(\s*//.*|\.global .*nv6target.*|)\n", re.MULTILINE)
DIRECTIVE = re.compile(r"^// ptx: *(\S+\.ptx)(.*)$", re.MULTILINE)


def installed(wheel: str) -> Path:
    """The folder that holds `wheel`, which is installed unless it is there."""
    target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
    cache = Path(os.environ.get("PINFLOW_CUDA_WHEELS", target / "cuda-wheels"))
    prefix = cache / wheel.replace("==", "-")
    if not prefix.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*install, "--target", f"{scratch}/wheel", wheel], check=True)
            Path(scratch, "wheel").rename(prefix)
    return prefix


def load_nvrtc() -> ctypes.CDLL:
    libraries = installed(COMPILER) / "nvidia" / "cuda_nvrtc" / "lib"
    # NVRTC opens this one by name, and finds it only if it is loaded already.
    ctypes.CDLL(str(next(libraries.glob("libnvrtc-builtins.so.*"))))
    return ctypes.CDLL(str(libraries / "libnvrtc.so.12"))


def compile_ptx(nvrtc: ctypes.CDLL, source: Path, options: list[str]) -> str:
    """The PTX of `source`. Exits with the compiler's log if there is none."""
    program = ctypes.c_void_p()
    text, name = source.read_bytes(), source.name.encode()
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, name, 0, None, None):
        sys.exit(f"NVRTC cannot read {source}")

    def fetch(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.value.decode()

    flags = [
        f"--gpu-architecture={ARCHITECTURE}",
        f"--include-path={source.parent}",
        f"--pre-include={PRELUDE}",
        *options,
    ]
    array = (ctypes.c_char_p * len(flags))(*map(os.fsencode, flags))
    if nvrtc.nvrtcCompileProgram(program, len(flags), array):
        sys.exit(f"{source} did not compile:\n{fetch('ProgramLog')}")
    print(fetch("ProgramLog"), end="", file=sys.stderr)
    ptx = re.sub(r"(?m)^\.version .*$", f".version {PTX_VERSION}", fetch("PTX"))
    ptx = UNUSED.sub("", ptx)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return f"// Made from {source.name} by scripts/ptx.py. Do not edit.\n{ptx.rstrip()}\n"


def assemble(output: Path, ptx: str) -> None:
    """Exits unless `ptx` keeps to its version, and to a Jetson Nano's instructions and limits."""
    ptxas = installed(ASSEMBLER) / "nvidia" / "cuda_nvcc" / "bin" / "ptxas"
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, output.name).write_text(ptx)
        command = [ptxas, f"--gpu-name={JETSON_NANO}", "--warning-as-error", output.name]
        if subprocess.run(command, cwd=scratch, check=False).returncode:
            sys.exit(f"{output.relative_to(ROOT)} is not PTX {PTX_VERSION} for {JETSON_NANO}")


def builds() -> Iterator[tuple[Path, Path, list[str]]]:
    """Each source, with an output and its options."""
    for source in sorted(ROOT.glob("crates/**/kernels/*.cu")):
        directives = DIRECTIVE.findall(source.read_text(encoding="utf-8"))
        for name, options in directives or [(f"{source.stem}.ptx", "")]:
            yield source, source.with_name(name), options.split()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--check", action="store_true", help="write nothing; fail if any is stale")
    check = parser.parse_args().check

    nvrtc = load_nvrtc()
    wanted = {output: compile_ptx(nvrtc, source, options) for source, output, options in builds()}
    for output, ptx in wanted.items():
        assemble(output, ptx)
    shipped = {path: path.read_text() for path in ROOT.glob("crates/**/kernels/*.ptx")}
    stale = sorted(path for path in wanted | shipped if wanted.get(path) != shipped.get(path))
    for path in stale:
        name = path.relative_to(ROOT)
        if path not in wanted:
            print(f"{name} has no source: delete it")
        elif check:
            print(f"{name} is stale: run scripts/ptx.py")
        else:
            path.write_text(wanted[path])
            print(f"wrote {name}")
    if any(check or path not in wanted for path in stale):
        sys.exit(1)
    print(f"{len(wanted)} PTX files are up to date, and assemble for {JETSON_NANO}")


if __name__ == "__main__":
    main()
