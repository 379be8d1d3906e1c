.macro routine name
    .globl \name
    .hidden \name
    .type \name, @function
\name:
.endm

.pushsection .text.softverbs_guard, "ax", @progbits
.p2align 6
.cfi_startproc

routine softverbs_guard_copy
    cmp rdx, 32
    jae 6f
1:  sub rdx, 8
    jb 3f
2:  mov rax, [rsi]
    mov [rdi], rax
    add rsi, 8
    add rdi, 8
    sub rdx, 8
    jae 2b
3:  and edx, 7
    jnz 5f
4:  mov eax, 1
    ret
5:  movzx eax, byte ptr [rsi]
    mov [rdi], al
    inc rsi
    inc rdi
    dec edx
    jnz 5b
    jmp 4b
6:  cmp rdx, 512
    jb 7f
    mov rcx, rdx
    shr rcx, 3
    rep movsq
    jmp 3b
7:  movups xmm0, [rsi]
    movups xmm1, [rsi + 16]
    movups [rdi], xmm0
    movups [rdi + 16], xmm1
    add rsi, 32
    add rdi, 32
    sub rdx, 32
    cmp rdx, 32
    jae 7b
    jmp 1b

routine softverbs_guard_add
    lock xadd [rdi], rsi
    mov [rdx], rsi
    mov eax, 1
    ret

routine softverbs_guard_swap
    mov rax, rsi
    lock cmpxchg [rdi], rdx
    mov [rcx], rax
    mov eax, 1
    ret

// A restartable sequence: one instruction, run only while the word at rdx is not 0. A repeated
// instruction that is interrupted leaves its progress in its registers.
.macro restartable name, prepare, commit
routine \name
    \prepare
1:  lea rax, [rip + 5f]
    mov [r8], rax
2:  cmp qword ptr [rdx], 0
    je softverbs_guard_fault
    \commit
3:  mov eax, 1
    ret
    .long 0x53053053 // the signature that glibc registers
4:  jmp 1b
.pushsection .data.rel.ro, "aw"
.p2align 5
5:  .long 0, 0
    .quad 2b, 3b - 2b, 4b
.popsection
.endm

restartable softverbs_rseq_bytes, , "rep movsb"
restartable softverbs_rseq_words, , "rep movsq"
restartable softverbs_rseq_word, "mov rcx, [rsi]", "mov [rdi], rcx"

routine softverbs_guard_fault
    xor eax, eax
    ret

.cfi_endproc
.popsection
.purgem routine
.purgem restartable
