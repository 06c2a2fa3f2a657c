/* Embeds the machine code and the tables. Neither holds an address, so nothing is relocated. */

#if defined(__APPLE__)
#define NAME(name) _##name
#define HIDDEN .private_extern
#define READ_ONLY .const
#elif defined(_WIN32)
#define NAME(name) name
#define HIDDEN .globl
#define READ_ONLY .section .rdata, "dr"
#else
#define NAME(name) name
#define HIDDEN .hidden
#define READ_ONLY .section .rodata
    .section .note.GNU-stack, "", %progbits
#endif

    .text
    .p2align 12
    .globl NAME(graphrun_machine_code)
    HIDDEN NAME(graphrun_machine_code)
NAME(graphrun_machine_code):
    .incbin "machine_code.bin"

    READ_ONLY
    .p2align 6
    .globl NAME(graphrun_tables)
    HIDDEN NAME(graphrun_tables)
NAME(graphrun_tables):
    .incbin "tables.bin"
