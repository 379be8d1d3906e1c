//! Copying to and from a peer's mapped memory, in a way that the peer can revoke.
//!
//! A thread may be stopped between checking a key and its store, and go on long after the key has
//! died. So each copy is a restartable sequence that begins by reading a word which the owner can
//! zero. The kernel sends a thread that was interrupted inside one back to its start.

use std::ffi::{CStr, c_void};
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;

use super::WORD;

/// Offsets in the kernel's `struct rseq`.
const CPU_ID: usize = 4;
const SEQUENCE: usize = 8;

/// Arguments: the destination, the source, the word to check, the count, the `rseq_cs` field.
type Routine = unsafe extern "C" fn(*mut u8, *const u8, &AtomicUsize, usize, *mut u8) -> bool;

/// The calling thread's `struct rseq`, with the routines that copy bytes, words and one word.
pub struct RseqCopier {
    area: *mut u8,
    routines: [Routine; 3],
}

fn symbol(name: &CStr) -> *mut c_void {
    // SAFETY: the name is a C string.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
}

/// Where glibc, from 2.35 on, keeps each thread's `struct rseq`, from the thread pointer.
static AREA_OFFSET: LazyLock<Option<isize>> = LazyLock::new(|| {
    let (offset, size) = (symbol(c"__rseq_offset"), symbol(c"__rseq_size"));
    // SAFETY: these are constants of these types, if they exist.
    unsafe { offset.cast::<isize>().as_ref().zip(size.cast::<u32>().as_ref()) }
        .and_then(|(&offset, &size)| (size > 0).then_some(offset))
});

#[cfg(target_arch = "x86_64")]
#[inline]
fn platform() -> Option<(*mut u8, [Routine; 3])> {
    macro_rules! routines {
        ($($name:ident),*) => {[$({
            unsafe extern "C" {
                fn $name(_: *mut u8, _: *const u8, _: &AtomicUsize, _: usize, _: *mut u8) -> bool;
            }
            $name
        }),*]};
    }
    let thread = std::ptr::with_exposed_provenance_mut(softverbs_os::thread_pointer());
    Some((thread, routines!(softverbs_rseq_bytes, softverbs_rseq_words, softverbs_rseq_word)))
}

#[cfg(not(target_arch = "x86_64"))]
fn platform() -> Option<(*mut u8, [Routine; 3])> {
    None
}

impl RseqCopier {
    /// Looks up glibc's symbols now, since that takes the dynamic loader's lock and posting must not.
    pub fn prepare() {
        LazyLock::force(&AREA_OFFSET);
    }

    /// `None` where the kernel or the C library lacks restartable sequences.
    #[inline(always)]
    pub fn for_thread() -> Option<Self> {
        let (thread, routines) = platform()?;
        let area = thread.wrapping_offset((*AREA_OFFSET)?);
        // SAFETY: the area is this thread's, and the kernel changes it only between instructions.
        let is_registered = unsafe { area.add(CPU_ID).cast::<i32>().read_volatile() } >= 0;
        is_registered.then_some(Self { area, routines })
    }

    /// Copies for as long as `valid` is not 0, and returns whether all was copied. As seen from
    /// `remote`, which is one of the two addresses, no word is split and the end comes last.
    ///
    /// # Safety
    /// One range must lie in a peer's arena, and the other be registered or ours.
    #[inline(always)]
    pub unsafe fn copy(
        &self,
        (to, from, len): (*mut u8, *const u8, usize),
        remote: usize,
        valid: &AtomicUsize,
    ) -> bool {
        let head = (remote.wrapping_neg() % WORD).min(len);
        let (words, tail) = ((len - head) / WORD, (len - head) % WORD);
        let [bytes, many_words, one_word] = self.routines;
        if len == WORD && head == 0 {
            // SAFETY: the word is all that there is to copy, and a fault in it is caught.
            return unsafe { one_word(to, from, valid, 1, self.area.add(SEQUENCE)) };
        }
        let mut done = 0;
        let mut step = |routine: Routine, count: usize, unit: usize| {
            let at = done;
            done += count * unit;
            // SAFETY: the steps cover `len` bytes between them, and faults in them are caught.
            count == 0
                || unsafe {
                    let (to, from) = (to.wrapping_add(at), from.wrapping_add(at));
                    routine(to, from, valid, count, self.area.add(SEQUENCE))
                }
        };
        step(bytes, head, 1)
            && step(many_words, words.saturating_sub(1), WORD)
            && step(one_word, words.min(1), WORD)
            && step(bytes, tail.saturating_sub(1), 1)
            && step(bytes, tail.min(1), 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_exact_while_valid_and_nothing_after() {
        let Some(copier) = RseqCopier::for_thread() else {
            return crate::skip::skip("the mapped route needs restartable sequences");
        };
        let data: Vec<u8> = (0..5000).map(|i| (i % 251 + 1) as u8).collect();
        for (len, offset) in (0..40).chain([4999]).flat_map(|len| (0..WORD).map(move |o| (len, o)))
        {
            for valid in [0, 1] {
                let mut memory = vec![0; len + 2 * WORD];
                let to = memory[offset..].as_mut_ptr();
                // SAFETY: both ranges are ours.
                let done =
                    unsafe { copier.copy((to, data.as_ptr(), len), to.addr(), &valid.into()) };
                assert_eq!(done, valid == 1 || len == 0);
                assert_eq!(memory[offset..][..len * valid], data[..len * valid]);
                assert_eq!(memory.iter().filter(|&&byte| byte != 0).count(), len * valid);
            }
        }
        let _ready = crate::guard::handler::prepare_thread();
        let (mut word, nowhere) = ([0; 64], std::ptr::without_provenance(4096));
        // SAFETY: nothing is ever mapped in the second page.
        assert!(!unsafe { copier.copy((word.as_mut_ptr(), nowhere, 64), 0, &1.into()) });
    }
}
