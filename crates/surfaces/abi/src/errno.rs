//! Error numbers, and the reasons that `--explain` prints for them.
//!
//! An [`Errno`] is a bare number. The code that makes one stores its reason in a thread-local
//! variable, and the panic barrier that returns the number to C prints that reason.

use std::cell::Cell;
use std::ffi::c_int;
use std::fmt::Display;

use softverbs_engine::verbs::PostError;
use softverbs_engine::{self as engine, cm, explain};

/// A value for `errno`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub c_int);

pub(crate) type Result<T> = std::result::Result<T, Errno>;

pub(crate) const INVALID: Errno = Errno(libc::EINVAL);
pub(crate) const UNSUPPORTED: Errno = Errno(libc::EOPNOTSUPP);
pub(crate) const FAULT: Errno = Errno(libc::EFAULT);
pub(crate) const WOULD_BLOCK: Errno = Errno(libc::EAGAIN);

impl Errno {
    /// The calling thread's `errno`.
    pub(crate) fn last() -> Self {
        std::io::Error::last_os_error().into()
    }

    pub(crate) fn set(self) {
        // SAFETY: the C library gives each thread an `errno` that lives as long as the thread.
        unsafe { *libc::__errno_location() = self.0 };
    }
}

impl From<std::io::Error> for Errno {
    fn from(error: std::io::Error) -> Self {
        Self(error.raw_os_error().unwrap_or(libc::EIO))
    }
}

impl From<rustix::io::Errno> for Errno {
    fn from(errno: rustix::io::Errno) -> Self {
        Self(errno.raw_os_error())
    }
}

impl From<engine::Error> for Errno {
    #[cold]
    fn from(error: engine::Error) -> Self {
        if let engine::Error::Settings(_) = error {
            engine::explain::enable_from_env();
        }
        Self(error.errno()).advised(&error, error.fix())
    }
}

impl From<PostError> for Errno {
    fn from(error: PostError) -> Self {
        engine::Error::from(error).into()
    }
}

impl From<cm::Error> for Errno {
    fn from(error: cm::Error) -> Self {
        use cm::Error;
        let errno = Self(match &error {
            Error::AddressInUse(_) => libc::EADDRINUSE,
            Error::WildcardInUse(_) | Error::NoPort | Error::ForeignAddress(_) => {
                libc::EADDRNOTAVAIL
            }
            Error::NoDevice(_) => libc::ENODEV,
            Error::AlreadyEstablished => libc::EISCONN,
            Error::PortSpace(_) => libc::EOPNOTSUPP,
            Error::Device(error) => error.errno(),
            Error::System(error) => error.raw_os_error().unwrap_or(libc::EIO),
            _ => libc::EINVAL,
        });
        errno.advised(&error, error.fix())
    }
}

/// Turns the negative result of a failed system call into its `errno`.
pub(crate) fn checked<T: Default + PartialOrd>(result: T) -> Result<T> {
    if result < T::default() { Err(Errno::last()) } else { Ok(result) }
}

struct Reason {
    errno: Errno,
    text: String,
    fix: Option<&'static str>,
    /// The program is asking what the device can do, so this is an answer and no failure.
    is_probe: bool,
}

thread_local!(static REASON: Cell<Option<Reason>> = const { Cell::new(None) });

fn take() -> Option<Reason> {
    REASON.try_with(Cell::take).ok().flatten()
}

#[cold]
pub(crate) fn invalid(reason: impl Display) -> Errno {
    INVALID.because(reason)
}

/// Fails with `EINVAL`, for `reason`, unless the condition holds.
pub(crate) fn require(condition: bool, reason: &str) -> Result<()> {
    if condition { Ok(()) } else { Err(invalid(reason)) }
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
            let reason = Reason { errno: self, text: reason.to_string(), fix, is_probe: false };
            let _ = REASON.try_with(|slot| slot.set(Some(reason)));
        }
        self
    }

    /// Keeps `--explain` silent about it.
    #[cold]
    pub(crate) fn for_probe(self) -> Self {
        let reason = Reason { errno: self, text: String::new(), fix: None, is_probe: true };
        let _ = REASON.try_with(|slot| slot.set(explain::is_explaining().then_some(reason)));
        self
    }

    /// Puts `prefix` before the reason.
    #[cold]
    pub(crate) fn about(self, prefix: impl Display) -> Self {
        let reason = explain::is_explaining().then(take).flatten().filter(|it| it.errno == self);
        reason.map_or(self, |it| self.advised(format_args!("{prefix}{}", it.text), it.fix))
    }

    /// Prints why a call fails with this error. `body` is the type name of the call's closure.
    #[cold]
    pub(crate) fn report(self, body: &str) {
        if !explain::is_explaining() {
            return;
        }
        let (call, reason) = (call_of(body), take().filter(|reason| reason.errno == self));
        // These mean "try later" or "there is none", which are ordinary answers.
        let answers = [libc::EAGAIN, libc::EINTR, libc::EINPROGRESS, libc::EALREADY, libc::ENODATA];
        // Programs look for files that only some adapters have.
        let is_probe = ["redirect_path", "ibv_read_sysfs_file"].contains(&call.as_str())
            || reason.as_ref().is_some_and(|reason| reason.is_probe);
        // This is how a program learns the length of a management message.
        let is_answer = answers.contains(&self.0) || (&*call, self.0) == ("receive", libc::ENOSPC);
        if !is_probe && (reason.is_some() || !is_answer) {
            let (text, fix) = reason.map(|reason| (reason.text, reason.fix)).unzip();
            explain::failed_call(&call, &name_and_text(self.0), text.as_deref(), fix.flatten());
        }
    }
}

/// As in "EINVAL (Invalid argument)".
fn name_and_text(errno: c_int) -> String {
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
pub(crate) fn c_struct_name<C>() -> &'static str {
    structure_in(std::any::type_name::<C>())
}

fn structure_in(path: &str) -> &str {
    path.rsplit("::").next().unwrap_or(path).trim_end_matches("_ex")
}

/// Finds the C function's name in the type name of its closure, so that no export has to pass its
/// own name. If a shared helper wraps the closure, the export's is the first in the type name.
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
