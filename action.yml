# This action is untried: it has not run on GitHub.
name: Install softverbs
description: RDMA in a job on Ubuntu, on x86-64 or Arm, with no adapter or kernel module
runs:
  using: composite
  steps:
    - name: Identify the sources
      id: sources
      shell: bash
      working-directory: ${{ github.action_path }}
      run: |
        sum=$(find Cargo.* crates packaging scripts -type f -print0 | sort -z | xargs -0 cat | sha256sum)
        echo "key=softverbs-$RUNNER_ARCH-$(getconf GNU_LIBC_VERSION | tr ' ' -)-${sum%% *}" >>"$GITHUB_OUTPUT"
    - id: cache
      uses: actions/cache@v4
      with:
        key: ${{ steps.sources.outputs.key }}
        path: ${{ runner.temp }}/softverbs/packages
    # A runner has no micromamba, so the package is built against the glibc that it will run on.
    - name: Build the Debian package
      if: steps.cache.outputs.cache-hit != 'true'
      shell: bash
      working-directory: ${{ github.action_path }}
      env:
        CARGO_TARGET_DIR: ${{ runner.temp }}/softverbs
        RUSTUP_TOOLCHAIN: "1.94"
      run: |
        rustup toolchain install --profile minimal --no-self-update "$RUSTUP_TOOLCHAIN"
        scripts/package deb
    # The package has the AppArmor profile without which Ubuntu denies a cluster its namespaces.
    - name: Install it
      shell: bash
      run: sudo apt-get install --yes "$RUNNER_TEMP"/softverbs/packages/*.deb
