// The trap flag raises SIGTRAP after each instruction, which puts a signal handler at every point of a probe.
#include "hazard.h"

// Calls the function, with the flag set from just before the call until just after it.
__asm__(ASM_BEGIN(call_stepped) "mov %rdi,%rax; mov %rsi,%rdi\n"
                                "pushf\n.cfi_adjust_cfa_offset 8\npushf\n.cfi_adjust_cfa_offset 8\n"
                                "orw $0x100,(%rsp); popf\n.cfi_adjust_cfa_offset -8\n"
                                "call *%rax; popf\n.cfi_adjust_cfa_offset -8\nret" ASM_END(call_stepped));
long call_stepped(long (*function)(long), long argument);
