/* Regions, marks and counters for `attach --markers`. Copy this file into your project: it is under the MIT
 * licence, and needs no other header and no library. Each use compiles to one nop and a note in the ELF file.
 *
 *     ATTACH_REGION("parse");              until the end of the enclosing block (C++, or C with gcc)
 *     ATTACH_BEGIN("load"); ... ATTACH_END("load");
 *     ATTACH_MARK("cache miss");
 *     ATTACH_MARK_VALUE("request", id);    with an integer or a pointer
 *     ATTACH_COUNTER("queue length", n);   an integer that is drawn over time
 *
 * A name is one string literal, without any of % { | }. Values are computed whether or not they are traced.
 * With ATTACH_DISABLE defined, or for another platform, the macros do nothing else.
 */
#ifndef ATTACH_H
#define ATTACH_H

#if defined(__x86_64__) && defined(__linux__) && defined(__LP64__) && defined(__GNUC__) && !defined(ATTACH_DISABLE)

/* A five-byte nop, which a jump can replace in one write, and its note in the format of SystemTap. The "?" drops
 * the note with its function, where the linker keeps only one of several copies. */
#define ATTACH_SITE_(provider, name, operands)                                                      \
    ".p2align 6,,4\n"                                                                               \
    "990: .byte 0x0f, 0x1f, 0x44, 0x00, 0x00\n"                                                     \
    ".pushsection .note.stapsdt, \"?\", \"note\"\n"                                                 \
    ".balign 4\n"                                                                                   \
    ".4byte 8, 992f - 991f, 3\n"                                                                    \
    ".asciz \"stapsdt\"\n"                                                                          \
    "991: .8byte 990b, 0, 0\n"                                                                      \
    ".asciz \"" provider "\"\n"                                                                     \
    ".asciz " #name "\n"                                                                            \
    ".asciz \"" operands "\"\n"                                                                     \
    "992: .balign 4\n"                                                                              \
    ".popsection\n"

/* The clobber keeps the compiler from moving work across the edge of a region. */
#define ATTACH_BEGIN(name) __asm__ __volatile__(ATTACH_SITE_("attach_region", name, "") : : : "memory")
#define ATTACH_END(name) __asm__ __volatile__(ATTACH_SITE_("attach_region_end", name, "") : : : "memory")
#define ATTACH_MARK(name) __asm__ __volatile__(ATTACH_SITE_("attach_mark", name, "") : :)

/* A fixed register is spelled the same in either syntax of the assembler. */
#define ATTACH_VALUE_(provider, name, value)                                                        \
    __asm__ __volatile__(ATTACH_SITE_(provider, name, "-8@%%rax") : : "a"((long)(value)))
#define ATTACH_MARK_VALUE(name, value) ATTACH_VALUE_("attach_mark", name, value)
#define ATTACH_COUNTER(name, value) ATTACH_VALUE_("attach_counter", name, value)

#define ATTACH_REGION(name) ATTACH_NUMBERED_(name, __COUNTER__)
#define ATTACH_NUMBERED_(name, number) ATTACH_SCOPE_(name, number)
#ifdef __cplusplus
#define ATTACH_SCOPE_(name, number)                                                                 \
    struct attach_region_##number {                                                                 \
        __attribute__((always_inline)) ~attach_region_##number() { ATTACH_END(name); }              \
    } attach_guard_##number;                                                                        \
    ATTACH_BEGIN(name)
#elif !defined(__clang__)
/* The nested function's address is never taken, so the stack need not be executable. */
#define ATTACH_SCOPE_(name, number)                                                                 \
    __extension__ __inline__ __attribute__((always_inline)) void attach_end_##number(char *guard) { \
        (void)guard;                                                                                \
        ATTACH_END(name);                                                                           \
    }                                                                                               \
    char attach_guard_##number __attribute__((cleanup(attach_end_##number), unused)) = 0;           \
    ATTACH_BEGIN(name)
#else
#define ATTACH_SCOPE_(name, number) _Static_assert(0, "in C with clang, use ATTACH_BEGIN and ATTACH_END")
#endif

#else

#define ATTACH_REGION(name) ((void)0)
#define ATTACH_BEGIN(name) ((void)0)
#define ATTACH_END(name) ((void)0)
#define ATTACH_MARK(name) ((void)0)
#define ATTACH_MARK_VALUE(name, value) ((void)(value))
#define ATTACH_COUNTER(name, value) ((void)(value))

#endif
#endif
