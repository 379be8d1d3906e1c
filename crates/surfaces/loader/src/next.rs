//! Finding the next definition of a function that we interpose.

use core::ffi::{c_char, c_void};
use core::ptr::{null_mut, without_provenance_mut};
use core::sync::atomic::{AtomicPtr, Ordering};

use crate::elf;
use crate::libc::{dlsym, set_errno};

pub const RTLD_NEXT: *mut c_void = without_provenance_mut(usize::MAX);
const ENOSYS: i32 = 38;

/// Every such function but `syscall` takes at most six integers or pointers, which both
/// architectures pass in the same registers whether or not the function is variadic. So one type
/// serves for all.
pub type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize;

extern "C" fn missing() -> isize {
    set_errno(ENOSYS);
    -1
}

/// The next definition of a function, which is found at its first use.
pub struct Next {
    address: AtomicPtr<c_void>,
    /// With a null byte at its end.
    name: &'static str,
}

/// Makes the [`Next`] of the function with this name.
macro_rules! next {
    ($name:ident) => {{
        static NEXT: $crate::next::Next = $crate::next::Next::new(concat!(stringify!($name), "\0"));
        &NEXT
    }};
}
pub(crate) use next;

impl Next {
    pub const fn new(name: &'static str) -> Self {
        Self { address: AtomicPtr::new(null_mut()), name }
    }

    pub fn name(&self) -> *const c_char {
        self.name.as_ptr().cast()
    }

    /// Whether an object that is searched before ours defines the function too.
    pub fn is_defined_earlier(&self) -> bool {
        let mut earlier = elf::objects().take_while(|object| !object.is_ours());
        // SAFETY: the name is a C string.
        earlier.any(|object| unsafe { object.symbol(self.name()) }.is_some())
    }

    #[inline(always)]
    pub fn address(&self) -> *mut c_void {
        let known = self.address.load(Ordering::Relaxed);
        if known.is_null() { self.find() } else { known }
    }

    #[inline(always)]
    pub fn get(&self) -> Function {
        // SAFETY: the address is that of a function, for whose arguments the caller answers.
        unsafe { core::mem::transmute::<*mut c_void, Function>(self.address()) }
    }

    #[cold]
    #[inline(never)]
    fn find(&self) -> *mut c_void {
        let mut later = elf::objects().skip_while(|object| !object.is_ours()).skip(1);
        // SAFETY: the name is a C string.
        let found = unsafe {
            // The C library comes before us only if the program has loaded us itself.
            later
                .find_map(|it| it.function(self.name()))
                .or_else(|| crate::old_libc::stand_in(self.name))
                .unwrap_or_else(|| dlsym(RTLD_NEXT, self.name()))
        };
        let address = if found.is_null() { missing as *mut c_void } else { found };
        self.address.store(address, Ordering::Relaxed);
        address
    }
}
