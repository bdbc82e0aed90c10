# The macros that the probes share.

# `spill::REGISTER_SLOTS` depends on these offsets, and on those of `call_rust`.
.set .Lrax, {SPILL_RAX}
.set .Lprobe, {SPILL_PROBE}
.set .Lresume, -32
.set .Lrcx, -40
.set .Lrdx, -48
.set .Lrsi, -56
.set .Lrdi, -64
.set .Lstub, -72
.set .Lspilled_bytes, 72
.set .Lr8, -88
.set .Lr9, -96

.set attach_data, {data}

.section .tbss, "awT", @nobits
.balign {LOCAL_BYTES}
attach_local: .zero {LOCAL_BYTES}

.section .string_buffer.attach, "axR", @progbits

.macro begin name
    .p2align 6
    .type \name, @function
\name:
    .cfi_startproc
.endm

.macro end name
    .cfi_endproc
    .size \name, . - \name
.endm

.macro spill
    mov [rsp + .Lrcx], rcx
    mov [rsp + .Lrdx], rdx
    mov [rsp + .Lrsi], rsi
    mov [rsp + .Lrdi], rdi
.endm

# The prologue of an entry probe. Leaves the probe number in eax, the address of the agent's data in rdx, and the flags
# from comparing the tracing state with `Enabled`.
.macro enter_prologue
    spill
    mov eax, [rsp + .Lprobe]
    lea rdx, [rip + {data}]
    mov rcx, [rdx + rax * 8 + {RESUMES}]
    mov [rsp + .Lresume], rcx
    cmp dword ptr [rdx + {TRACING_STATE}], {TRACING_ENABLED}
.endm

.macro unspill
    mov rax, [rsp + .Lrax]
    mov rcx, [rsp + .Lrcx]
    mov rdx, [rsp + .Lrdx]
    mov rsi, [rsp + .Lrsi]
    mov rdi, [rsp + .Lrdi]
.endm

# Loads a word of the `ThreadLocal` whose key is in rcx into rsi, or goes to `miss`. Overwrites rdx.
.macro load_keyed field, miss
    mov edx, ecx
    and edx, {KEYED_LOCALS} - 1
    imul edx, edx, {LOCAL_BYTES}
    lea rsi, [rip + {data} + {KEYED}]
    cmp [rsi + rdx + {LOCAL_KEY}], rcx
    jne \miss
    mov rsi, [rsi + rdx + \field]
.endm

# The one sequence that depends on the kind of target: loads a word of the thread's `ThreadLocal` into rsi, or goes
# to `miss`. Overwrites rcx and rdx.
.macro load_local storage, field, miss
.ifc \storage, tls
    mov rsi, [rip + {data} + {TLS_OFFSET}]
    mov rsi, fs:[rsi + \field]
.else
    mov rsi, [rip + {data} + {THREAD_ID_OFFSET}]
    mov ecx, fs:[rsi]
    load_keyed \field, \miss
.endif
.endm

# Loads the site of the return address into ecx and saves its stub's address, or goes to `miss` with ecx zero. This is
# `call_sites::search` without insertion. Overwrites rax and rdx.
.macro find_site kind, miss
    mov rax, [rsp]
    shr rax, {HASH_FOLD_SHIFT}
    xor eax, [rsp]
    sub eax, 4 * {COLLISION_STRIDE}
.Lsearch\@:
    add eax, 4 * {COLLISION_STRIDE}
    lea rdx, [rip + {data}]
.ifc \kind, plain
    and eax, 4 * {SITE_INDEX_ENTRIES} - 4
    mov ecx, [rdx + rax + {SITE_INDEX}]
.else
    and eax, 8 * ({MAX_SITES} - {PLAIN_SITES}) - 4
    mov ecx, [rdx + rax + {CAPTURE_INDEX}]
.endif
    test ecx, ecx
    jz \miss
.ifnc \kind, plain
    mov edx, [rdx + rcx * 4 + {CAPTURE_PROBES} - 4 * {PLAIN_SITES}]
    cmp edx, [rsp + .Lprobe]
    jne .Lsearch\@
    lea rdx, [rip + {data}]
.endif
    mov rdx, [rdx + rcx * 8 + {SITES}]
    cmp rdx, [rsp]
    jne .Lsearch\@
    mov eax, ecx
    shl eax, 4
    lea rdx, [rip + attach_stubs]
    add rax, rdx
    mov [rsp + .Lstub], rax
.endm

# Loads the time and the site in rcx into rax. Overwrites rdx.
.macro stamp
    rdtsc
    shl rdx, 32 + {SITE_BITS}
    shl rax, {SITE_BITS}
    or rdx, rcx
    or rax, rdx
.endm

# Stamps and stores a record for the thread in rsi, with the tag in rdi and the site in rcx, or goes to `full`.
# The slot is reserved by one instruction, so a signal handler's probes get other slots. Overwrites rax, rdx
# and rsi.
.macro record full
    stamp
    movabs rdx, {CURSOR_STEP}
    xadd [rsi + {CURSOR}], rdx
    test rdx, rdx
    jns \full
    mov edx, edx
    lea rsi, [rip + {data} + {SLOTS}]
    mov [rsi + rdx], rax
    mov [rsi + rdx + 8], rdi
    # The collector owns this cache line, and a miss would take as long as many calls.
    prefetchw [rsi + rdx + 1024]
.endm

# Leaves an entry probe by jumping to the saved stub.
.macro through_stub
    unspill
    # The stub's call puts its own return address in this slot.
    add rsp, 8
    .cfi_def_cfa_offset 0
    jmp [rsp + .Lstub - 8]
    .cfi_def_cfa_offset 8
.endm

# Calls Rust below the spills, with its arguments in rdi and rsi already. Returns in rax. `more_registers` are only
# saved for Rust to read.
.macro call_rust function, more_registers:vararg
    mov [rsp - .Lspilled_bytes - 8], rbp
    .cfi_offset rbp, -.Lspilled_bytes - 16
    lea rbp, [rsp - .Lspilled_bytes - 8]
    .cfi_def_cfa rbp, .Lspilled_bytes + 16
    mov rsp, rbp
    push r8
    push r9
    push r10
    push r11
.ifnb \more_registers
.irp register, \more_registers
    push \register
.endr
.endif
    and rsp, -16
    call \function
    mov r8, [rbp - 8]
    mov r9, [rbp - 16]
    mov r10, [rbp - 24]
    mov r11, [rbp - 32]
    lea rsp, [rbp + .Lspilled_bytes + 8]
    .cfi_def_cfa rsp, 8
    mov rbp, [rsp - .Lspilled_bytes - 8]
    .cfi_restore rbp
.endm

# The trampoline's inline count, for targets whose trampolines cannot find the thread. Goes to `miss` if it does not
# apply.
.macro count_inline storage, miss
    mov eax, [rsp + .Lprobe]
    lea rdx, [rip + {data}]
    mov rax, [rdx + rax * 8 + {INLINE_COUNTS}]
    load_local \storage, {LOCAL_COUNTERS}, \miss
    add rax, rsi
    jnc \miss
    inc qword ptr [rax]
    unspill
    jmp [rsp + .Lresume]
.endm
