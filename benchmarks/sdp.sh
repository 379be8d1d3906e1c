# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared within scripts/compare
# The rows of SDP, and what they measure.

# sdp_qperf TEST BYTES [OPTIONS of softverbs...] prints microseconds one way, or MiB/s.
sdp_qperf() {
    local line=("$softverbs" run "${device[@]}" "${@:3}" -- qperf -lp "$PORT")
    converse "${line[@]}" :: "${line[@]}" "$address" -t 1 -m "$2" -uu "$1" |
        awk '$1 == "latency" { print $3 / 1000 } $1 == "bw" { print $3 / 1048576 }'
}

# sdp_iperf3 [OPTIONS of softverbs...]
sdp_iperf3() {
    local line=("$softverbs" run "${device[@]}" "$@" -- iperf3 -p "$PORT")
    converse "${line[@]}" -s -1 :: "${line[@]}" -c "$address" -n 2G -f M | awk '/receiver/ { print $7 }'
}

# byte_copies [COMMAND...] prints the microseconds that dd takes for a read and a write of one byte.
byte_copies() {
    "${on_client[@]}" "$@" dd if=/dev/zero of=/dev/null bs=1 count=1000000 2>&1 |
        awk -F ', ' '/copied/ { print $(NF - 1) + 0 }'
}

measure_sdp() {
    heading='SDP on one host'
    local qperf='one_host sdp_qperf'
    row 'qperf sdp_lat 1 B' µs '<= 0.5' "$qperf sdp_lat 1" tcp_lat "$qperf tcp_lat 1"
    row 'qperf sdp_bw 64 KiB' MiB/s '>= 1.5' "$qperf sdp_bw 65536" tcp_bw "$qperf tcp_bw 65536"
    row 'qperf sdp_bw 1 MiB' MiB/s '' "$qperf sdp_bw 1048576" \
        'without zero copy' "$qperf sdp_bw 1048576 --sdp-zero-copy 0"
    row 'iperf3 under --sdp' MiB/s '' "one_host sdp_iperf3 --sdp $PORT" TCP 'one_host sdp_iperf3'
    row 'dd, a byte at a time, under softverbs run' µs '<= 1.1' "one_host byte_copies $softverbs run --" \
        without 'one_host byte_copies'
}
