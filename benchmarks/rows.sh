# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared within scripts/compare
# What is measured, beside what, and the targets. Counts keep each turn to a fraction of a second.

measure_shm() {
    heading='One host'
    local operation size name bytes count ours='one_host perftest' ucx='one_host ucx'
    row 'ib_send_lat 8 B' µs '<= 1.5' "$ours lat send 8 100000" 'UCX tag_lat' "$ucx lat tag_lat 8 200000"
    for operation in send write; do
        row "ib_${operation}_bw 8 B" M/s '>= 0.5' "$ours rate $operation 8 1000000" \
            'UCX tag_bw' "$ucx rate tag_bw 8 1500000"
    done
    for size in '64 KiB:65536:20000' '1 MiB:1048576:1500'; do
        IFS=: read -r name bytes count <<<"$size"
        for operation in write read send; do
            row "ib_${operation}_bw $name" MiB/s '>= 1.2' "$ours bw $operation $bytes $count" \
                'UCX tag_bw' "$ucx bw tag_bw $bytes $count"
        done
    done
    for operation in write read; do
        row "ib_${operation}_lat 8 B" µs '<= 0.5' "$ours lat $operation 8 20000" \
            'polled TCP' 'one_host ping_pong --tcp'
    done
    row 'ib_write_bw 64 KiB, --direct off' MiB/s '>= 0.8' "$ours bw write 65536 20000 --direct off" \
        'UCX tag_bw' "$ucx bw tag_bw 65536 20000"
}

measure_mapped() {
    heading='The safe API and mapped memory, by softverbs bench'
    local ours='one_host bench' ucx='one_host ucx' c='one_host perftest'
    row 'Write latency 8 B' µs '<= 2' "$ours .write_one_way_us" \
        'UCX ucp_put_lat' "$ucx lat ucp_put_lat 8 300000"
    row 'Write bandwidth 64 KiB' MiB/s '>= 0.7' "$ours .write_bytes_per_second/1048576" \
        'UCX ucp_put_bw' "$ucx bw ucp_put_bw 65536 50000"
    row 'Send latency 8 B' µs '<= 1.1' "$ours .send_one_way_us" ib_send_lat "$c lat send 8 100000"
    row 'Send rate 8 B' M/s '>= 0.9' "$ours .sends_per_second/1e6" ib_send_bw "$c rate send 8 1000000"
    row 'Write rate 8 B' M/s '>= 0.9' "$ours .writes_per_second/1e6" ib_write_bw "$c rate write 8 1000000"
}

measure_roce() {
    heading='RoCEv2 on a veth pair'
    local mtu ours
    for mtu in ${mtus//,/ }; do
        ours="veth $mtu perftest"
        row "ib_send_lat 8 B, MTU $mtu" µs '<= 1.5' "$ours lat send 8 20000" 'polled UDP' "veth $mtu ping_pong"
        row "ib_write_bw 64 KiB, MTU $mtu" MiB/s '>= 0.85' "$ours bw write 65536 8000" iperf3 "veth $mtu tcp_stream"
        row "ib_write_bw 64 KiB, MTU $mtu, --fault loss=1%" MiB/s '>= 0.5' \
            "$ours bw write 65536 3000 --fault loss=1%" 'no loss' "$ours bw write 65536 8000"
    done
}

measure_iwarp() {
    heading='iWARP, with CRC, on a veth pair'
    local mtu
    for mtu in ${mtus//,/ }; do
        row "ib_send_lat 8 B, MTU $mtu" µs '<= 1.5' "veth $mtu perftest lat send 8 20000 --transport iwarp" \
            'polled TCP' "veth $mtu ping_pong --tcp"
        row "ib_write_bw 64 KiB, MTU $mtu" MiB/s '>= 0.85' \
            "veth $mtu perftest bw write 65536 8000 --transport iwarp" iperf3 "veth $mtu tcp_stream"
    done
}

measure_guest() {
    heading='Inside the guest (emulated)'
    local title='ib_write_bw 64 KiB' rxe='guest RXE kernel_perftest bw write 65536 200 -d rxe0 -x 1'
    row "$title, default route" MiB/s '>= 5' 'guest RXE perftest bw write 65536 2000' rxe "$rxe"
    # rxe holds the usual port.
    row "$title, --no-shm" MiB/s '>= 2' 'guest RXE perftest bw write 65536 500 --no-shm --udp-port 4792' rxe "$rxe"
    local iwarp='guest SIW perftest bw write 65536 500 --transport iwarp'
    local siw='guest SIW kernel_perftest bw write 65536 500 -d siw0 -R'
    row "$title, iWARP" MiB/s '>= 1' "$iwarp" siw "$siw"
    row "$title, iWARP with no CRC, as siw" MiB/s '>= 1' "$iwarp --mpa-crc off" siw "$siw"
    # This only has to complete.
    rounds=1 row "$title, host to rxe, --fault loss=1%" MiB/s '> 0' \
        'guest RXE from_host perftest_to_rxe bw write 65536 100 --fault loss=1%'
    leave_guest
}

# growth TITLE UNIT CASE SIZE TENTH FIGURE: growth is linear if the cost of each stays the same.
growth() {
    row "$1" "$2" '<= 1.5' "one_host scale $3 $4 $6" "with $5" "one_host scale $3 $5 $6"
}

measure_scale() {
    heading=Scale
    local qps='one_host scale qps 10000' regions='one_host scale regions 100000'
    local processes='one_host scale processes 64' threads='one_host scale threads 2'
    growth '10,000 QPs: time to connect each' µs qps 10000 1000 us_each
    growth '10,000 QPs: growth of memory for each' KiB qps 10000 1000 kib_each
    row '10,000 QPs: memory for each, with its queues' KiB '<= 8' "$qps kib_each"
    row '10,000 QPs: more descriptors than for one' '' '<= 0' "$qps more_descriptors"
    row '10,000 QPs: more threads than for one' '' '<= 0' "$qps more_threads"
    row '10,000 QPs: latency of one' µs '<= 1.2' "$qps crowded_us" alone "$qps alone_us"
    growth '10,000 rdma_cm connections: time for each' µs connections 10000 1000 us_each
    growth '10,000 rdma_cm connections: memory for each' KiB connections 10000 1000 kib_each
    row '10,000 rdma_cm connections: time for all' s '<= 2' 'one_host scale connections 10000 seconds'
    # 20 processes make about a tenth as many pairs.
    growth '64 processes, all to all: time for each pair' µs processes 64 20 us_each
    growth '64 processes: growth of idle memory for each pair' KiB processes 64 20 idle_kib_each
    row '64 processes: memory for each pair, connected' KiB '<= 256' "$processes connected_kib_each"
    row '64 processes: memory for each pair, idle after bulk data' KiB '<= 256' "$processes idle_kib_each"
    growth '100,000 regions: time to register each' µs regions 100000 10000 us_each
    growth '100,000 regions: memory for each' KiB regions 100000 10000 kib_each
    row '100,000 regions: a Write, with its key look-ups' µs '<= 1.2' "$regions crowded_us" \
        'with 64' "$regions alone_us"
    row 'A region of 8 GiB: pages touched by registering' '' '<= 0' 'one_host scale region 8192 pages_touched'
    row 'A region of 8 GiB: time to register' µs '' 'one_host scale region 8192 us' \
        'a tenth' 'one_host scale region 819 us'
    local bytes malloc='one_host scale malloc 10000'
    for bytes in 64 512 65536; do
        row "malloc and free of $bytes B, with no region" ns '<= 1.1' "$malloc unregistered_${bytes}_ns" \
            "glibc's free" "$malloc unregistered_${bytes}_plain_ns"
        row "malloc and free of $bytes B, with 10,000 regions" ns '<= 1.3' "$malloc registered_${bytes}_ns" \
            "glibc's free" "$malloc registered_${bytes}_plain_ns"
    done
    row 'Two threads, Writes of 64 KiB to a sleeping target' MiB/s '>= 1.7' "$threads together_mib_s" \
        'one thread' "$threads alone_mib_s"
    row 'An idle process: use of a core' % '<= 0.1' 'one_host scale idle 1000 cpu_percent'
}

measure_sizes() {
    local bytes plot kind operation test count far veth="veth ${mtus%%,*}"
    for plot in latency bandwidth; do
        for bytes in 8 256 4096 65536 1048576; do
            if [[ $plot == latency ]]; then
                kind=lat operation=send test=tag_lat count=$((50000000 / (bytes + 4096))) far=$((count / 5))
            else
                kind=bw operation=write test=tag_bw count=$((400000000 / (bytes + 2048))) far=$((count / 12))
            fi
            point "$plot" "$bytes" \
                'softverbs, one host' "one_host perftest $kind $operation $bytes $count" \
                'UCX, one host' "one_host ucx $kind $test $bytes $count" \
                'softverbs, veth, RoCEv2' "$veth perftest $kind $operation $bytes $far" \
                'softverbs, veth, iWARP' "$veth perftest $kind $operation $bytes $far --transport iwarp" \
                'UCX, veth, TCP' "$veth ucx $kind $test $bytes $far tcp"
        done
    done
}
