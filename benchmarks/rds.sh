# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared within scripts/compare
# RDS on one host: qperf beside the kernel's TCP, and silent Writes beside normal ones.

# rds_qperf TEST DIVISOR BYTES: qperf's figure, which is in nanoseconds or bytes a second, divided.
# The TCP tests run without softverbs.
rds_qperf() {
    local line=(qperf -lp "$PORT")
    [[ $1 == tcp_* ]] || line=("$softverbs" run "${device[@]}" -- "${line[@]}")
    converse "${line[@]}" :: "${line[@]}" "$address" -t 1 -uu -m "$3" "$1" quit |
        awk -v divisor="$2" '$2 == "=" { print $3 / divisor }'
}

# rds_writes normal|silent: millions of 64-byte Writes a second.
rds_writes() {
    local line=("$softverbs" run "${device[@]}" -- "$work/rds-cases")
    local words=("$address" "$address" "$PORT" --count 300000 "$1_rate")
    [[ -e $work/rds-cases ]] || cc -O2 -D_GNU_SOURCE crates/cli/tests/rds/*.c -o "$work/rds-cases"
    converse "${line[@]}" server "${words[@]}" :: "${line[@]}" client "${words[@]}" |
        awk '$1 == "rate" { print $2 }'
}

measure_rds() {
    heading='RDS on one host'
    row 'qperf rds_lat 1 B' µs '<= 0.5' 'one_host rds_qperf rds_lat 1000 1' \
        tcp_lat 'one_host rds_qperf tcp_lat 1000 1'
    row 'qperf rds_bw 8 KiB' MiB/s '' 'one_host rds_qperf rds_bw 1048576 8192' \
        tcp_bw 'one_host rds_qperf tcp_bw 1048576 8192'
    row 'Silent Writes 64 B' M/s '' 'one_host rds_writes silent' normal 'one_host rds_writes normal'
}
