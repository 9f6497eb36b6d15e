#!/bin/bash
# Build the Apptainer overlay that holds HydraGNN and what it needs. See docs/hydragnn.md.
#
#   build_overlay.sh fetch SOURCES IMAGE           where there is a network
#   build_overlay.sh build SOURCES IMAGE OVERLAY   on a compute node
#   build_overlay.sh source SOURCES                only check out and patch HydraGNN
set -euo pipefail

: "${HYDRAGNN_REPOSITORY:=https://github.com/ORNL/HydraGNN.git}"
: "${HYDRAGNN_COMMIT:=2fb0bd0157e3c85a74f9841887155095bd163303}"
: "${ADIOS2_TAG:=v2.10.2}"
# PyG has no ROCm wheels of its own. These are a third party's: review them before you trust them.
: "${PYG_WHEELS:=https://github.com/Looong01/pyg-rocm-build/releases/download/15/torch-2.10.0-rocm-7.1-py312-linux_x86_64.zip}"
: "${PYG_SHA256:=}"
: "${MPI_PREFIX:=/opt/ompi}"
: "${OVERLAY_MB:=4096}"

HERE=$(dirname "$(realpath "$0")")
PREFIX=/opt/hydragnn
CMAKE=cmake==3.31.10

die() { echo "build_overlay.sh: $*" >&2; exit 2; }

check_out_source() {
  local tree=$1/HydraGNN
  # The whole history: a shallow clone does not hold the pinned commit.
  [ -d "$tree" ] || git clone --quiet "$HYDRAGNN_REPOSITORY" "$tree"
  git -C "$tree" checkout --quiet --force --detach "$HYDRAGNN_COMMIT"
  git -C "$tree" apply --check "$HERE"/patches/*.patch ||
    die "a patch does not fit $HYDRAGNN_COMMIT, so none was applied"
  git -C "$tree" apply "$HERE"/patches/*.patch
}

fetch() {
  local sources=$1 image=$2
  check_out_source "$sources"
  [ -d "$sources/ADIOS2" ] || git clone --quiet --depth 1 --branch "$ADIOS2_TAG" \
    https://github.com/ornladios/ADIOS2.git "$sources/ADIOS2"
  curl --fail --location --output "$sources/pyg.zip" "$PYG_WHEELS"
  # A release's file can be replaced, so every later fetch must give what the first one gave.
  [ -z "$PYG_SHA256" ] || echo "$PYG_SHA256  pyg.zip" >"$sources/pyg.sha256"
  [ -f "$sources/pyg.sha256" ] || (cd "$sources" && sha256sum pyg.zip | tee pyg.sha256)
  (cd "$sources" && sha256sum --check --quiet pyg.sha256) || die "$PYG_WHEELS has changed"
  unzip -q -o -j "$sources/pyg.zip" '*.whl' -d "$sources/pyg"
  apptainer exec --bind "$sources,$HERE" "$image" /opt/venv/bin/pip download --quiet --no-deps \
    --dest "$sources/wheels" --requirement "$HERE/requirements.txt" "$CMAKE"
}

# Runs in the image, with the staging folder bound at PREFIX.
stage() {
  local sources=$1 work=$2 packages=$PREFIX/packages
  local install=(pip install --quiet --no-deps --no-index --find-links "$sources/wheels")
  "${install[@]}" --target "$packages" "$sources"/pyg/*.whl
  "${install[@]}" --target "$packages" --requirement "$HERE/requirements.txt"

  # The ADIOS2 wheel has no MPI, which the multi-dataset reader needs.
  "${install[@]}" --target "$work/tools" "$CMAKE"
  local cmake=$work/tools/cmake/data/bin/cmake
  "$cmake" -S "$sources/ADIOS2" -B "$work/adios2" -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_INSTALL_PREFIX="$PREFIX/adios2" -DCMAKE_INSTALL_LIBDIR=lib \
    -DCMAKE_INSTALL_PYTHONDIR="$packages" -DPython_EXECUTABLE="$(command -v python3)" \
    -DADIOS2_USE_MPI=ON -DADIOS2_USE_Python=ON -DADIOS2_USE_Fortran=OFF -DADIOS2_USE_SST=OFF \
    -DBUILD_TESTING=OFF
  "$cmake" --build "$work/adios2" --parallel "$(nproc)" --target install

  cp -r "$sources/HydraGNN/hydragnn" "$packages/"
  cp -r "$sources/HydraGNN/examples/multidataset_hpo_sc26" "$PREFIX/example"
}

# Runs in the image, with the finished overlay mounted as a job mounts it.
verify() {
  python3 - <<'PYTHON'
from mpi4py import MPI
import adios2, e3nn, hydragnn, torch, torch_geometric, torch_scatter, vesin

assert torch.version.hip, f"{torch.__file__} is not a ROCm build"
assert torch.cuda.device_count(), "PyTorch sees no GPU"
assert adios2.is_built_with_mpi, "ADIOS2 was built without MPI"
print("The overlay works, with PyTorch", torch.__version__)
PYTHON
}

build() {
  local sources=$1 image=$2 overlay=$3
  [ -x "$MPI_PREFIX/bin/mpicc" ] || die "$MPI_PREFIX/bin/mpicc is missing; set MPI_PREFIX"
  [ -d "$sources/wheels" ] || die "$sources is incomplete; run the fetch step"
  [ ! -e "$overlay" ] || die "$overlay exists, and a job may be using it; give a new name"
  # The node's own disk: many small writes into an image are slow on a shared one.
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  mkdir "$work/stage"
  local run=(apptainer exec --rocm --bind "$MPI_PREFIX:$MPI_PREFIX:ro,$HERE,$sources,$work")
  export MPI_PREFIX
  "${run[@]}" --bind "$work/stage:$PREFIX" "$image" bash "$HERE/build_overlay.sh" inside stage "$sources" "$work"
  apptainer overlay create --size "$OVERLAY_MB" --create-dir "$PREFIX" "$work/overlay.img"
  "${run[@]}" --overlay "$work/overlay.img" "$image" cp -r "$work/stage/." "$PREFIX"
  "${run[@]}" --overlay "$work/overlay.img:ro" "$image" bash "$HERE/build_overlay.sh" inside verify
  cp "$work/overlay.img" "$overlay.part"
  mv "$overlay.part" "$overlay"
}

case ${1:-}:$# in
  source:2) mkdir -p "$2" && check_out_source "$(realpath "$2")" ;;
  fetch:3) mkdir -p "$2" && fetch "$(realpath "$2")" "$3" ;;
  build:4) build "$(realpath "$2")" "$3" "$4" ;;
  inside:*)
    export PATH=/opt/venv/bin:$MPI_PREFIX/bin:$PATH PYTHONPATH=$PREFIX/packages PYTHONNOUSERSITE=1
    export LD_LIBRARY_PATH=$PREFIX/adios2/lib:$MPI_PREFIX/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    "${@:2}"
    ;;
  *) die "usage: fetch SOURCES IMAGE | build SOURCES IMAGE OVERLAY | source SOURCES" ;;
esac
