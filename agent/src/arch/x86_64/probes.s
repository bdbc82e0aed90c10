# The fast paths of the probes: a known thread, a known return address and a free slot in the buffer.
#
# Every general register is preserved, since compilers keep values in scratch registers across calls whose callee they
# know. The flags are dead at entries and exits. Registers are spilled into the red zone, which is free at both points
# and which signal handlers do not overwrite.

# Records the entry of a function whose descriptor is in edi, if its `CaptureConfig` has no flag and its entry program is
# empty or only emits registers. Otherwise goes to `slow`, which must follow.
.macro enter_with_registers storage, slow
    xor edi, {HAS_CAPTURE}
    lea eax, [rdi - {FIRST_ENTRY}]
    cmp eax, {CODE_LIMIT} - {FIRST_ENTRY}
    jae \slow
    load_local \storage, {LOCAL_THREAD}, \slow
    test rsi, rsi
    jz \slow
    test spl, 7
    jnz \slow
    mov [rsp + .Lr8], r8
    mov [rsp + .Lr9], r9
    mov eax, [rsp + .Lprobe]
    lea rdx, [rip + {data}]
    mov r8, [rdx + rax * 8 + {CAPTURE_CONFIGS}]
    # The flags are in the low byte, and the number of registers in the high one.
    mov r9, r8
    shr r9, 48
    test r9b, r9b
    jnz .Lfall_back\@
    shr r9d, 8
    jnz .Lfast_path\@
    test r8d, 0xffffff
    jnz .Lfall_back\@
.Lfast_path\@:
    mov rax, r8
    shr rax, 24
    test eax, 0xffffff
    jnz .Lhas_results\@
    find_site plain, .Lfall_back\@
.Lfound\@:
    # As in `record`, the stamp comes first. The records of a handler in between then lose none of their time.
    stamp
    mov rcx, rax
    # One instruction reserves the slots of the values and of the entry, if all lie in the chunk.
    mov rax, [rsi + {CURSOR}]
    movabs rdx, {CURSOR_STEP}
    imul rdx, r9
    add rdx, rax
    jns .Lfall_back\@
    add rdx, [rip + attach_cursor_step]
    cmpxchg [rsi + {CURSOR}], rdx
    jne .Lfall_back\@
    mov esi, eax
    lea rdx, [rip + {data}]
    lea rsi, [rdx + rsi + {SLOTS}]
    and r8d, {PROGRAM_WORDS} - 1
    lea r8, [rdx + r8 * 8 + {PROGRAMS}]
    mov rdx, rsp
    shl rdx, {STACK_SHIFT}
    or rdi, rdx
    or rdx, {VALUE}
    test r9d, r9d
    jz .Lentry\@
.Lvalue\@:
    movzx eax, byte ptr [r8 + 2]
    # The word may be another program's, if the server is changing the capture configuration. Stay in the red zone.
    and eax, {RED_ZONE} / 8 - 1
    neg rax
    mov rax, [rsp + rax * 8]
    mov [rsi], rax
    mov [rsi + 8], rdx
    add rsi, 16
    add r8, 8
    dec r9d
    jnz .Lvalue\@
.Lentry\@:
    mov r8, [rsp + .Lr8]
    mov r9, [rsp + .Lr9]
    prefetchw [rsi + 1024 - 64]
    prefetchw [rsi + 1024]
    mov [rsi], rcx
    mov [rsi + 8], rdi
    through_stub
.Lhas_results\@:
    find_site capture, .Lfall_back\@
    jmp .Lfound\@
.Lfall_back\@:
    mov r8, [rsp + .Lr8]
    mov r9, [rsp + .Lr9]
.endm

.p2align 3
attach_cursor_step: .quad {CURSOR_STEP}

# Records an entry and finds its stub, or goes to one of the labels in `attach_enter`.
.macro record_entry storage
    enter_prologue
    jne .Lenter_check_state_\storage
    mov edi, [rdx + rax * 4 + {DESCRIPTORS}]
    lea eax, [rdi - {FIRST_ENTRY}]
    cmp eax, {CODE_LIMIT} - {FIRST_ENTRY}
    jae .Lenter_flagged_\storage
    load_local \storage, {LOCAL_THREAD}, .Lenter_slow_\storage
    test rsi, rsi
    jz .Lenter_flagged_\storage
    test spl, 7
    jnz .Lenter_slow_\storage
    mov rax, rsp
    shl rax, {STACK_SHIFT}
    or rdi, rax
    find_site plain, .Lno_site_\storage
    record .Lenter_slow_\storage
.endm

.macro probes storage

# Jumped to by a trampoline, with the stack as at the function's entry. The program's rax and the probe's
# number are in their spill slots.
begin attach_enter_\storage
    record_entry \storage
.Lthrough_stub_\storage:
    through_stub

.Lno_site_\storage:
    # A tail call finds a stub there already. Its site is 0, as rcx is.
    lea rdx, [rip + attach_stubs + {STUB_RETURN}]
    mov rax, [rsp]
    sub rax, rdx
    cmp rax, 16 * {MAX_SITES}
    jae .Lenter_slow_\storage
    record .Lenter_slow_\storage
.Lresume_function_\storage:
    unspill
    jmp [rsp + .Lresume]

.Lenter_flagged_\storage:
    count_inline \storage, .Lenter_with_capture_\storage
.Lenter_with_capture_\storage:
    enter_with_registers \storage, .Lenter_slow_\storage
.Lenter_slow_\storage:
    mov edi, [rsp + .Lprobe]
    mov rsi, rsp
    # Captures need a large stack frame. Other calls avoid it, since their stack may be nearly exhausted.
    lea rdx, [rip + {data}]
    test dword ptr [rdx + rdi * 4 + {DESCRIPTORS}], {HAS_CAPTURE}
    jz .Lenter_without_capture_\storage
    # regcall, preserve_none and Swift pass arguments in these registers.
    call_rust {enter_with_capture}, r12, r13, r14, r15
    jmp .Lentered_\storage
.Lenter_without_capture_\storage:
    call_rust {enter}
.Lentered_\storage:
    mov [rsp + .Lstub], rax
    test rax, rax
    jnz .Lthrough_stub_\storage
    jmp .Lresume_function_\storage

.Lenter_check_state_\storage:
    ja .Lenter_slow_\storage
    cmp qword ptr [rip + {data} + {FOLLOWS_FORKS}], 0
    jne .Lenter_slow_\storage
    jmp .Lresume_function_\storage
end attach_enter_\storage

# The same contract, for functions that call nothing and never look above their own frame. The return address
# stays where it is, so all their call sites share this code instead of each running a stub of its own.
begin attach_enter_leaf_\storage
    record_entry \storage
    unspill
    # With the call's word, this keeps the stack's alignment.
    sub rsp, 8
    .cfi_def_cfa_offset 16
    call [rsp + .Lresume + 8]
    add rsp, 8
    .cfi_def_cfa_offset 8
    jmp attach_leave
end attach_enter_leaf_\storage

# The same, for functions that may only be counted. No state of the agent can make it redirect.
begin attach_count_\storage
    enter_prologue
    jae .Lcount_enabled_\storage
    cmp qword ptr [rip + {data} + {FOLLOWS_FORKS}], 0
    je .Lresume_function_\storage
.Lcount_enabled_\storage:
    count_inline \storage, .Lcount_slow_\storage
.Lcount_slow_\storage:
    mov edi, [rsp + .Lprobe]
    call_rust {count}
    jmp .Lresume_function_\storage
end attach_count_\storage

.endm

probes tls
probes keyed

.macro finish_leave storage
    load_local \storage, {LOCAL_THREAD}, .Lleave_slow
    test rsi, rsi
    jz .Lleave_slow
    mov rdi, rsp
    and rdi, -8
    shl rdi, {STACK_SHIFT}
    or rdi, {EXIT}
    xor ecx, ecx
    record .Lleave_slow
    unspill
    ret
.endm

# Jumped to by a stub or after a leaf, with the true return address on top of the stack, where it was at the entry.
begin attach_leave
    cmp dword ptr [rip + {data} + {TRACING_STATE}], {TRACING_ENABLED}
    jb .Lleave_disabled
.Lleave_check_state:
    mov [rsp + .Lrax], rax
    spill
    jne .Lleave_slow
    cmp qword ptr [rip + {data} + {TLS_OFFSET}], 0
    je .Lleave_keyed
    finish_leave tls
.Lleave_keyed:
    finish_leave keyed
.Lleave_slow:
    mov rdi, rsp
    call_rust {leave}
    unspill
    ret
.Lleave_disabled:
    cmp qword ptr [rip + {data} + {FOLLOWS_FORKS}], 0
    jne .Lleave_check_state
    ret
end attach_leave

# The same for a capture site, whose number is in the probe's spill slot.
begin attach_leave_with_capture
    mov [rsp + .Lrax], rax
    spill
    mov rdi, rsp
    mov esi, [rsp + .Lprobe]
    call_rust {leave_with_capture}
    unspill
    ret
end attach_leave_with_capture

# Never run. The loader resolves it, the image's only relocation, with the offset of `attach_local`, which the
# server copies to the settings. With the relocation erased, the image loads where no static thread-local
# storage is available.
    mov rax, [rip + attach_local@GOTTPOFF]
