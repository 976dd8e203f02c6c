# shellcheck shell=bash
# What the scripts in this folder share. Sourcing it moves to the root of the repository.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD

# Saving work for a next build, and debug info, would only cost time here.
export CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false

fail() {
  echo "error: $*" >&2
  exit 1
}

step() {
  printf '\n== [%3d s] %s\n' "$SECONDS" "$*"
  "$@"
}

# need PROGRAM PACKAGE...
need() {
  command -v "$1" >/dev/null && return
  command -v apt-get >/dev/null || fail "$1 is missing, and there is no apt-get to install it"
  local as_root=()
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  step "${as_root[@]}" apt-get update -qq
  step "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${@:2}"
}

# rustup's minimal profile, which GitHub's runners use, has neither.
need_rustfmt_and_clippy() {
  cargo fmt --version >/dev/null 2>&1 || step rustup component add rustfmt
  cargo clippy --version >/dev/null 2>&1 || step rustup component add clippy
}

# conda_install FOLDER PACKAGE...
# Installs from conda-forge, unless that has been done. Fails if there is no micromamba.
conda_install() {
  [ ! -e "$1/complete" ] || return 0
  command -v micromamba >/dev/null &&
    rm -rf "$1" &&
    step micromamba create --yes --quiet --prefix "$1" --override-channels -c conda-forge "${@:2}" &&
    touch "$1/complete"
}
