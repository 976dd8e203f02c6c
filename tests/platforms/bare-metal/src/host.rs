//! Arm semihosting: how a program with no operating system talks to its debugger or emulator.

use core::arch::asm;
use core::fmt;

const WRITE_CHARACTER: usize = 0x03;
const EXIT_WITH_STATUS: usize = 0x20;
const APPLICATION_EXIT: usize = 0x2_0026;

fn call<T>(operation: usize, argument: &T) {
    // SAFETY: both operations only read their argument, and change only the first register.
    unsafe {
        #[cfg(target_arch = "arm")]
        asm!("bkpt 0xab", inout("r0") operation => _, in("r1") argument);
        #[cfg(target_arch = "aarch64")]
        asm!("hlt 0xf000", inout("x0") operation => _, in("x1") argument);
    }
}

pub fn exit(status: usize) -> ! {
    loop {
        call(EXIT_WITH_STATUS, &[APPLICATION_EXIT, status]);
    }
}

pub struct Console;

impl fmt::Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(|byte| call(WRITE_CHARACTER, &byte));
        Ok(())
    }
}
