#!/usr/bin/env bash
# Builds everything that scripts/gpu-check.sh runs, and packs it into one archive for an NVIDIA
# machine that has no cargo and no network. Needs rustup, python3 with pip, and xz.
#
# Usage: scripts/gpu-build.sh [ARCHIVE]     (default: dist/gpu.tar.xz)
#
#   PROFILE          The Cargo profile of the command and the libraries (default: release).
#   PYTHON_VERSION   The version of Python on the GPU machine (default: 3.12).
#   PYO3_PYTHON      The Python to build with here (default: python3).
#
# The archive holds:
#
#   bin/        The command.
#   prefix/     The installed C and C++ package.
#   python/     The Python package, and zarr for its tests.
#   tests/      The Rust test programs.
#   examples/   The Rust examples.
set -euo pipefail
archive=$(realpath -m "${1:-$(dirname "$0")/../dist/gpu.tar.xz}")
cd "$(dirname "$0")/.."
profile=${PROFILE:-release}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work"/{bin,tests,examples}

# One build makes the command and both libraries, so that their common crates compile once.
PYO3_BUILD_EXTENSION_MODULE=1 cargo build --locked --profile "$profile" \
    -p pinflow-cli -p pinflow-c -p pinflow-python
built=${CARGO_TARGET_DIR:-target}/${profile/#dev/debug}
cp "$built/pinflow" "$work/bin"
crates/pinflow-c/install "$work/prefix" --from "$built" >/dev/null

"${PYO3_PYTHON:-python3}" -m pip install --quiet --disable-pip-version-check --no-compile \
    --python-version "${PYTHON_VERSION:-3.12}" --only-binary :all: --target "$work/python" zarr
# The machine's own NumPy is the one that its PyTorch and CuPy were built for.
rm -r "$work"/python/numpy*
cp -r crates/pinflow-python/python/pinflow "$work/python"
cp "$built/libpinflow_python.so" "$work/python/pinflow/_native.abi3.so"

# The tests are those of a plain `cargo test`, so they share that build and keep its assertions.
while IFS=$'\t' read -r role name kind manifest program; do
    case $role:$kind:$name in
    test:lib:pinflow) cp "$program" "$work/tests/unit" ;;
    test:test:misuse | test:test:runner) ;; # These two need the checkout's build folder.
    test:test:*) cp "$program" "$work/tests/$name" ;;
    example:*) [[ $manifest != */pinflow/Cargo.toml ]] || cp "$program" "$work/examples" ;;
    esac
done < <(.ci/suite --list)
wait $!
cargo build --locked -p with-cudarc
cp "${CARGO_TARGET_DIR:-target}/debug/with-cudarc" "$work/bin"

strip "$work"/{bin,tests,examples}/* "$work/python/pinflow/_native.abi3.so"
strip --strip-unneeded --remove-section .llvmbc "$work"/prefix/lib/libpinflow.{a,so}
mkdir -p "$(dirname "$archive")"
# The programs have much code in common, which only a large dictionary finds.
tar -cf - -C "$work" --sort name --exclude __pycache__ . |
    xz --threads 1 --lzma2=preset=2,dict=64MiB >"$archive"
echo "Made $archive ($(du -h "$archive" | cut -f1)). Give it to scripts/gpu-check.sh on the GPU machine."
