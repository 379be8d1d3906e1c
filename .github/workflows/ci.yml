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

  packages:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    container:
      image: rust:1.95-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
      - run: scripts/package --check deb wheel
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/packages

  action:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: ./
      - run: sudo apt-get update && sudo apt-get install --yes ibverbs-utils
      - run: softverbs cluster -- ssh node2 ibv_devinfo
