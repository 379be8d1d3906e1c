//! Telling the compiler which way to favour.

/// Marks every way that must lead here as rare, so that the others keep their values in registers.
/// `std::hint::cold_path` would mark only the nearest branch.
#[inline(always)]
pub fn rarely() {
    #[cold]
    #[inline(never)]
    extern "C" fn call() {
        std::hint::black_box(());
    }
    call();
}
