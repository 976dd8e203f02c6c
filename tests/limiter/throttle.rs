use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;

use tickbucket::{Denied, Throttled};

use super::*;

/// Moves at most 7 bytes a call, and fails every third call.
#[derive(Default)]
struct Flaky {
    bytes: std::collections::VecDeque<u8>,
    calls: u32,
}

impl Flaky {
    fn allowance(&mut self, wanted: usize) -> io::Result<usize> {
        self.calls += 1;
        if self.calls.is_multiple_of(3) {
            Err(ErrorKind::Interrupted.into())
        } else {
            Ok(wanted.min(7))
        }
    }
}

impl Write for Flaky {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.allowance(bytes.len())?;
        self.bytes.write(&bytes[..count])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Flaky {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.allowance(buffer.len())?;
        self.bytes.read(&mut buffer[..count])
    }
}

#[test]
fn short_and_failed_calls_are_charged_only_for_what_they_move() {
    let limiter = Arc::new(limiter("1000/day").0);
    let (bytes, mut read) = (Vec::from_iter(0..=255), Vec::new());
    let mut pipe = Throttled::new(Flaky::default(), Arc::clone(&limiter));
    pipe.write_all(&bytes).unwrap();
    pipe.read_to_end(&mut read).unwrap();
    assert_eq!((read, limiter.available()), (bytes, 1000 - 2 * 256));
}

#[test]
fn a_buffer_larger_than_the_burst_is_split_and_keeps_the_rate() {
    let quotas = [
        ("150MB/s burst 65536 initial 0", 15_000_000),
        ("1000/s leaky queue 0", 101),
        ("10000/s smooth", 2000),
    ];
    for (text, length) in quotas {
        let ((reading, read_clock), (writing, write_clock)) = (limiter(text), limiter(text));
        let mut bytes = vec![0; length];
        Throttled::new(io::repeat(1), reading).read_exact(&mut bytes).unwrap();
        Throttled::new(io::sink(), writing).write_all(&bytes).unwrap();
        assert_eq!([read_clock.elapsed(), write_clock.elapsed()], [ms(100); 2], "{text}");
    }
}

#[test]
fn a_quota_that_grants_nothing_is_an_error_that_loses_no_byte() {
    for (text, reason) in [("0/s", Reason::ZeroRate), ("5/s burst 0", Reason::ExceedsBurst)] {
        let limiter = Arc::new(limiter(text).0);
        let mut writer = Throttled::new(Vec::new(), Arc::clone(&limiter));
        let mut reader = Throttled::new(&b"kept"[..], Arc::clone(&limiter));
        assert_eq!((writer.write(b"").unwrap(), reader.read(&mut []).unwrap()), (0, 0));
        for error in [writer.write(b"x").unwrap_err(), reader.read(&mut [0; 4]).unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::QuotaExceeded);
            assert_eq!(error.downcast::<Denied>().unwrap().reason(), reason);
        }
        limiter.set_quota(quota("5/s")).unwrap();
        assert_eq!(
            (io::read_to_string(reader).unwrap().as_str(), writer.get_ref().len()),
            ("kept", 0)
        );
    }
}
