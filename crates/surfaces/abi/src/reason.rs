//! Why a call failed, for `--explain`.
//!
//! An [`Errno`] stays a bare number. Whoever makes one leaves its reason with the thread, and the
//! barrier that returns it to C prints that.

use std::cell::Cell;
use std::ffi::c_int;
use std::fmt::Display;

use softverbs_engine::explain;

use crate::export::{Errno, INVALID, UNSUPPORTED};

struct Reason {
    errno: Errno,
    text: String,
    fix: Option<&'static str>,
}

thread_local!(static REASON: Cell<Option<Reason>> = const { Cell::new(None) });

fn take() -> Option<Reason> {
    REASON.try_with(Cell::take).ok().flatten()
}

#[cold]
pub(crate) fn invalid(reason: impl Display) -> Errno {
    INVALID.because(reason)
}

#[cold]
pub(crate) fn unsupported(reason: impl Display) -> Errno {
    UNSUPPORTED.because(reason)
}

#[cold]
pub(crate) fn null() -> Errno {
    invalid("a pointer that the call needs is null")
}

impl Errno {
    #[cold]
    pub(crate) fn because(self, reason: impl Display) -> Self {
        self.advised(reason, None)
    }

    #[cold]
    pub(crate) fn advised(self, reason: impl Display, fix: Option<&'static str>) -> Self {
        if explain::is_explaining() {
            let reason = Reason { errno: self, text: reason.to_string(), fix };
            let _ = REASON.try_with(|slot| slot.set(Some(reason)));
        }
        self
    }

    /// Puts `prefix` before the reason.
    #[cold]
    pub(crate) fn about(self, prefix: impl Display) -> Self {
        let reason = explain::is_explaining().then(take).flatten().filter(|it| it.errno == self);
        reason.map_or(self, |it| self.advised(format_args!("{prefix}{}", it.text), it.fix))
    }

    /// Explains that the call whose body has the type `body` returns this.
    #[cold]
    pub(crate) fn report(self, body: &str) {
        if !explain::is_explaining() {
            return;
        }
        let (call, reason) = (call_of(body), take().filter(|reason| reason.errno == self));
        // These say "later" or "none", and are no failures.
        let answers = [libc::EAGAIN, libc::EINTR, libc::EINPROGRESS, libc::EALREADY, libc::ENODATA];
        // Programs look for files that only some adapters have.
        let is_look = ["redirect_path", "ibv_read_sysfs_file"].contains(&call.as_str());
        if !is_look && (reason.is_some() || !answers.contains(&self.0)) {
            let (text, fix) = reason.map(|reason| (reason.text, reason.fix)).unzip();
            explain::failed_call(&call, &words(self.0), text.as_deref(), fix.flatten());
        }
    }
}

/// As in "EINVAL (Invalid argument)".
fn words(errno: c_int) -> String {
    macro_rules! name {
        ($($name:ident)*) => {
            match errno {
                $(libc::$name => stringify!($name).into(),)*
                _ => format!("error {errno}"),
            }
        };
    }
    let name: String = name!(
        EPERM ENOENT EIO EBADF EAGAIN ENOMEM EACCES EFAULT EBUSY EEXIST ENODEV EINVAL EMFILE EPIPE
        ERANGE ENOSYS EPROTO EOVERFLOW EMSGSIZE EOPNOTSUPP EAFNOSUPPORT EADDRINUSE EADDRNOTAVAIL
        ENETUNREACH ECONNRESET EISCONN ENOTCONN ETIMEDOUT ECONNREFUSED EHOSTUNREACH
    );
    let text = std::io::Error::from_raw_os_error(errno).to_string();
    format!("{name} ({})", text.split(" (os error").next().unwrap_or_default())
}

/// The C structure that the type `C` stands for.
pub(crate) fn structure<C>() -> &'static str {
    structure_in(std::any::type_name::<C>())
}

fn structure_in(path: &str) -> &str {
    path.rsplit("::").next().unwrap_or(path).trim_end_matches("_ex")
}

/// The name of a closure's type has the function that it is written in, which spares every export
/// from naming itself. In that of a shared helper, the export's closure is the first.
fn call_of(body: &str) -> String {
    let path = body.split("::{{closure}}").next().unwrap_or(body);
    if let Some((_, arguments)) =
        path.split_once('<').filter(|(name, _)| name.contains("::destroy"))
    {
        let object = structure_in(arguments.split(',').next().unwrap_or_default());
        let verb = match object {
            "ibv_pd" | "ibv_mw" | "ibv_td" => "dealloc",
            "ibv_mr" => "dereg",
            "ibv_xrcd" => "close",
            "ibv_dm" => "free",
            _ => "destroy",
        };
        return object.replacen('_', &format!("_{verb}_"), 1);
    }
    let name = path.rsplit("::").next().unwrap_or(path).trim_end_matches("_iova2");
    // The functions in a context's tables, and those that several exports share, lack the prefix.
    let prefixes = [("::verbs::", "ibv_"), ("::rdmacm::", "rdma_")].into_iter();
    let mut lacking =
        prefixes.filter(|(module, prefix)| path.contains(module) && !name.contains(prefix));
    format!("{}{name}", lacking.next().unwrap_or_default().1)
}

#[cfg(test)]
mod tests {
    use std::any::type_name_of_val;

    use super::*;

    #[test]
    fn a_closure_names_its_call_even_through_a_helper() {
        fn helper(call: impl Fn()) -> String {
            call_of(type_name_of_val(&|| call()))
        }
        fn rdma_connect() -> [String; 2] {
            [call_of(type_name_of_val(&|| ())), helper(|| ())]
        }
        assert_eq!(rdma_connect(), ["rdma_connect"; 2]);
    }

    #[test]
    fn shared_bodies_get_the_name_of_their_export() {
        let names = [
            ("a::rdmacm::connect::reject::{{closure}}", "rdma_reject"),
            ("a::verbs::qp::create_qp_ex::{{closure}}", "ibv_create_qp_ex"),
            ("a::verbs::context::destroy_as<b::ibv_mr, a::MrState>::{{closure}}", "ibv_dereg_mr"),
            ("a::verbs::context::destroy<b::ibv_cq_ex, a::CqState>::{{closure}}", "ibv_destroy_cq"),
        ];
        for (body, call) in names {
            assert_eq!(call_of(body), call);
        }
    }
}
