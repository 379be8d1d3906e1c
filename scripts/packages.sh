# shellcheck shell=bash
# Installing Debian packages, for the scripts beside this file.

# Prints the command prefix that makes root, and fails if there is none.
root_prefix() {
    ((EUID == 0)) || { sudo -n true 2>/dev/null && echo sudo; }
}

# Installs those of the given packages that are missing. Prints them and fails if it cannot.
install_packages() {
    local package sudo missing=()
    for package; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    if command -v apt-get >/dev/null && sudo=$(root_prefix); then
        local apt=(${sudo:+"$sudo"} env DEBIAN_FRONTEND=noninteractive
            apt-get -qq -o DPkg::Lock::Timeout=300)
        echo "installing ${missing[*]}" >&2
        # One unreachable source fails the update, and need not be one that we use.
        "${apt[@]}" update >&2 || true
        "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >&2 && return
    fi
    echo "${missing[*]}"
    return 1
}

# Makes a Debian root in the folder $1, unless it is there. $2 is the suite, and the rest are options of
# mmdebstrap. It needs root.
debian_root() {
    local folder=$1 suite=$2 absent
    shift 2
    [[ $(cat "$folder.made" 2>/dev/null) != "$suite $*" ]] || return 0
    absent=$(install_packages mmdebstrap debian-archive-keyring) || {
        echo "please install $absent" >&2
        return 1
    }
    echo "downloading Debian $suite into $folder" >&2
    rm -rf "$folder" "$folder".*
    mkdir -p "${folder%/*}"
    # With no source named, it would add those of security updates, which old suites have lost.
    mmdebstrap --quiet "$@" "$suite" "$folder" "${DEBIAN_MIRROR:-http://deb.debian.org/debian}" >&2 &&
        echo "$suite $*" >"$folder.made"
}
