#!/bin/sh
# Ceph on RDMA: a monitor on node1, and two OSDs that each keep a copy of an object of 8 MiB.
#
#   softverbs cluster --hosts 3 --expect-traffic -- sh ceph.sh
set -eu
work=$(mktemp -d) daemons=
# The monitor comes last, since the others take leave of it.
stop() { set +e; for pid in $daemons; do kill "$pid" && wait "$pid"; done; }
trap 'stop; rm -rf "$work"' EXIT
cd "$work"
fsid=$(cat /proc/sys/kernel/random/uuid)
address=v2:$(getent hosts node1 | cut -d ' ' -f 1):3300

export CEPH_CONF="$work/ceph.conf"
cat >ceph.conf <<CONF
[global]
fsid = $fsid
mon_host = [$address]
public_network = 198.18.1.0/24
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
run_dir = $work
crash_dir = $work
keyring = /dev/null
log_file = $work/\$name.log
err_to_stderr = false
mon_cluster_log_file = $work/cluster.log
mon_data = $work/mon
mon_data_avail_crit = 0
osd_data = $work/osd\$id
osd_objectstore = memstore
osd_pool_default_size = 2

ms_type = async+rdma
ms_async_rdma_device_name = sv0
ms_async_rdma_polling_us = 0
ms_async_rdma_send_buffers = 128
ms_async_rdma_receive_buffers = 2048
ms_async_rdma_receive_queue_len = 256
CONF

monmaptool --create --fsid "$fsid" --addv a "[$address]" monmap >/dev/null
ceph-mon --mkfs -i a --monmap monmap
ceph-mon -f -i a &
daemons=$!
for id in 0 1; do
    uuid=$(cat /proc/sys/kernel/random/uuid)
    ceph osd new "$uuid" $id >/dev/null
    mkdir osd$id
    softverbs on node$((id + 2)) -- ceph-osd -i $id --mkfs --osd-uuid "$uuid"
    softverbs on node$((id + 2)) -- ceph-osd -f -i $id &
    daemons="$! $daemons"
done

ceph osd pool create data 8
head -c 8M /dev/urandom >written
rados -p data put object written
rados -p data get object copy
cmp written copy
echo verified
