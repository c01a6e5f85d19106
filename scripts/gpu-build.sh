#!/usr/bin/env bash
# Builds what an NVIDIA machine without cargo needs into one folder. Run gpu-check.sh in it there.
# Usage: scripts/gpu-build.sh [FOLDER]     (default: dist/gpu)
set -euo pipefail
folder=$(realpath -m "${1:-$(dirname "$0")/../dist/gpu}")
cd "$(dirname "$0")/.."

# build KIND SUBFOLDER CARGO-ARGUMENTS...: copies the executables of that kind, without symbols.
build() {
    local kind=$1 into=$folder/$2
    shift 2
    mkdir -p "$into"
    cargo build --message-format=json-render-diagnostics "$@" |
        sed -n 's/.*"kind":\["'"$kind"'"\],[^}]*"name":"\([^"]*\)".*"executable":"\([^"]*\)".*/\1 \2/p' |
        while read -r name path; do strip -o "$into/$name" "$path"; done
}

build bin . --release -p pinflow-cli
build test tests -p pinflow --test conformance --test limits
build example examples -p pinflow --examples
build bin . -p with-cudarc
cp scripts/gpu-check.sh "$folder"
echo "Copy $folder to the GPU machine, and run ./gpu-check.sh in it."
