//! What C programs built against older headers cannot reach, and what they cannot observe.

use std::ptr::null_mut;
use std::sync::Once;

use softverbs_sys::*;

use super::*;

fn open() -> *mut ibv_context {
    static SETTINGS: Once = Once::new();
    // SAFETY: only these tests read the environment, and each begins here. The list is ours.
    unsafe {
        SETTINGS.call_once(|| std::env::set_var("SOFTVERBS_PORT", "127.0.0.1"));
        let list = ibv_get_device_list(null_mut());
        let context = ibv_open_device(*list);
        ibv_free_device_list(list);
        context
    }
}

#[test]
fn a_query_writes_exactly_the_callers_size() {
    const GUARD: u8 = 0xa5;
    let context = open();
    let written = |query: &dyn Fn(*mut ibv_port_attr) -> i32| {
        let mut room = [GUARD; 128];
        assert_eq!(query(room.as_mut_ptr().cast()), 0);
        room.iter().rposition(|&byte| byte != GUARD).unwrap() + 1
    };
    // SAFETY: the context is open, and the room is larger than any size given.
    unsafe {
        assert_eq!(written(&|attr| ibv_query_port(context, 1, attr)), 48);
        for size in [52, 56, 80] {
            assert_eq!(written(&|attr| query::query_port(context, 1, attr, size)), size);
        }
        assert_eq!(ibv_close_device(context), 0);
    }
}

#[test]
fn an_allocated_buffer_registers_only_within_itself_and_its_domain() {
    let context = open();
    // SAFETY: each handle is used between its creation and its destruction.
    unsafe {
        let (pd, other) = (ibv_alloc_pd(context), ibv_alloc_pd(context));
        let mut buf = null_mut();
        let start = ibv_alloc_buf(pd, 100, &raw mut buf);
        start.write_bytes(1, 100);
        let register = |pd, offset, len| ibv_reg_buf_mr(pd, buf, start.byte_add(offset), len, 1);
        assert!(register(pd, 10, 91).is_null() && register(other, 0, 1).is_null());
        let mr = register(pd, 10, 90);
        assert_eq!(((*mr).addr, (*mr).length), (start.byte_add(10), 90));
        assert_eq!([ibv_dereg_mr(mr), ibv_dealloc_pd(pd), ibv_dealloc_pd(other)], [0; 3]);
        ibv_free_buf(buf);
        assert_eq!(ibv_close_device(context), 0);
    }
}

#[test]
fn closing_a_device_releases_what_was_left_in_it() {
    let context = open();
    // SAFETY: a closed context's objects stay readable, and calls on them are refused.
    unsafe {
        let channel = ibv_create_comp_channel(context);
        let cq = ibv_create_cq(context, 1, null_mut(), channel, 0);
        let pd = ibv_alloc_pd(context);
        let engine = std::sync::Arc::downgrade(&super::context::context(context).unwrap().engine);
        assert_eq!((*channel).refcnt, 1);

        assert_eq!(ibv_close_device(context), 0);
        assert_eq!(engine.strong_count(), 0);
        assert_eq!([ibv_destroy_cq(cq), ibv_dealloc_pd(pd)], [libc::EBADF; 2]);
    }
}

#[test]
fn a_sysfs_value_loses_its_newline_and_must_fit() {
    let mut text = [1; 6];
    let mut read = |file: &std::ffi::CStr, size| {
        // SAFETY: the names are C strings, and no size is above that of `text`.
        unsafe {
            ibv_read_sysfs_file(
                c"/proc/sys/kernel".as_ptr(),
                file.as_ptr(),
                text.as_mut_ptr(),
                size,
            )
        }
    };
    assert_eq!([read(c"absent", 6), read(c"ostype", 5), read(c"ostype", 6)], [-1, -1, 5]);
    assert_eq!(text.map(|byte| byte as u8), *b"Linux\0");
}
