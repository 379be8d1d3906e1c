# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared within scripts/compare
# iscsi-perf against "softverbs target" and against tgt, both on softverbs, over one cached file.

STORAGE_NAME=iqn.2026-01.org.example:disk

# After "veth": the client moves to the server's host, and so to shared memory.
beside_server() {
    on_client=("${on_server[@]:0:4}" taskset -c "${cpus#*,}")
    "$@"
}

# disk_reads softverbs|tgt FIGURE OPTIONS of iscsi-perf... FIGURE is \1 for IOPS and \2 for MiB/s.
disk_reads() (
    local disk=$work/disk run=("$softverbs" run "${device[@]}" --) lun=0 line
    local tgtadm=("${on_server[@]}" tgtadm --lld iser)
    export TGT_IPC_SOCKET=$work/tgt
    [[ -e $disk ]] || { head -c 256M /dev/urandom >"$disk" && sync "$disk"; }
    if [[ $1 == tgt ]]; then
        line=("${run[@]}" tgtd -f --iscsi portal=127.0.0.1:3261 --iser pool_sz_mb=128) lun=1
    else
        line=("$softverbs" target "${device[@]}" --iser "$address" --name "$STORAGE_NAME" "$disk")
    fi
    "${on_server[@]}" "${line[@]}" >"$work/server" 2>&1 &
    # tgtd ignores SIGTERM.
    trap '{ kill -KILL $!; wait $!; } 2>/dev/null || true' EXIT
    until [[ $("${on_server[@]}" ss -Hlntx) =~ :3260[[:space:]] ]] &&
        { [[ $1 != tgt ]] || "${tgtadm[@]}" --op show --mode target &>/dev/null; }; do
        kill -0 $! 2>/dev/null || die "${line[*]} failed: $(<"$work/server")"
        sleep 0.01
    done
    if [[ $1 == tgt ]]; then
        "${tgtadm[@]}" --tid 1 --op new --mode target -T "$STORAGE_NAME"
        "${tgtadm[@]}" --tid 1 --op new --mode logicalunit --lun 1 -b "$disk"
        "${tgtadm[@]}" --tid 1 --op bind --mode target -I ALL
        "${tgtadm[@]}" --tid 1 --op bind --mode target -Q "$STORAGE_NAME"
    fi
    "${on_client[@]}" timeout 20 "${run[@]}" iscsi-perf -i "$STORAGE_NAME" -t 1 -m 32 "${@:3}" \
        "iser://$address/$STORAGE_NAME/$lun" |
        sed -nE "s/.*iops average ([0-9]+) \(([0-9]+) MB.s\) *$/$2/p"
)

measure_storage() {
    heading='iSER, by iscsi-perf with 32 commands queued'
    local absent place title reads veth="veth ${mtus%%,*}"
    [[ $list ]] || absent=$(install_packages tgt libiscsi-bin) || die "please install $absent"
    for place in 'one host' "veth, MTU ${mtus%%,*}"; do
        reads="$veth disk_reads"
        [[ $place == veth* ]] || reads="$veth beside_server disk_reads"
        title="4 KiB random reads, $place"
        row "$title" IOPS '>= 1' "$reads softverbs \\1 -b 8 -r" tgt "$reads tgt \\1 -b 8 -r"
        title="256 KiB sequential reads, $place"
        row "$title" MiB/s '>= 1' "$reads softverbs \\2 -b 512" tgt "$reads tgt \\2 -b 512"
    done
}
