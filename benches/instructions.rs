//! The instructions that each path of a check takes, as callgrind counts them. It needs valgrind.
//!
//! `cargo bench --features keyed --bench instructions` fails if a path has grown past its limit.
//! Add `--profile lto` for the other build.
//! The limits are for x86-64, and leave a few instructions for another compiler's choices.

mod support;

use std::hint::black_box;
use std::num::NonZeroU32;
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, fs};

use tickbucket::{
    AtomicBucket, Bucket, Clock, DefaultClock, PreparedQuota, RateLimiter, Timestamp,
};

const CALLS: u64 = 100_000;
const ONE_PATH: &str = "--one-path";
const ORDINARY: &str = "1000/s burst 4e9";

/// A path's name, the most instructions that it may take in the plain build and with LTO, and how to
/// run it.
type Path = (&'static str, Option<[u64; 2]>, fn());

const PATHS: &[Path] = &[
    ("leased grant", Some([19, 19]), || check("1e9/s", true)),
    ("ordinary grant", Some([77, 74]), || check(ORDINARY, true)),
    ("ordinary grant, over a permit a tick", Some([83, 80]), || {
        check("1e10/s burst 4e9 slack 0s", true)
    }),
    ("refusal", Some([73, 70]), || check("1/h", false)),
    ("refusal and retry_after", Some([148, 140]), || {
        let limiter = drained("1/h");
        count(true, || {
            black_box(
                black_box(&limiter).try_acquire().err().and_then(|denied| denied.retry_after()),
            )
            .is_some()
        });
    }),
    ("refusal under a warm-up", Some([175, 168]), || check("1/h warmup 1h", false)),
    ("refusal at rate zero", Some([96, 92]), || check("0/s", false)),
    ("handle", Some([14, 14]), || through_a_handle("1e12/s", 1)),
    ("handle, 1,500 permits", Some([21, 21]), || through_a_handle("10GB/s burst 4e15", 1500)),
    ("Bucket, time supplied", Some([39, 39]), || {
        let (quota, mut bucket) = (prepared(), Bucket::full());
        count(true, || {
            black_box(&mut bucket)
                .try_acquire(black_box(&quota), black_box(Timestamp::default()))
                .is_ok()
        });
    }),
    ("AtomicBucket and DefaultClock", Some([63, 58]), || {
        let (quota, bucket, clock) = (prepared(), AtomicBucket::full(), DefaultClock::new());
        count(true, || {
            black_box(&bucket).try_acquire(black_box(&quota), black_box(&clock).now()).is_ok()
        });
    }),
    #[cfg(feature = "keyed")]
    ("an IpAddr's grant", Some([335, 325]), || {
        keys::one_quota(ORDINARY, std::hash::RandomState::new(), true)
    }),
    #[cfg(feature = "keyed")]
    ("a flooding IpAddr's refusal", Some([155, 150]), || {
        keys::one_quota("1/h", std::hash::RandomState::new(), false)
    }),
    #[cfg(feature = "keyed")]
    ("an IpAddr's grant, with foldhash", Some([220, 210]), || {
        keys::one_quota(ORDINARY, foldhash::fast::RandomState::default(), true);
    }),
    #[cfg(feature = "keyed")]
    ("an IpAddr's grant under a plan of two", Some([450, 430]), || {
        keys::plan("1000/s burst 4e9; 1G/day fixed", true)
    }),
    #[cfg(feature = "keyed")]
    ("an IpAddr's grant under a plan of three", Some([700, 680]), || {
        keys::plan("1000/s burst 4e9; 1G/h; 1G/day fixed", true)
    }),
    #[cfg(feature = "keyed")]
    ("a flooding IpAddr's refusal under a plan of two", Some([265, 245]), || {
        keys::plan("1/h; 1G/day fixed", false)
    }),
    #[cfg(feature = "keyed")]
    ("governor's grant to an IpAddr", None, keys::governor),
    ("empty loop", None, || count(true, || black_box(true))),
    ("governor's grant", None, || governor(Duration::from_millis(1), u32::MAX)),
    ("governor's refusal", None, || governor(Duration::from_secs(3600), 1)),
];

fn prepared() -> PreparedQuota {
    ORDINARY.parse::<tickbucket::Quota>().unwrap().prepare().unwrap()
}

/// A limiter that has been asked once, which drains those that are meant to refuse.
fn drained(quota: &str) -> RateLimiter {
    let limiter = RateLimiter::new(quota.parse().unwrap());
    _ = limiter.try_acquire();
    limiter
}

fn check(quota: &str, grants: bool) {
    let limiter = drained(quota);
    count(grants, || black_box(&limiter).try_acquire().is_ok());
}

fn through_a_handle(quota: &str, permits: u64) {
    let limiter = drained(quota);
    let mut local = limiter.local();
    count(true, || black_box(&mut local).try_acquire_n(permits).is_ok());
}

fn governor(interval: Duration, burst: u32) {
    let quota = governor::Quota::with_period(interval)
        .unwrap()
        .allow_burst(NonZeroU32::new(burst).unwrap());
    let limiter = governor::RateLimiter::direct(quota);
    _ = limiter.check();
    count(burst > 1, || black_box(&limiter).check().is_ok());
}

#[cfg(feature = "keyed")]
mod keys {
    use std::hash::BuildHasher;
    use std::net::{IpAddr, Ipv4Addr};

    use tickbucket::{KeyedLimiter, Plan, PlanLimiter};

    use super::*;

    const CLIENT: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));

    pub fn one_quota(quota: &str, hasher: impl BuildHasher, grants: bool) {
        let limiter = KeyedLimiter::new(quota.parse().unwrap()).unwrap().with_hasher(hasher);
        _ = limiter.try_acquire(&CLIENT);
        count(grants, || black_box(&limiter).try_acquire(black_box(&CLIENT)).is_ok());
    }

    pub fn plan(plan: &str, grants: bool) {
        let (limiter, plan) = (PlanLimiter::new(), plan.parse::<Plan>().unwrap());
        _ = limiter.try_acquire(&CLIENT, &plan);
        count(grants, || black_box(&limiter).try_acquire(black_box(&CLIENT), &plan).is_ok());
    }

    pub fn governor() {
        let quota = governor::Quota::per_second(NonZeroU32::new(1000).unwrap());
        let limiter = governor::RateLimiter::keyed(quota.allow_burst(NonZeroU32::MAX));
        count(true, || black_box(&limiter).check_key(black_box(&CLIENT)).is_ok());
    }
}

fn count(expected: bool, call: impl FnMut() -> bool) {
    assert_eq!(
        counted_calls(call),
        if expected { CALLS } else { 0 },
        "it is not the path that it is named for"
    );
}

/// Callgrind counts only inside this function.
#[inline(never)]
fn counted_calls(mut call: impl FnMut() -> bool) -> u64 {
    (0..black_box(CALLS)).map(|_| u64::from(call())).sum()
}

fn instructions(index: usize) -> u64 {
    let file = format!("{}/callgrind.{index}", env!("CARGO_TARGET_TMPDIR"));
    let status = Command::new("valgrind")
        .args([
            "--quiet",
            "--tool=callgrind",
            "--toggle-collect=*counted_calls*",
            &format!("--callgrind-out-file={file}"),
        ])
        .arg(env::current_exe().unwrap())
        .args([ONE_PATH, &index.to_string()])
        .status()
        .expect("running valgrind, which must be installed");
    assert!(status.success());
    let profile = fs::read_to_string(file).unwrap();
    let total: u64 =
        profile.lines().find_map(|line| line.strip_prefix("totals: ")).unwrap().parse().unwrap();
    assert!(total >= CALLS, "callgrind did not find the loop");
    (total + CALLS / 2) / CALLS
}

fn main() -> ExitCode {
    if let Some(index) = env::args().skip_while(|argument| argument != ONE_PATH).nth(1) {
        assert!(DefaultClock::new().uses_tsc(), "the counts are for the CPU's counter");
        PATHS[index.parse::<usize>().unwrap()].2();
        return ExitCode::SUCCESS;
    }
    println!("| Path, with the loop around it | Instructions | Limit |\n|---|--:|--:|");
    let mut outcome = ExitCode::SUCCESS;
    for (index, (name, limits, _)) in PATHS.iter().copied().enumerate() {
        let instructions = instructions(index);
        let limit = limits.map(|[plain, lto]| if support::is_lto_build() { lto } else { plain });
        let has_grown =
            cfg!(target_arch = "x86_64") && limit.is_some_and(|limit| instructions > limit);
        let limit = limit.map(|limit| limit.to_string()).unwrap_or_default();
        println!("| {name} | {instructions} | {limit} |{}", if has_grown { " OVER" } else { "" });
        if has_grown {
            outcome = ExitCode::FAILURE;
        }
    }
    outcome
}
