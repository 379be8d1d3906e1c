# This workflow is untried: actionlint accepts it, and it has not run on GitHub.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # The tests use Debian 12's programs, and make namespaces, mounts and a virtual machine.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
      - run: rustup component add clippy rustfmt
      - run: .ci/run

  # Only a real processor shows its weak memory order. Linux's rxe and siw need x86-64, so this job is
  # allowed to skip tests.
  test-aarch64:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    container:
      image: rust:1.95-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
      - run: rustup component add clippy rustfmt
      - run: CI=false scripts/test

  # The toolchain comes from conda-forge, so this also builds with our oldest Rust.
  packages:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # The wheel has no AppArmor profile to let its cluster make namespaces.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: sudo env PATH="$PATH" scripts/package --check deb wheel
      - uses: actions/upload-artifact@v4
        with:
          name: packages-${{ runner.arch }}
          path: target/packages

  action:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: ./
      - run: sudo apt-get update && sudo apt-get install --yes ibverbs-utils
      - run: softverbs cluster -- ssh node2 ibv_devinfo
