//! Bare buckets with no operating system. There is no allocator, so this would not link if the
//! library needed one. Inputs go through `black_box`, so that the target does the arithmetic.

#![no_std]
#![no_main]

mod host;

use core::error::Error;
use core::fmt::{self, Write};
use core::hint::black_box;
use core::panic::PanicInfo;
use core::time::Duration;

use tickbucket::{Bucket, PreparedQuota, Quota, QuotaError, Reason, Timestamp};

const SECOND: Duration = Duration::from_secs(1);
/// A Unix time on a whole second, which is far beyond 32 bits of nanoseconds.
const START: Duration = Duration::from_secs(1_800_000_000);

// A Cortex-M starts with its floating-point unit off.
#[cfg(target_arch = "arm")]
core::arch::global_asm!(
    ".global reset",
    ".thumb_func",
    "reset: ldr r0, =0xe000ed88",
    "ldr r1, =0x00f00000",
    "str r1, [r0]",
    "dsb",
    "isb",
    "bl _start",
);

#[unsafe(no_mangle)]
extern "C" fn _start() -> ! {
    each_constructor_gives_its_rate();
    a_bucket_refuses_refunds_charges_and_converts();
    errors_keep_their_whole_messages();
    // Not `target_has_atomic`, which would only repeat the library's own condition.
    #[cfg(target_arch = "aarch64")]
    an_atomic_bucket_can_be_a_static();
    let _never_fails = writeln!(host::Console, "ok");
    host::exit(0)
}

#[panic_handler]
fn panic(panic: &PanicInfo<'_>) -> ! {
    let _never_fails = writeln!(host::Console, "{panic}");
    host::exit(1)
}

fn at(millis: u64) -> Timestamp {
    black_box(Timestamp::from(START + Duration::from_millis(millis)))
}

fn prepare(quota: Quota) -> PreparedQuota {
    black_box(quota).prepare().unwrap()
}

/// What a caller gets who takes all that it can each millisecond, up to but not at two seconds.
fn greedy(quota: Quota) -> u64 {
    let quota = prepare(quota);
    let (mut bucket, mut granted) = (quota.bucket(at(0)), 0);
    for millis in 0..2000 {
        while bucket.try_acquire(&quota, at(millis)).is_ok() {
            granted += 1;
        }
    }
    granted
}

fn each_constructor_gives_its_rate() {
    let (ten, rate) = black_box((10, 10.0));
    assert_eq!(greedy(Quota::per_second(10)), 29);
    assert_eq!(greedy(Quota::per_minute(600).with_burst(5).with_initial(2)), 21);
    assert_eq!(greedy(Quota::new(ten, SECOND).unwrap()), 29);
    assert_eq!(greedy(Quota::from_rate(rate).unwrap().with_burst(1)), 20);
    assert_eq!(greedy(Quota::at_most(ten, 2 * SECOND, 3).unwrap()), 10);
    assert_eq!(greedy(Quota::fixed_window(ten, SECOND).unwrap()), 20);
    assert_eq!(greedy(Quota::smooth(rate).unwrap()), 20);
    assert_eq!(greedy(Quota::leaky(rate, 5).unwrap()), 20);
}

fn a_bucket_refuses_refunds_charges_and_converts() {
    let (quota, mut bucket) = (prepare(Quota::per_second(10)), Bucket::full());
    assert_eq!(size_of_val(&bucket), 8);
    bucket.try_acquire_n(&quota, 10, at(0)).unwrap();
    let denied = bucket.try_acquire(&quota, at(40)).unwrap_err();
    assert_eq!(denied.retry_after(), Some(Duration::from_millis(60)));
    let denied = bucket.try_acquire_n(&quota, 11, at(40)).unwrap_err();
    assert_eq!(denied.reason(), Reason::ExceedsBurst);
    assert!(!Buffer::of(&denied).as_str().is_empty());

    bucket.refund(&quota, 3, at(100));
    assert_eq!(bucket.available(&quota, at(100)), 4);
    bucket.charge(&quota, 14, at(100)).unwrap();
    assert_eq!(bucket.available(&quota, at(1300)), 2);
    let larger = prepare(Quota::per_second(100));
    bucket.convert(&quota, &larger, at(1300));
    assert_eq!(bucket.available(&larger, at(1300)), 92);
}

fn errors_keep_their_whole_messages() {
    let message = |error: Option<QuotaError>| Buffer::of(&error.unwrap());
    assert_eq!(
        message(Quota::from_rate(black_box(-1.0)).err()).as_str(),
        "rate -1.0 is out of range: it must be 0, or from 1e-8 to 1e12 permits a second",
    );
    assert_eq!(
        message(Quota::warming_up(black_box(10.0), SECOND).unwrap().prepare().err()).as_str(),
        "a bare bucket holds one time, and a warm-up needs a count too: use a RateLimiter",
    );
    // The longest message, with every digit that its numbers can have.
    let period = Duration::new(3_155_759_999, 999_999_999);
    let longest = message(Quota::warming_up(black_box(999_999_999_999.999_9), period).err());
    assert!(longest.as_str().ends_with("(2^29 permits)"), "{}", longest.as_str());
}

#[cfg(target_arch = "aarch64")]
fn an_atomic_bucket_can_be_a_static() {
    static BUCKET: tickbucket::AtomicBucket = tickbucket::AtomicBucket::full();
    let quota = prepare(Quota::per_second(10));
    assert_eq!((0..20).filter(|_| BUCKET.try_acquire(&quota, at(0)).is_ok()).count(), 10);
    assert_eq!(BUCKET.available(&quota, at(500)), 5);
}

struct Buffer {
    bytes: [u8; 256],
    length: usize,
}

impl Buffer {
    fn of(error: &dyn Error) -> Self {
        let mut buffer = Self { bytes: [0; 256], length: 0 };
        write!(buffer, "{error}").unwrap();
        buffer
    }

    fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.length]).unwrap()
    }
}

impl Write for Buffer {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.bytes[self.length..][..text.len()].copy_from_slice(text.as_bytes());
        self.length += text.len();
        Ok(())
    }
}
