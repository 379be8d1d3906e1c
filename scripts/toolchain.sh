# shellcheck shell=bash
# The toolchain that builds the packages, for the scripts beside this file. It comes from conda-forge,
# and has our oldest Rust, with C compilers that link against our oldest glibc.

OLDEST_GLIBC=2.28
# What is downloaded once, and serves every clone.
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/softverbs-build
TOOLCHAIN=$CACHE/toolchain

# Installs the toolchain unless it is there. Says what is missing and fails if it cannot.
install_toolchain() {
    local rust packages
    rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
    packages=("rust=$rust" "sysroot_linux-aarch64=$OLDEST_GLIBC" gcc_impl_linux-aarch64=15)
    [[ $HOSTTYPE == aarch64 ]] || packages+=("rust-std-aarch64-unknown-linux-gnu=$rust"
        "sysroot_linux-64=$OLDEST_GLIBC" gcc_impl_linux-64=15)
    [[ $(cat "$TOOLCHAIN/installed" 2>/dev/null) != "${packages[*]}" ]] || return 0
    if ! command -v micromamba >/dev/null; then
        echo "The program micromamba is missing. It installs conda-forge's Rust $rust and glibc" \
            "$OLDEST_GLIBC, with which the packages are built." >&2
        return 1
    fi
    echo "installing ${packages[*]}" >&2
    rm -rf "$TOOLCHAIN"
    micromamba create --quiet --yes --prefix "$TOOLCHAIN" --override-channels \
        --channel conda-forge "${packages[@]}" >&2 || exit
    # These compilers would have every program search this folder for its libraries.
    sed -i 's/%{!static:-rpath [^}]*}//' "$TOOLCHAIN"/lib/gcc/*/*/specs
    echo "${packages[*]}" >"$TOOLCHAIN/installed"
}

# Has cargo build with it for the architecture $1, in a folder of its own. Sets `tools` to the prefix of
# the C tools, `sysroot` to their glibc, and `built` to where release builds go.
# shellcheck disable=SC2034 # the callers use them
use_toolchain() {
    local architecture
    for architecture in x86_64 aarch64; do
        export "CARGO_TARGET_${architecture^^}_UNKNOWN_LINUX_GNU_LINKER=$architecture-conda-linux-gnu-gcc"
    done
    # A user's flags, such as -Ctarget-cpu=native, would make a program that runs only here.
    export PATH=$TOOLCHAIN/bin:$PATH RUSTFLAGS='' CARGO_BUILD_TARGET=$1-unknown-linux-gnu
    CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}/portable")
    export CARGO_TARGET_DIR
    tools=$TOOLCHAIN/bin/$1-conda-linux-gnu- sysroot=$TOOLCHAIN/$1-conda-linux-gnu/sysroot
    built=$CARGO_TARGET_DIR/$CARGO_BUILD_TARGET/release
}

# Prints the folder of the toolchain's libgcc_s.so.1, which Rust programs need.
libgcc_folder() { dirname "$("${tools}gcc" -print-file-name=libgcc_s.so.1)"; }

# Builds the end-to-end tests with it, beside the release build of the program, and prints their path.
build_tests() {
    cargo rustc --quiet --locked --release --package softverbs-cli --test e2e \
        --config profile.release.package.xtask.opt-level=0 \
        --message-format json-render-diagnostics -- -Copt-level=0 |
        sed -n 's/.*"executable":"\([^"]*e2e-[^"]*\)".*/\1/p'
}
