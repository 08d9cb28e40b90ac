# shellcheck shell=bash
# Sourced by the other scripts. `install_for build|wheel|test|asan|lint` installs what is missing for
# that and the stages before it, and puts it on the path.
#
# It uses apt as root or with sudo, and otherwise conda-forge, into build/conda. Set
# SHARDKEEP_PACKAGES to apt or conda to choose, or to none to install no system package.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

declare -A apt_packages=(
  [build]="g++ cmake ninja-build ccache flatbuffers-compiler libflatbuffers-dev libfmt-dev libhwy-dev
           libxxhash-dev libzstd-dev libdeflate-dev zlib1g-dev libcli11-dev nlohmann-json3-dev
           libopenmpi-dev openmpi-bin"
  [wheel]="python3-dev python3-venv ca-certificates"
  [test]="libgtest-dev librapidcheck-dev libbenchmark-dev time iproute2 git"
  [asan]="clang-19 libclang-rt-19-dev"
  [lint]="clang-format-19 clang-tidy-22 shellcheck"
)
declare -A conda_packages=(
  [build]="c-compiler cxx-compiler cmake ninja ccache flatbuffers fmt libhwy xxhash cli11
           zstd libdeflate zlib nlohmann_json openmpi"
  [wheel]="python=3.12"
  [test]="gtest rapidcheck benchmark time git"
  [asan]="clangxx=19 compiler-rt=19"
  [lint]="clang-format=19 clang-tools=19 shellcheck"
)

die() {
  echo "$0: $*" >&2
  exit 1
}

missing_from_apt() {
  local package
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      echo "$package"
  done
}

install_with_apt() {
  local missing sudo=()
  mapfile -t missing < <(missing_from_apt "$@")
  ((${#missing[@]} > 0)) || return 0
  ((EUID == 0)) || sudo=(sudo)
  echo "Installing with apt: ${missing[*]}"
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Installs packages of conda-forge into the folder $1, unless they are there.
conda_install() {
  local prefix=$1 client package verb=install missing=()
  for package in "${@:2}"; do
    compgen -G "$prefix/conda-meta/${package%=*}-[0-9]*.json" >/dev/null || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  client=$(type -P micromamba mamba conda | head -n 1) || true
  [[ $client ]] || die "one of micromamba, mamba and conda must be on the path, for ${missing[*]}"
  [[ -d $prefix/conda-meta ]] || verb=create
  echo "Installing from conda-forge: ${missing[*]}"
  "$client" "$verb" -y -q -p "$prefix" --override-channels -c conda-forge "${missing[@]}" ||
    die "$client could not install ${missing[*]} from conda-forge. Check the network and its certificates"
}

install_with_conda() {
  local prefix=$PWD/build/conda
  conda_install "$prefix" "$@"
  export PATH=$prefix/bin:$PATH CMAKE_PREFIX_PATH=$prefix CC=$prefix/bin/cc CXX=$prefix/bin/c++
}

choose_packages() {
  if [[ -d build/conda ]] || ! command -v apt-get >/dev/null; then
    echo conda
  elif ((EUID == 0)) || [[ -z $(missing_from_apt "$@") ]] || sudo -v 2>/dev/null; then
    echo apt
  else
    echo conda
  fi
}

install_python_packages() {
  local python=python3
  [[ $1 != apt ]] || python=/usr/bin/python3
  if ! cmp -s tests/requirements.txt build/venv/requirements.txt; then
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 12))'; then # For Megatron.
      conda_install "$PWD/build/python" python=3.12
      python=build/python/bin/python3
    fi
    "$python" -m venv --clear build/venv
    build/venv/bin/pip install -q --disable-pip-version-check -r tests/requirements.txt
    cp tests/requirements.txt build/venv/
  fi
  export PATH=$PWD/build/venv/bin:$PATH
  if [[ ! -f ${CUDAToolkit_ROOT:-${CUDA_HOME:-/usr/local/cuda}}/include/cuda.h ]]; then
    CUDAToolkit_ROOT=$(echo "$PWD"/build/venv/lib/python*/site-packages/nvidia/cuda_runtime)
    export CUDAToolkit_ROOT
  fi
}

install_for() {
  local stage from_apt=() from_conda=() packages
  for stage in build wheel test asan lint; do
    read -rd '' -a from_apt <<<"${from_apt[*]} ${apt_packages[$stage]}" || true
    read -rd '' -a from_conda <<<"${from_conda[*]} ${conda_packages[$stage]}" || true
    [[ $stage != "$1" ]] || break
  done
  packages=${SHARDKEEP_PACKAGES:-$(choose_packages "${from_apt[@]}")}
  case $packages in
    apt) install_with_apt "${from_apt[@]}" ;;
    conda) install_with_conda "${from_conda[@]}" ;;
    none) ;;
    *) die "SHARDKEEP_PACKAGES must be apt, conda or none" ;;
  esac
  [[ $1 == build || $1 == wheel ]] || install_python_packages "$packages"
  export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1 # So that checkouts share a cache.
}

llvm_tool() { type -P "$1-${2:-19}" || type -P "$1"; }

# Configures and builds a preset of CMakePresets.json, into build/PRESET. Any other arguments are for
# `cmake --build`.
build_preset() {
  local compilers=()
  [[ $1 != asan ]] || compilers=(CC="$(llvm_tool clang)" CXX="$(llvm_tool clang++)")
  env "${compilers[@]}" cmake --preset "$1" --log-level=WARNING >/dev/null
  cmake --build "build/$1" --parallel "$(nproc)" "${@:2}"
}
