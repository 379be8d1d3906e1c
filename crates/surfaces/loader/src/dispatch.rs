//! Jumping to a function that may have yet to be found, with all of the caller's arguments.

/// Jumps to the function in the slot at `r11`. If that is empty, it jumps to what the resolver
/// returns for the slot, the key at `r10` and the call's first argument.
#[cfg(target_arch = "x86_64")]
macro_rules! dispatch {
    ($resolver:path) => {
        core::arch::naked_asm!(
            ".cfi_startproc",
            "cmp qword ptr [r11], 0",
            "je 2f",
            "jmp qword ptr [r11]",
            "2:",
            // Every argument register, with `rax`, which variadic functions read.
            ".irp register, rdi, rsi, rdx, rcx, r8, r9, rax",
            "push \\register",
            ".cfi_adjust_cfa_offset 8",
            ".endr",
            "sub rsp, 128",
            ".cfi_adjust_cfa_offset 128",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
            "movups [rsp + 16 * \\n], xmm\\n",
            ".endr",
            "mov rdx, rdi",
            "mov rdi, r11",
            "mov rsi, r10",
            "call {bind}",
            "mov r11, rax",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
            "movups xmm\\n, [rsp + 16 * \\n]",
            ".endr",
            "add rsp, 128",
            ".cfi_adjust_cfa_offset -128",
            ".irp register, rax, r9, r8, rcx, rdx, rsi, rdi",
            "pop \\register",
            ".cfi_adjust_cfa_offset -8",
            ".endr",
            "jmp r11",
            ".cfi_endproc",
            bind = sym $resolver,
        )
    };
}

/// Likewise, with the slot at `x9` and the key at `x10`.
#[cfg(target_arch = "aarch64")]
macro_rules! dispatch {
    ($resolver:path) => {
        core::arch::naked_asm!(
            ".cfi_startproc",
            "ldar x16, [x9]",
            "cbz x16, 2f",
            "br x16",
            "2:",
            "stp x29, x30, [sp, -224]!",
            ".cfi_def_cfa_offset 224",
            ".cfi_offset x29, -224",
            ".cfi_offset x30, -216",
            "mov x29, sp",
            // Every argument register, with `x8`, which points to a result returned in memory.
            "stp x0, x1, [sp, 16]",
            "stp x2, x3, [sp, 32]",
            "stp x4, x5, [sp, 48]",
            "stp x6, x7, [sp, 64]",
            "str x8, [sp, 80]",
            "stp q0, q1, [sp, 96]",
            "stp q2, q3, [sp, 128]",
            "stp q4, q5, [sp, 160]",
            "stp q6, q7, [sp, 192]",
            "mov x2, x0",
            "mov x0, x9",
            "mov x1, x10",
            "bl {bind}",
            "mov x16, x0",
            "ldp x0, x1, [sp, 16]",
            "ldp x2, x3, [sp, 32]",
            "ldp x4, x5, [sp, 48]",
            "ldp x6, x7, [sp, 64]",
            "ldr x8, [sp, 80]",
            "ldp q0, q1, [sp, 96]",
            "ldp q2, q3, [sp, 128]",
            "ldp q4, q5, [sp, 160]",
            "ldp q6, q7, [sp, 192]",
            "ldp x29, x30, [sp], 224",
            ".cfi_def_cfa_offset 0",
            ".cfi_restore x29",
            ".cfi_restore x30",
            "br x16",
            ".cfi_endproc",
            bind = sym $resolver,
        )
    };
}
