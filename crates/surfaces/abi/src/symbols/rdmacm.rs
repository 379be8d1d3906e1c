// The names of librdmacm up to rdma-core 65. The headings are explained in mod.rs.
symbols! {
    "RDMACM_1.0" {
        implemented:
            rdma_create_event_channel rdma_destroy_event_channel rdma_get_devices rdma_free_devices
            rdma_create_id rdma_destroy_id rdma_migrate_id rdma_set_option rdma_bind_addr
            rdma_resolve_addr rdma_resolve_route rdma_get_src_port rdma_get_dst_port
            rdma_create_qp rdma_create_qp_ex rdma_destroy_qp rdma_create_srq rdma_create_srq_ex
            rdma_destroy_srq rdma_connect rdma_listen rdma_accept rdma_reject rdma_notify
            rdma_disconnect rdma_get_cm_event rdma_ack_cm_event rdma_event_str rdma_getaddrinfo
            rdma_freeaddrinfo rdma_create_ep rdma_destroy_ep rdma_get_request
            rdma_join_multicast rdma_leave_multicast;
        implemented:
            rsocket rbind rlisten raccept rconnect rshutdown rclose rrecv rrecvfrom rrecvmsg rsend
            rsendto rsendmsg rread rreadv rwrite rwritev rpoll rselect rgetpeername rgetsockname
            rsetsockopt rgetsockopt rfcntl riomap riounmap riowrite;
    }
    "RDMACM_1.1" { implemented: rdma_join_multicast_ex; }
    "RDMACM_1.2" { implemented: rdma_establish rdma_init_qp_attr; }
    "RDMACM_1.3" { implemented: rdma_get_remote_ece rdma_reject_ece rdma_set_local_ece; }
    "RDMACM_1.4" {
        implemented: rdma_query_addrinfo rdma_resolve_addrinfo rdma_write_cm_event;
    }
    "RDMACM_1.5" { implemented: repoll_create repoll_ctl repoll_wait; }
}
