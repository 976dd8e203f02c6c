use std::thread;

use tickbucket::{AtomicBucket, Bucket, PreparedQuota, Timestamp};

use super::*;

const UNIX: Duration = Duration::from_secs(1_800_000_000);

fn prepared(text: &str) -> PreparedQuota {
    quota(text).prepare().unwrap()
}

fn drain(bucket: &mut Bucket, quota: &PreparedQuota, at: Duration) -> usize {
    (0..1000).filter(|_| bucket.try_acquire(quota, at.into()).is_ok()).count()
}

#[test]
fn a_bucket_is_eight_bytes_and_starts_full_under_any_quota_at_any_time() {
    fn holds<T: Clone + Debug + Send + Sync>() {}
    holds::<(PreparedQuota, Bucket, Timestamp)>();
    assert_eq!(
        (size_of::<Bucket>(), size_of::<AtomicBucket>(), Bucket::default()),
        (8, 8, Bucket::full())
    );
    for at in [Duration::ZERO, UNIX, Duration::MAX] {
        for (text, expected) in [
            ("7/day", 7),
            ("1e12/s burst 9", 9),
            ("1e9/s burst 9", 9),
            ("5/s smooth", 6),
            ("3/h fixed", 3),
            ("9/s leaky queue 4", 1),
            ("0/s", 0),
            ("unlimited", 1000),
        ] {
            assert_eq!(
                drain(&mut Bucket::full(), &prepared(text), at),
                expected,
                "{text} at {at:?}"
            );
        }
    }
    assert!(quota("5/s warmup 1s").prepare().unwrap_err().to_string().contains("warm-up"));
}

#[test]
fn a_century_or_fifty_days_either_way_neither_mints_nor_loses_a_permit() {
    for (text, reach) in [
        ("1e9/s burst 5", YEAR * 100),
        ("999999999/s burst 5", YEAR * 100),
        ("1e12/s burst 5", DAY * 50),
    ] {
        let (quota, mut bucket) = (prepared(text), Bucket::full());
        for steps in 1..=5 {
            assert_eq!(drain(&mut bucket, &quota, reach * steps), 5, "{text}");
            assert_eq!(drain(&mut bucket, &quota, reach * (steps - 1)), 0, "{text}");
        }
    }
}

#[test]
fn converting_keeps_the_permits_short_of_full() {
    let (mut bucket, mut from, now) = (Bucket::full(), prepared("10/s"), UNIX.into());
    bucket.try_acquire_n(&from, 7, now).unwrap();
    for (text, available) in [
        ("300/day", 293),
        ("3/s", 0),
        ("0/s", 0),
        ("20/h fixed", 13),
        ("1e12/s burst 8", 1),
        ("10/s", 3),
        ("unlimited", u64::MAX),
        ("10/s", 10),
    ] {
        let to = prepared(text);
        bucket.convert(&from, &to, now);
        assert_eq!(bucket.available(&to, now), available, "{text}");
        from = to;
    }
}

#[test]
fn the_wrong_quota_and_extreme_arguments_cause_no_panic_and_store_no_more_than_the_burst() {
    let texts = [
        "1e-8/s",
        "1e12/s burst 4e15",
        "3/s smooth",
        "1e12/s leaky queue 4e9",
        "99/36500day fixed",
        "1000/1ns fixed",
        "0/s",
        "unlimited",
    ];
    let (quotas, mut random) =
        (texts.map(|text| (quota(text), prepared(text))), fastrand::Rng::with_seed(1));
    let mut bucket = Bucket::full();
    for _ in 0..50_000 {
        let mut number = || random.u64(..) >> random.u32(..64) ^ [0, u64::MAX][random.usize(..2)];
        let (permits, now, (written, quota)) =
            (number(), Timestamp::from_nanos(number()), &quotas[random.usize(..8)]);
        match random.u32(..4) {
            0 => {
                _ = bucket.try_acquire_n(quota, permits, now).map_err(|denied| denied.retry_after())
            }
            1 => _ = bucket.charge(quota, permits, now),
            2 => bucket.refund(quota, permits, now),
            _ => bucket.convert(&quotas[random.usize(..8)].1, quota, now),
        }
        assert!(bucket.available(quota, now) as f64 <= written.burst());
    }
}

#[test]
fn threads_on_an_atomic_bucket_share_exactly_the_burst() {
    static BUCKET: AtomicBucket = AtomicBucket::full();
    let quota = prepared("100000/day");
    let take = || (0..50_000).filter(|_| BUCKET.try_acquire(&quota, UNIX.into()).is_ok()).count();
    let granted: usize = thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(take)).map(|thread| thread.join().unwrap()).iter().sum()
    });
    assert_eq!(granted, 100_000);
}

#[test]
fn at_a_rate_of_zero_a_bucket_keeps_what_it_has_used() {
    let [open, closed] = ["10/s", "0/s"].map(|text| quota(text).prepare().unwrap());
    let (mut bucket, now) = (Bucket::full(), Timestamp::default());
    bucket.try_acquire_n(&open, 7, now).unwrap();
    bucket.convert(&open, &closed, now);
    bucket.refund(&closed, 1, now);
    assert_eq!(bucket.charge(&closed, 0, now), Ok(()));
    bucket.convert(&closed, &open, now);
    assert_eq!(bucket.available(&open, now), 3);
    let unlimited = Quota::unlimited().prepare().unwrap();
    assert_eq!((bucket.charge(&unlimited, 1, now), bucket.available(&open, now)), (Ok(()), 3));
    assert_eq!(format!("{open:?}"), "PreparedQuota(10/s)");
    assert_eq!(format!("{:?}", AtomicBucket::from(bucket)), format!("AtomicBucket({bucket:?})"));
}

#[test]
fn a_shared_bucket_moves_to_another_quota_as_a_plain_one_does() {
    let (slow, fast, now) = (prepared("3MB/s"), prepared("10MB/s"), UNIX.into());
    let shared = AtomicBucket::full();
    shared.try_acquire_n(&slow, 1500, now).unwrap();
    shared.convert(&slow, &fast, now);
    assert_eq!(shared.available(&fast, now), 10_000_000 - 1500);

    let (closed, small) = (prepared("0/s"), prepared("1000/s"));
    shared.convert(&fast, &closed, now);
    shared.convert(&closed, &small, now);
    assert_eq!(refusal(shared.try_acquire(&small, now)), (Reason::NotYet, Some(ms(501))));
}
