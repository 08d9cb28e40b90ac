# shellcheck shell=bash
# Sourced by the other scripts. `install_for build|wheel|test|asan|lint` installs what is missing for
# that stage of scripts/packages.txt and those above it, and puts it on the path.
#
# It uses apt as root or with sudo, and otherwise conda-forge, into build/conda. Set
# SHARDKEEP_PACKAGES to apt or conda to choose, or to none to install no system package.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

export SHARDKEEP_CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/shardkeep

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

# The environment takes minutes to make and 7 GB to keep, so checkouts share it through the user's
# cache, which keeps the three that were linked last.
link_venv() {
  local python=$1 cache=$SHARDKEEP_CACHE venv
  mkdir -p "$cache"
  {
    flock 8
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 12))'; then # For Megatron.
      conda_install "$cache/python" python=3.12
      python=$cache/python/bin/python3
    fi
    venv=$cache/venv-$("$python" -c 'import sys; print(sys.base_prefix, sys.version)' |
      cat - tests/requirements*.txt | sha1sum | cut -c 1-12)
    if [[ ! -f $venv/requirements.txt ]]; then
      echo "Installing tests/requirements.txt into $venv"
      "$python" -m venv --clear "$venv"
      "$venv/bin/pip" install -q --disable-pip-version-check -r tests/requirements.txt
      "$venv/bin/pip" install -q --disable-pip-version-check --no-deps \
        -r tests/requirements-no-deps.txt
      cat tests/requirements*.txt >"$venv/requirements.txt"
    fi
    touch "$venv"
    find "$cache" -maxdepth 1 -name 'venv-*' -printf '%T@ %p\0' | sort -zrn | tail -zn +4 |
      cut -zd ' ' -f 2- | xargs -0r rm -rf
  } 8>"$cache/lock"
  rm -rf build/venv
  ln -s "$venv" build/venv
}

install_python_packages() {
  local python=python3
  [[ $1 != apt ]] || python=/usr/bin/python3
  cat tests/requirements*.txt | cmp -s - build/venv/requirements.txt || link_venv "$python"
  PATH=$(realpath build/venv)/bin:$PATH
  if [[ ! -f ${CUDAToolkit_ROOT:-${CUDA_HOME:-/usr/local/cuda}}/include/cuda.h ]]; then
    CUDAToolkit_ROOT=$(echo "$PWD"/build/venv/lib/python*/site-packages/nvidia/cuda_runtime)
    export CUDAToolkit_ROOT
  fi
}

# Prints column $2 of scripts/packages.txt, down to the end of stage $1.
packages_for() {
  awk -v stage="$1" -v column="$2" '/^[a-z]/ {
    if ($1 == stage) reached = 1; else if (reached) exit
    if ($column != "-") print $column
  }' scripts/packages.txt
}

install_for() {
  local from_apt from_conda packages
  mapfile -t from_apt < <(packages_for "$1" 2)
  mapfile -t from_conda < <(packages_for "$1" 3)
  mkdir -p build
  {
    flock 9 # Several scripts may run at once.
    packages=${SHARDKEEP_PACKAGES:-$(choose_packages "${from_apt[@]}")}
    case $packages in
      apt) install_with_apt "${from_apt[@]}" ;;
      conda) install_with_conda "${from_conda[@]}" ;;
      none) ;;
      *) die "SHARDKEEP_PACKAGES must be apt, conda or none" ;;
    esac
    [[ $1 == build || $1 == wheel ]] || install_python_packages "$packages"
    flock -u 9
  } 9>build/install.lock
  export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1 # So that checkouts share a cache.
}

# The S3 servers that the tests and the benchmark start.
install_stores() {
  {
    flock 8
    conda_install "$SHARDKEEP_CACHE/stores" minio-server seaweedfs
  } 8>"$SHARDKEEP_CACHE/lock"
}

# Installs the release $1 of Megatron-Core into a folder of its own, for SHARDKEEP_TEST_MEGATRON.
install_megatron() {
  local folder=$SHARDKEEP_CACHE/megatron-$1
  {
    flock 8
    [[ ! -f $folder/megatron/__init__.py ]] || return 0
    echo "Installing Megatron-Core $1 into $folder"
    rm -rf "$folder"
    pip install -q --disable-pip-version-check --no-deps --target "$folder" "megatron-core==$1"
    touch "$folder/megatron/__init__.py" # Or Python would add what it lacks from the newest.
  } 8>"$SHARDKEEP_CACHE/lock"
}

# A peer that only the benchmark needs. It is young, so it stays out of the shared environment.
install_torch_checkpointing() {
  local folder=$SHARDKEEP_CACHE/peers release=0.1.1
  {
    flock 8
    [[ ! -d $folder/torch_checkpointing-$release.dist-info ]] || return 0
    rm -rf "$folder"
    pip install -q --disable-pip-version-check --no-deps --target "$folder" \
      "torch_checkpointing==$release"
  } 8>"$SHARDKEEP_CACHE/lock"
}

llvm_tool() { type -P "$1-${2:-19}" || type -P "$1"; }

# Configures and builds a preset of CMakePresets.json, into build/PRESET. Any other arguments are for
# `cmake --build`.
build_preset() {
  local compilers=()
  [[ $1 != asan && $1 != fuzz ]] || compilers=(CC="$(llvm_tool clang)" CXX="$(llvm_tool clang++)")
  env "${compilers[@]}" cmake --preset "$1" --log-level=WARNING >/dev/null
  cmake --build "build/$1" --parallel "$(nproc)" "${@:2}"
}

# Runs the functions $1 and $2 at once, and fails if either does. What the second prints is shown at
# the end. They form a pipeline so that Ctrl-C reaches both, as it would not a background job.
at_once() (
  log=$(mktemp)
  trap 'cat "$log"; rm "$log"' EXIT
  # shellcheck disable=SC2260
  "$2" >"$log" 2>&1 | "$1"
)
