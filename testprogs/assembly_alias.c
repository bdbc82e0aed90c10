// An assembly function with two names, for each of which the assembler writes debug information.
// build: gcc -g -DASSEMBLY -x assembler-with-cpp -c -o alias.o $SRC && gcc -O2 -g -o $OUT $SRC alias.o
#ifdef ASSEMBLY
    .text
    .globl first_name, second_name
    .type first_name, @function
    .type second_name, @function
first_name:
second_name:
    .cfi_startproc
    lea 1(%rdi), %rax
    add $1, %rax
    ret
    .cfi_endproc
    .size first_name, . - first_name
    .size second_name, . - second_name
    .section .note.GNU-stack, "", @progbits
#else
long second_name(long value);

int main(void) { return second_name(1) != 3; }
#endif
