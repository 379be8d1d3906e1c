#!/bin/bash
# Runs in the lab's guest, and calls the function that its arguments name. The guest is slow to
# start programs, so this prefers the shell's own commands.
set -euo pipefail
shopt -s nullglob

LIO=/sys/kernel/config/target
STORE=$LIO/core/fileio_0/disk
BACKING=/var/tmp/backing
SIW_IPV6=2001:db8:1::21
TGT=iqn.2026-01.org.example:tgt

trap 'dmesg | tail -n 12' ERR

# Makes ext4 on the one SCSI disk, and checks that it keeps copies of the file "data".
exercise() {
    local disks=() folder=/var/tmp/mount name
    until disks=(/sys/block/sd*/dev); ((${#disks[@]})); do sleep 0.1; done
    name=${disks[0]%/dev}
    local disk=/dev/${name##*/}
    until (: <"$disk") 2>/dev/null; do sleep 0.1; done
    mkfs.ext4 -qF -E lazy_journal_init=1 "$disk"
    mkdir -p $folder
    mount -t ext4 "$disk" $folder
    cp data $folder/cached
    dd if=data of=$folder/direct bs=512k oflag=direct,dsync status=none
    for name in {1..20}; do echo "$name" >"$folder/$name"; done
    umount $folder
    mount -t ext4 -o ro "$disk" $folder
    cmp data $folder/cached
    cmp data $folder/direct
    for name in {1..20}; do [[ $(<"$folder/$name") == "$name" ]]; done
    umount $folder
    echo verified
}

# iser PORTAL
iser() {
    modprobe -a ib_iser sd_mod ext4
    mkdir -p /run/lock
    echo InitiatorName=iqn.2026-01.org.example:guest >/etc/iscsi/initiatorname.iscsi
    echo iscsid.startup = /bin/true >/etc/iscsi/iscsid.conf
    rm -rf /etc/iscsi/{nodes,send_targets}
    setsid iscsid --foreground & # it signals its whole group when it ends
    trap 'kill $!; wait' EXIT
    until [[ $(</proc/net/unix) == *@ISCSIADM* ]]; do sleep 0.1; done
    iscsiadm -m discovery -t sendtargets -I iser -p "$1" --login
    exercise
    iscsiadm -m node --logout
}

remove_srp() {
    local port
    for port in /sys/class/srp_remote_ports/*; do echo 1 >"$port/delete"; done
    rmmod ib_srp
}

# srp DEVICE TARGET [MODULE PARAMETERS...]
srp() {
    modprobe -a sd_mod ext4
    modprobe ib_srp "${@:3}"
    trap remove_srp EXIT
    echo "$2" >"/sys/class/infiniband_srp/srp-$1-1/add_target"
    exercise
}

# srp_paths DEVICE TARGET... adds every path, and prints the identifier of each disk.
srp_paths() {
    local line disks=()
    modprobe -a sd_mod ib_srp
    trap remove_srp EXIT
    for line in "${@:2}"; do echo "$line" >"/sys/class/infiniband_srp/srp-$1-1/add_target"; done
    until disks=(/sys/block/sd*/device/wwid); ((${#disks[@]} == $# - 1)); do sleep 0.1; done
    cat "${disks[@]}"
}

# Unregistered memory takes a descriptor for each piece, and only two of those fit in a command.
srp_indirect() {
    srp "$@" never_register=Y cmd_sg_entries=2 indirect_sg_entries=128 allow_ext_sg=Y
}

# test_cu_with_tgt ADDRESS TEST runs a sound test of libiscsi's against tgt by iSER, and then TEST by
# TCP and by iSER. Each report begins with a line "== URL".
test_cu_with_tgt() {
    export TGT_IPC_SOCKET=/var/tmp/tgt.socket
    truncate -s 8M $BACKING
    trap 'kill -KILL $!; wait; rm $BACKING' EXIT
    start_tgt
    test_cu SCSI.TestUnitReady "iser://$1/$TGT.iser/1"
    test_cu "$2" "iscsi://127.0.0.1:3261/$TGT.iscsi/1"
    test_cu "$2" "iser://$1/$TGT.iser/1"
}

start_tgt() {
    local id=0 driver
    tgtd -f --iscsi portal=127.0.0.1:3261 --iser pool_sz_mb=128 &>/dev/null &
    until tgtadm --lld iser --op show --mode target &>/dev/null; do sleep 0.1; done
    for driver in iscsi iser; do
        local admin=(tgtadm --lld "$driver" --tid $((++id)))
        "${admin[@]}" --op new --mode target -T "$TGT.$driver"
        "${admin[@]}" --op new --mode logicalunit --lun 1 -b $BACKING
        "${admin[@]}" --op bind --mode target -I ALL
        "${admin[@]}" --op bind --mode target -Q $TGT
    done
}

# libiscsi expects zeros from malloc, which this setting gives it.
test_cu() {
    echo "== $2"
    MALLOC_PERTURB_=255 iscsi-test-cu -i $TGT -d -n -t "$1" "$2" 2>&1 || echo "status $?"
}

# serve GROUP: makes a portal group whose LUN 0 is a new file.
serve() {
    mkdir -p $STORE "$1/lun/lun_0"
    echo "fd_dev_name=$BACKING,fd_dev_size=4194304" >$STORE/control
    echo 1 >$STORE/enable
    ln -s $STORE "$1/lun/lun_0/disk"
}

# isert and srpt take DEVICE ADDRESS PORT, and print the URL.
isert() {
    local name=iqn.2026-01.org.example:kernel
    local group=$LIO/iscsi/$name/tpgt_1
    modprobe -a ib_isert target_core_file
    serve $group
    echo 0 >$group/attrib/authentication
    echo 1 >$group/attrib/generate_node_acls
    echo 0 >$group/attrib/demo_mode_write_protect
    echo No >$group/param/InitialR2T
    # A portal listens for TCP too, which must happen elsewhere, because siw needs the same port.
    unshare --net mkdir "$group/np/$2:$3"
    echo 1 >"$group/np/$2:$3/iser"
    echo 1 >$group/enable
    echo "iser://$2:$3/$name/0"
}

srpt() {
    local group initiator host=$2
    group=$LIO/srpt/$(<"/sys/class/infiniband/$1/ports/1/gids/0")/tpgt_1
    group=${group//:/}
    group=${group/srpt\//srpt/0x}
    initiator=$group/acls/0x11111111111111111111111111111111
    modprobe -a ib_srpt target_core_file
    serve "$group"
    mkdir -p "$initiator/lun_0"
    ln -s "$group/lun/lun_0" "$initiator/lun_0/disk"
    echo "$3" >$LIO/srpt/discovery_auth/rdma_cm_port
    echo 1 >"$group/enable"
    if [[ $1 == siw* ]]; then
        # ib_srpt listens on IPv6's wildcard, and on iWARP Linux refuses IPv4 there.
        ip address add $SIW_IPV6/64 dev eth1 nodad
        host=[$SIW_IPV6]
    fi
    echo "srp://$host:$3/$(</sys/module/ib_srpt/parameters/srpt_service_guid)/0"
}

# remove_target FILE also checks that the disk began with the file.
remove_target() {
    local path
    ip address flush dev eth1 to $SIW_IPV6
    for path in "$LIO"/srpt/discovery_auth/rdma_cm_port "$LIO"/*/*/tpgt_1/enable; do
        [[ ! -e $path ]] || echo 0 >"$path"
    done
    rm "$LIO"/*/*/tpgt_1/{acls/*/lun_0,lun/lun_0}/disk
    rmdir "$LIO"/*/*/tpgt_1/{acls/*/lun_0,acls/*,np/*,lun/lun_0,} "$LIO"/{iscsi/iqn.*,srpt/0x*} $STORE
    cmp -n "$(stat -c %s "$1")" "$1" $BACKING
    rm $BACKING
}

"$@"
