.macro routine name
    .globl \name
    .hidden \name
    .type \name, %function
\name:
.endm

.pushsection .text.softverbs_guard, "ax", %progbits
.p2align 6
.cfi_startproc

routine softverbs_guard_copy
2:  cmp x2, 32
    b.lo 3f
    ldp x3, x4, [x1], 16
    ldp x5, x6, [x1], 16
    stp x3, x4, [x0], 16
    stp x5, x6, [x0], 16
    sub x2, x2, 32
    b 2b
3:  cmp x2, 8
    b.lo 4f
    ldr x3, [x1], 8
    str x3, [x0], 8
    sub x2, x2, 8
    b 3b
4:  cbz x2, 5f
    ldrb w3, [x1], 1
    stlrb w3, [x0]
    add x0, x0, 1
    sub x2, x2, 1
    b 4b
5:  mov w0, 1
    ret

// An atomic is ordered with the requests on both sides of it, even a swap that stores nothing.
routine softverbs_guard_add
    dmb ish
2:  ldxr x3, [x0]
    add x4, x3, x1
    stxr w5, x4, [x0]
    cbnz w5, 2b
    dmb ish
    str x3, [x2]
    mov w0, 1
    ret

routine softverbs_guard_swap
    dmb ish
2:  ldxr x4, [x0]
    cmp x4, x1
    b.ne 3f
    stxr w5, x2, [x0]
    cbnz w5, 2b
3:  dmb ish
    str x4, [x3]
    mov w0, 1
    ret

routine softverbs_guard_fault
    mov w0, 0
    ret

.cfi_endproc
.popsection
.purgem routine
