//! Looking up a symbol in the loaded objects without the dynamic loader.
//!
//! `dlsym` takes the loader's lock, clears the error that `dlerror` has yet to report, and may call
//! `free`. None of that may happen inside a function that we stand in front of.

use core::ffi::{c_char, c_void};
use core::ptr::null;

const DT_HASH: isize = 4;
const DT_STRTAB: isize = 5;
const DT_SYMTAB: isize = 6;
const DT_GNU_HASH: isize = 0x6fff_fef5;
const DT_VERSYM: isize = 0x6fff_fff0;
/// In a symbol's version, marks one that is not the default.
const VERSION_HIDDEN: u16 = 0x8000;
const STT_GNU_IFUNC: u8 = 10;

#[repr(C)]
struct Dynamic {
    tag: isize,
    value: usize,
}

#[repr(C)]
pub struct Symbol {
    name: u32,
    info: u8,
    other: u8,
    /// 0 if the object only imports the symbol.
    section: u16,
    pub value: usize,
    size: usize,
}

/// The public part of `struct link_map`.
#[repr(C)]
pub struct Object {
    base: usize,
    name: *const c_char,
    dynamic: *const Dynamic,
    next: *const Object,
}

/// The start of `struct r_debug`, by which debuggers find the objects.
#[repr(C)]
struct Debug {
    version: i32,
    first: *const Object,
}

unsafe extern "C" {
    static _r_debug: Debug;
    static _DYNAMIC: Dynamic;
}

/// The objects in the order in which they were loaded. Those that came with the program are first,
/// and are never unloaded, so a search that ends in the C library needs no lock.
pub fn objects() -> impl Iterator<Item = &'static Object> {
    // SAFETY: the dynamic loader has built the list before any code of an object runs.
    unsafe { core::iter::successors(_r_debug.first.as_ref(), |object| object.next.as_ref()) }
}

/// Whether two C strings are the same.
///
/// # Safety
///
/// Both must be C strings.
unsafe fn are_equal(mut one: *const c_char, mut other: *const c_char) -> bool {
    // SAFETY: neither pointer passes a null byte.
    unsafe {
        while *one == *other && *one != 0 {
            (one, other) = (one.add(1), other.add(1));
        }
        *one == *other
    }
}

impl Object {
    pub fn is_ours(&self) -> bool {
        self.dynamic == &raw const _DYNAMIC
    }

    /// The table that the dynamic section names by `tag`, or null.
    fn table<T>(&self, tag: isize) -> *const T {
        // SAFETY: a dynamic section ends with the tag 0.
        let entries =
            (0..usize::MAX).map_while(|index| unsafe { self.dynamic.wrapping_add(index).as_ref() });
        match entries.take_while(|it| it.tag != 0).find(|it| it.tag == tag) {
            // The loader adds the object's base to these entries only if the section is writable.
            Some(&Dynamic { value, .. }) if value < self.base => (self.base + value) as *const T,
            Some(&Dynamic { value, .. }) => value as *const T,
            None => null(),
        }
    }

    /// The indices of the symbols among which `name` must be, if the object defines it.
    ///
    /// # Safety
    ///
    /// `name` must be a C string.
    unsafe fn candidates(&self, mut name: *const c_char) -> core::ops::Range<usize> {
        let table = self.table::<u32>(DT_GNU_HASH);
        // SAFETY: the tables have the layouts that the ELF specification and GNU ld give them.
        unsafe {
            if table.is_null() {
                // The older table begins with the numbers of buckets and of symbols.
                return 0..self.table::<[u32; 2]>(DT_HASH).as_ref().map_or(0, |it| it[1] as usize);
            }
            let mut hash = 5381_u32;
            while *name != 0 {
                hash = hash.wrapping_mul(33).wrapping_add(name.cast::<u8>().read().into());
                name = name.add(1);
            }
            let [bucket_count, first_hashed, bloom_words] = table.cast::<[u32; 3]>().read();
            let Some(bucket) = hash.checked_rem(bucket_count) else { return 0..0 };
            let buckets = table.add(4 + 2 * bloom_words as usize);
            let chains = buckets.add(bucket_count as usize).wrapping_sub(first_hashed as usize);
            let start = *buckets.add(bucket as usize) as usize;
            if start == 0 {
                return 0..0;
            }
            // The lowest bit marks the last symbol of a bucket.
            let mut last = start;
            while *chains.wrapping_add(last) & 1 == 0 {
                last += 1;
            }
            start..last + 1
        }
    }

    /// The object's definition of `name`: the default version, or else an older one, which is all
    /// that is left of functions such as `__xstat`.
    ///
    /// # Safety
    ///
    /// `name` must be a C string.
    pub unsafe fn symbol(&self, name: *const c_char) -> Option<&Symbol> {
        let (symbols, names) = (self.table::<Symbol>(DT_SYMTAB), self.table::<c_char>(DT_STRTAB));
        let (versions, mut older) = (self.table::<u16>(DT_VERSYM), None);
        // SAFETY: the hash table gives indices into the symbols and their versions.
        unsafe {
            for index in self.candidates(name) {
                let symbol = &*symbols.add(index);
                if symbol.section != 0 && are_equal(names.add(symbol.name as usize), name) {
                    if versions.is_null() || *versions.add(index) & VERSION_HIDDEN == 0 {
                        return Some(symbol);
                    }
                    older = Some(symbol);
                }
            }
        }
        older
    }

    /// The address of the object's function `name`.
    ///
    /// # Safety
    ///
    /// `name` must be a C string.
    pub unsafe fn function(&self, name: *const c_char) -> Option<*mut c_void> {
        // SAFETY: the caller's promise. An indirect function's address is that of a resolver, and
        // the object has been relocated.
        unsafe {
            let symbol = self.symbol(name)?;
            let address = (self.base + symbol.value) as *mut c_void;
            if symbol.info & 0xf != STT_GNU_IFUNC {
                return Some(address);
            }
            Some(core::mem::transmute::<*mut c_void, extern "C" fn(u64) -> *mut c_void>(address)(0))
        }
    }
}
