//! Asynchronous events.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::Arc;

use softverbs_engine::AsyncEvent;
use softverbs_sys::*;

use super::context::context;
use super::objects::{Srq, cq, qp};
use super::open_device::OpenDevice;
use super::uobject::{Id, UObjectTable};
use crate::export::{Attempt, blocking, input, keeping_errno, output, quietly};

pub(crate) unsafe extern "C-unwind" fn ibv_get_async_event(
    pointer: *mut ibv_context,
    event: *mut ibv_async_event,
) -> c_int {
    // This keeps the device open while the thread waits. It is thread-local so that cancelling
    // the thread drops it.
    thread_local!(static AWAITED: Cell<Option<Arc<OpenDevice>>> = const { Cell::new(None) });
    let status = blocking(|| {
        // SAFETY: the caller passes a context.
        let context = unsafe { context(pointer) }?;
        while let Some(next) = context.engine.events().try_get() {
            if let Some(translated) = translate(&context.table, next) {
                // SAFETY: the caller passes room for an event.
                return unsafe { output(event, translated) }.map(|()| Attempt::Done);
            }
        }
        let fd = context.device.async_fd();
        let _ = AWAITED.try_with(|it| it.set(Some(context.device).filter(|it| it.is_on_demand())));
        Ok(Attempt::Wait(fd))
    });
    keeping_errno(|| _ = AWAITED.try_with(Cell::take));
    status
}

fn translate(table: &UObjectTable, event: AsyncEvent) -> Option<ibv_async_event> {
    const ACKNOWLEDGE: &str = "ibv_ack_async_event";
    let mut translated = ibv_async_event::default();
    let element = &mut translated.element;
    let mut at_port = |port: u8, event_type| {
        element.port_num = port.into();
        event_type
    };
    translated.event_type = match event {
        AsyncEvent::Qp { tag, event } => {
            element.qp = table.deliver(tag as Id, ACKNOWLEDGE)?;
            event as u32
        }
        AsyncEvent::CqOverrun { tag } => {
            element.cq = table.deliver(tag as Id, ACKNOWLEDGE)?;
            IBV_EVENT_CQ_ERR
        }
        AsyncEvent::SrqLimitReached { tag } => {
            element.srq = table.deliver(tag as Id, ACKNOWLEDGE)?;
            IBV_EVENT_SRQ_LIMIT_REACHED
        }
        AsyncEvent::PortActive { port } => at_port(port, IBV_EVENT_PORT_ACTIVE),
        AsyncEvent::PortError { port } => at_port(port, IBV_EVENT_PORT_ERR),
        AsyncEvent::SpeedChange { port } => at_port(port, IBV_EVENT_DEVICE_SPEED_CHANGE),
        AsyncEvent::DeviceFatal => IBV_EVENT_DEVICE_FATAL,
        AsyncEvent::GidChange { port } => at_port(port, IBV_EVENT_GID_CHANGE),
        AsyncEvent::LidChange { port } => at_port(port, IBV_EVENT_LID_CHANGE),
    };
    Some(translated)
}

pub(crate) unsafe extern "C" fn ibv_ack_async_event(event: *mut ibv_async_event) {
    quietly(|| {
        // SAFETY: the event's type says which object it names, and that object cannot be
        // destroyed before this acknowledgement.
        let uobj = unsafe {
            let ibv_async_event { element, event_type } = input(event)?;
            match *event_type {
                IBV_EVENT_CQ_ERR => &cq(element.cq)?.uobj,
                IBV_EVENT_SRQ_ERR | IBV_EVENT_SRQ_LIMIT_REACHED => &Srq::get(element.srq)?.uobj,
                IBV_EVENT_QP_FATAL..=IBV_EVENT_PATH_MIG_ERR | IBV_EVENT_QP_LAST_WQE_REACHED => {
                    &qp(element.qp)?.uobj
                }
                _ => return Ok(()),
            }
        };
        uobj.acknowledge(1);
        Ok(())
    });
}
