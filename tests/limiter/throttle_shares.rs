use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;

use tickbucket::Throttled;

use super::*;

/// Accepts at most 16 KB a call.
struct Short;

impl Write for Short {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len().min(16_000))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_writer_that_waited_keeps_its_instalment_through_short_writes() {
    let (limiter, clock) = limiter("10MB/s initial 0");
    let (limiter, bytes) = (Arc::new(limiter), vec![0; 1_000_000]);
    let mut writer = Throttled::new(Short, Arc::clone(&limiter));
    assert_eq!(writer.write(&bytes).unwrap(), 16_000);
    // Ninety-nine other threads reserve an instalment each, and this one does not queue behind them.
    (0..99).for_each(|_| _ = delay(&limiter, 1_000_000));
    writer.write_all(&bytes[16_000..]).unwrap();
    assert_eq!(clock.elapsed(), ms(100));
}

#[test]
fn what_was_kept_does_not_pass_a_pause_or_a_rate_of_zero_and_comes_back_on_drop() {
    let (limiter, clock) = limiter("10MB/s initial 0");
    let (limiter, bytes) = (Arc::new(limiter), vec![0; 1_000_000]);
    let mut writer = Throttled::new(Short, Arc::clone(&limiter));
    assert_eq!(writer.write(&bytes).unwrap(), 16_000);
    limiter.pause_for(SECOND).unwrap();
    assert_eq!((writer.write(&bytes[..5]).unwrap(), clock.elapsed()), (5, ms(1100)));
    limiter.set_rate(0.0).unwrap();
    assert_eq!(writer.write(&bytes).unwrap_err().kind(), ErrorKind::QuotaExceeded);
    limiter.set_rate(1e7).unwrap();
    // At the very end of a pause, not even a refund stores a burst.
    clock.advance(ms(500));
    limiter.try_acquire_n(limiter.available()).unwrap();
    drop(writer);
    assert_eq!(limiter.available(), 1_000_000 - 16_000 + 1 - 5);
}

#[test]
fn a_small_buffer_that_waits_behind_a_large_one_makes_their_instalments_equal() {
    let limiter = Arc::new(limiter("10MB/s initial 0").0);
    let (mut small, mut large) = (
        Throttled::new(Vec::new(), Arc::clone(&limiter)),
        Throttled::new(Vec::new(), Arc::clone(&limiter)),
    );
    let _another_thread = limiter.reserve(1_000_000);
    assert_eq!(small.write(&[0; 20_000]).unwrap(), 20_000);
    assert_eq!(large.write(&vec![0; 1_000_000]).unwrap(), 20_000);
}

#[test]
fn a_clock_at_the_end_of_its_range_is_an_error_and_no_spin() {
    let (limiter, clock) = limiter("1G/s leaky queue 2");
    clock.set(Duration::MAX);
    let error = Throttled::new(io::repeat(0), limiter).read_exact(&mut [0; 100]).unwrap_err();
    assert_eq!(error.downcast::<Denied>().unwrap().reason(), Reason::CannotWait);
}
