# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared within scripts/compare
# The rows of "softverbs ipoib", and what they measure.

# await WHAT COMMAND... runs the command until it succeeds, for at most 30 seconds.
await() {
    local end=$((SECONDS + 30))
    until "${@:2}" >/dev/null 2>&1; do
        ((SECONDS < end)) || die "waited in vain for $1"
        sleep 0.05
    done
}

# The modes differ too much in speed for one amount of data to suit them all.
timed_stream() {
    converse iperf3 -s -1 -p "$PORT" :: iperf3 -c "$address" -p "$PORT" -t 1 -f M |
        awk '/receiver/ { print $7 }'
}

# ipoib_stream OPTIONS... prints the MiB/s of iperf3 between two interfaces, one on each side.
ipoib_stream() (
    local daemons=()
    trap 'kill "${daemons[@]}" 2>/dev/null || true; wait' EXIT
    "${on_server[@]}" "$softverbs" ipoib --address 10.0.0.1/24 "$@" >/dev/null &
    daemons+=($!)
    "${on_client[@]}" "$softverbs" ipoib --address 10.0.0.2/24 "$@" >/dev/null &
    daemons+=($!)
    await 'the interfaces' "${on_client[@]}" ping -c 1 -W 0.2 10.0.0.1
    address=10.0.0.1 timed_stream
)

# crowd_host NUMBER ISOLATED makes a host on the crowd's bridge, unless it exists. Those that are
# isolated ("on") do not hear each other, or each broadcast would wake them all on this one machine.
crowd_host() {
    [[ ! -e /run/netns/$NAME-$1 ]] || return 0
    if [[ ! -e /run/netns/$NAME-switch ]]; then
        ip netns add "$NAME-switch"
        ip -n "$NAME-switch" link add switch up type bridge mcast_snooping 0
    fi
    ip netns add "$NAME-$1"
    ip -n "$NAME-switch" link add "port$1" master switch up type veth peer name eth0 netns "$NAME-$1"
    ip -n "$NAME-switch" link set "port$1" type bridge_slave isolated "$2"
    ip -n "$NAME-$1" -batch - <<NETWORK
address add 198.51.100.$1/24 dev eth0
link set eth0 addrgenmode none up
NETWORK
}

# crowd PEERS OPTIONS... connects that many hosts to one, and has each send enough to fill its ring.
# It prints that interface's own figure for its receive memory, and the kernel's for the whole
# process, in MiB.
crowd() (
    local peers=$1 hub=254 daemons=() number
    shift
    # They come and go one by one, since all would queue for the kernel's lock on interfaces.
    trap 'for number in "${daemons[@]}"; do kill "$number" && wait "$number" || true; done' EXIT
    crowd_host "$hub" off
    for number in "$hub" $(seq "$peers"); do
        crowd_host "$number" on
        ip netns exec "$NAME-$number" "$softverbs" ipoib --port eth0 --address "10.0.0.$number/24" \
            --idle-timeout 600 "$@" >/dev/null &
        daemons+=($!)
        ((number != hub)) || continue
        await "peer $number" ip netns exec "$NAME-$number" ping -f -c 40 -s 65000 -w 10 "10.0.0.$hub"
    done
    hub_memory() {
        ip netns exec "$NAME-$hub" "$softverbs" status --json | jq -e --argjson peers "$peers" '
            .processes[].devices[].sections.ipoib
            | select(.connections == $peers) | .receive_bytes / 1048576'
    }
    await "$peers connections" hub_memory
    echo "receive $(hub_memory)"
    awk '$1 == "VmRSS:" { print "resident", $2 / 1024 }' "/proc/${daemons[0]}/status"
)

# crowd_figure FIGURE OPTIONS...: the crowd gathers once, however many rows take a figure from it.
crowd_figure() {
    local figures=$work/crowd${2-}
    [[ -e $figures ]] || crowd 128 "${@:2}" >"$figures"
    awk -v figure="$1" '$1 == figure { print $2 }' "$figures"
}

measure_ipoib() {
    heading=IPoIB
    local mtu plain
    for mtu in ${mtus//,/ }; do
        plain="veth $mtu timed_stream"
        row "iperf3, connected mode, MTU $mtu" MiB/s '>= 0.4' "veth $mtu ipoib_stream" veth "$plain"
        row "iperf3, connected mode, --no-srq, MTU $mtu" MiB/s '>= 0.4' "veth $mtu ipoib_stream --no-srq" veth "$plain"
        row "iperf3, datagram mode, MTU $mtu" MiB/s '' "veth $mtu ipoib_stream --mode datagram" veth "$plain"
    done
    rounds=1 row '128 peers, --no-srq: receive memory' MiB '<= 128' 'crowd_figure receive --no-srq'
    rounds=1 row '128 peers, SRQ: receive memory' MiB '' 'crowd_figure receive'
    rounds=1 row '128 peers, --no-srq: resident memory of the process' MiB '' 'crowd_figure resident --no-srq'
    rounds=1 row '128 peers, SRQ: resident memory of the process' MiB '' 'crowd_figure resident'
}
