# shellcheck shell=bash disable=SC2154 # variables are shared within scripts/compare
# The programs that are measured. Each prints one figure, of the kind that it is asked for:
#   lat   the median latency in microseconds: one way, but there and back for a Read
#   bw    MiB/s
#   rate  millions of messages a second

# perftest_line KIND OPERATION BYTES COUNT sets $line.
perftest_line() {
    line=("ib_$2_${1/rate/bw}" -F -p "$PORT" -s "$3" -n "$4")
    [[ $1 == lat ]] || line+=(--noPeak)
}

# perftest_figure KIND BYTES. perftest prints 0 when it has failed to time its clock.
perftest_figure() {
    local -A column=([lat]=5 [bw]=4 [rate]=5)
    awk -v size="$2" -v column="${column[$1]}" '$1 == size && $column > 0 { print $column }'
}

# perftest KIND OPERATION BYTES COUNT [OPTIONS of softverbs...]
perftest() {
    perftest_line "$@"
    line=("$softverbs" run "${device[@]}" "${@:5}" -- "${line[@]}")
    [[ ${*:5} != *iwarp* ]] || line+=(-R)
    converse "${line[@]}" :: "${line[@]}" "$address" | perftest_figure "$1" "$3"
}

# kernel_perftest KIND OPERATION BYTES COUNT OPTIONS of perftest...
kernel_perftest() {
    perftest_line "$@"
    line+=("${@:5}")
    converse "${line[@]}" :: "${line[@]}" "$address" | perftest_figure "$1" "$3"
}

# perftest_to_rxe KIND OPERATION BYTES COUNT [OPTIONS of softverbs...]
perftest_to_rxe() {
    perftest_line "$@"
    converse "${line[@]}" -d rxe0 -x 1 :: "$softverbs" run "${@:5}" -- "${line[@]}" -x 0 "$address" |
        perftest_figure "$1" "$3"
}

# bench FIGURE: an expression in jq on the "peak" figures of its report.
bench() {
    local line=("$softverbs" bench "${device[@]}")
    converse "${line[@]}" --server "$address:$PORT" :: \
        "${line[@]}" --client "$address:$PORT" --millis 30 --json | jq ".peak | $1"
}

# ucx KIND TEST BYTES COUNT [TRANSPORTS]
ucx() {
    local line=(env "UCX_TLS=${5-sm,self}" ucx_perftest -p "$PORT")
    converse "${line[@]}" :: "${line[@]}" "$address" -t "$2" -s "$3" -n "$4" -w $(($4 / 20)) -f |
        awk -v kind="$1" -v count="$4" '{ sub(/Final:/, "") }
            $1 == count { print kind == "lat" ? $2 : kind == "bw" ? $6 : $8 / 1e6 }'
}

tcp_stream() {
    converse iperf3 -s -1 -p "$PORT" :: iperf3 -c "$address" -p "$PORT" -n 1G -f M |
        awk '/receiver/ { print $7 }'
}

# ping_pong [--tcp]: both sides poll. 14 bytes are sockperf's least.
ping_pong() {
    local common=(-i "$address" -p "$PORT" --nonblocked --timeout 0 --uc-reuseaddr "$@")
    converse sockperf server "${common[@]}" :: sockperf ping-pong "${common[@]}" -t 1 -m 14 |
        awk '/percentile 50.000/ { print $NF }'
}

# scale CASE SIZE FIGURE. A case runs once a round, however many rows take a figure from it.
scale() {
    local figures=$work/scale-$1-$2-$round
    [[ -e $work/scale ]] ||
        cc -O2 -D_GNU_SOURCE -pthread crates/cli/tests/scale/*.c -libverbs -lrdmacm -o "$work/scale"
    [[ -e $figures ]] ||
        taskset -c "$cpus" timeout 120 "$softverbs" run "${device[@]}" -- "$work/scale" "$1" "$2" >"$figures"
    awk -v figure="$3" '$1 == figure { print $2 }' "$figures"
}
