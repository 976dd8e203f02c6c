/* Arm's MPS2 AN386 board: code at zero, and RAM at 0x20000000. */
ENTRY(reset)
SECTIONS {
  .vectors 0 : { LONG(0x20010000) LONG(reset | 1) }
  .text 0x400 : { *(.text*) *(.rodata*) }
  .data 0x20000000 : { *(.data*) *(.bss*) }
  /DISCARD/ : { *(.ARM.exidx*) }
}
ASSERT(SIZEOF(.data) == 0, "nothing sets up static variables")
