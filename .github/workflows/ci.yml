name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - run: rustup default 1.95
      - run: .ci/run

  cross:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - run: rustup default 1.95
      - run: >
          rustup target add aarch64-unknown-linux-gnu aarch64-unknown-none powerpc-unknown-linux-gnu
          riscv32imac-unknown-none-elf thumbv6m-none-eabi thumbv7em-none-eabihf wasm32-unknown-unknown wasm32-wasip1
      - run: .ci/cross

  semver:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          # The last release is a commit in the history.
          fetch-depth: 0
      - run: rustup default 1.95
      - run: .ci/semver

  oldest-rust:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v7
      - run: rustup default 1.88
      - run: cargo check --package tickbucket --all-features
