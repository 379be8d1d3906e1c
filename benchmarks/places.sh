# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared within scripts/compare
# Where a server and its client run. Each place is a prefix: "veth 9000 COMMAND...".

PORT=18730
NAME=softverbs-compare-$$
export KERNEL_PEER_NAME=$NAME

# A place sets the commands that each side runs under, the server's address, and the options of
# "softverbs run".
on_server=() on_client=() address='' device=()

one_host() {
    on_server=(taskset -c "${cpus%,*}") on_client=(taskset -c "${cpus#*,}")
    address=127.0.0.1 device=(--port 127.0.0.1 --fabric "$NAME")
    "$@"
}

veth() {
    local mtu=$1 side number=0
    shift
    if [[ ! -e /run/netns/$NAME-$mtu-server ]]; then
        ip netns add "$NAME-$mtu-server"
        ip netns add "$NAME-$mtu-client"
        ip -n "$NAME-$mtu-server" link add eth0 type veth peer name eth0 netns "$NAME-$mtu-client"
        for side in server client; do
            number=$((number + 1))
            ip -n "$NAME-$mtu-$side" -batch - <<NETWORK
link set lo up
address add 198.51.100.$number/24 dev eth0
link set eth0 mtu $mtu up
NETWORK
        done
        for side in server client; do
            until [[ $(ip -n "$NAME-$mtu-$side" link show eth0) == *'state UP'* ]]; do sleep 0.05; done
        done
    fi
    on_server=(ip netns exec "$NAME-$mtu-server" taskset -c "${cpus%,*}")
    on_client=(ip netns exec "$NAME-$mtu-client" taskset -c "${cpus#*,}")
    address=198.51.100.1 device=()
    "$@"
}

# guest RXE|SIW: both sides in the guest, at the address of that device.
guest() {
    [[ -e $work/guest ]] || { scripts/kernel-peer up >&2 && scripts/kernel-peer addresses >"$work/guest"; }
    on_server=(scripts/kernel-peer guest taskset -c 0) on_client=(scripts/kernel-peer guest taskset -c 1)
    address=$(sed -n "s/^GUEST1_$1=//p" "$work/guest") device=()
    "${@:2}"
}

# After "guest": the client moves out to the lab's host.
from_host() {
    on_client=(scripts/kernel-peer host)
    "$@"
}

leave_guest() {
    [[ ! -e $work/guest ]] || scripts/kernel-peer down
    rm -f "$work/guest"
}

leave_places() {
    local path
    leave_guest
    for path in "/run/netns/$NAME"-*; do
        [[ -e $path ]] || continue
        ip netns pids "${path##*/}" | xargs -r kill -KILL
        ip netns delete "${path##*/}"
    done
}

# converse SERVER... :: CLIENT... prints the client's output.
converse() (
    local server=()
    while [[ $1 != :: ]]; do server+=("$1"); shift; done
    shift
    "${on_server[@]}" timeout 60 "${server[@]}" >"$work/server" 2>&1 &
    trap 'kill $! 2>/dev/null || true; wait' EXIT
    # An rdma_cm listener shows as a Unix socket whose name ends in the port.
    until [[ $("${on_server[@]}" ss -Hlntux) =~ :${PORT}[[:space:]] ]]; do
        kill -0 $! 2>/dev/null || die "${server[*]} failed: $(<"$work/server")"
        sleep 0.01
    done
    "${on_client[@]}" timeout 60 "$@" >"$work/client" 2>&1 ||
        die "$* failed: $(cat "$work/client" "$work/server")"
    cat "$work/client"
)
