//! Real threads on the real clocks. Each test asserts only what holds however slowly it runs.
//! `SOAK_SECONDS=60` makes the soak longer.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};
use std::{env, thread};

use tickbucket::{Clock, DefaultClock, Quota, RateLimiter, SystemClock};

/// What the default clock may be off by.
const CLOCK_ERROR: f64 = 100e-6;

fn blocking_is_never_early(clock: impl Clock) {
    let limiter = RateLimiter::with_clock(Quota::per_second(1000).with_burst(1), clock);
    let start = Instant::now();
    for _ in 0..=100 {
        let called = Instant::now();
        assert!(limiter.acquire().unwrap() <= called.elapsed());
    }
    assert!(start.elapsed().as_secs_f64() >= 0.1 * (1.0 - CLOCK_ERROR));
}

#[test]
fn a_blocking_call_is_never_early_on_either_clock() {
    blocking_is_never_early(DefaultClock::new());
    blocking_is_never_early(SystemClock::new());
}

/// A child inherits the locks that other tests hold, so the fork is made in a process of its own.
#[cfg(all(unix, feature = "async"))]
#[test]
fn a_forked_child_and_its_own_child_can_wait() {
    use std::process::{Command, exit};

    use fork::Fork;
    use futures_executor::block_on;
    use futures_util::FutureExt;

    const ALONE: &str = "TICKBUCKET_TEST_ALONE";
    if env::var_os(ALONE).is_none() {
        let mut alone = Command::new(env::current_exe().unwrap());
        let output = alone.arg("a_forked_child").env(ALONE, "1").output().unwrap();
        return assert!(output.status.success(), "{output:?}");
    }
    let limiter = RateLimiter::new(Quota::per_second(20).with_burst(1).with_initial(0));
    for _generation in 0..2 {
        // One wait is under way at the fork, and the other starts after it.
        let mut inherited = Box::pin(limiter.acquire_async(1));
        let early_answer = (&mut inherited).now_or_never();
        if let Fork::Parent(child) = fork::fork().unwrap() {
            exit((fork::waitpid(child).unwrap() != 0).into());
        }
        thread::spawn(|| {
            thread::sleep(Duration::from_secs(30));
            exit(1);
        });
        let answers = [
            early_answer.unwrap_or_else(|| block_on(inherited)),
            block_on(limiter.acquire_async(1)),
        ];
        if answers.iter().any(Result::is_err) {
            exit(1);
        }
    }
    exit(0);
}

/// Some grants, all made between two instants.
struct Stretch {
    start: Instant,
    end: Instant,
    permits: u64,
}

/// Asserts rule 1 for every window, counting the stretches that lie wholly inside it.
fn assert_within_bound(stretches: &mut [Stretch], burst: f64, per_second: f64) {
    stretches.sort_by_key(|stretch| stretch.end);
    for from in stretches.iter().map(|stretch| stretch.start) {
        let mut total = 0;
        let later = &stretches[stretches.partition_point(|stretch| stretch.end < from)..];
        for stretch in later.iter().filter(|stretch| stretch.start >= from) {
            total += stretch.permits;
            let most =
                burst + per_second * (1.0 + CLOCK_ERROR) * (stretch.end - from).as_secs_f64();
            assert!(
                total as f64 <= most,
                "{total} in {:?}, where {most} are allowed",
                stretch.end - from
            );
        }
    }
}

/// Changes between quotas of one burst mint nothing, so the bound of the fastest holds throughout.
fn soak(quotas: &[&str], request: u64, span: Duration) {
    let quotas: Vec<Quota> = quotas.iter().map(|text| text.parse().unwrap()).collect();
    let (limiter, done, rests) =
        (RateLimiter::new(quotas[0]), AtomicBool::new(false), AtomicUsize::new(0));
    let work = |index: usize| {
        let (mut local, mut stretches, mut rested) = (limiter.local(), Vec::new(), 0);
        while !done.load(SeqCst) && stretches.len() < 600 {
            let (start, mut permits) = (Instant::now(), 0);
            for call in 0..2000 {
                let size = 1 + call % request;
                permits += match index % 4 {
                    0 => limiter.try_acquire_n(size).map_or(0, |()| size),
                    1 => limiter.try_acquire_up_to(size),
                    _ => local.try_acquire_n(size).map_or(0, |()| size),
                };
            }
            stretches.push(Stretch { start, end: Instant::now(), permits });
            // All rest together now and then, with leases open and batches out.
            if rests.load(SeqCst) > rested {
                rested += 1;
                thread::sleep(Duration::from_millis(30));
                if index % 4 == 3 {
                    local = limiter.local();
                }
            }
        }
        stretches
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(12) * 2 + 4;
    let mut stretches: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|index| scope.spawn(move || work(index))).collect();
        let start = Instant::now();
        for (turn, quota) in quotas
            .iter()
            .cycle()
            .enumerate()
            .take_while(|(turn, _)| *turn < 20 || start.elapsed() < span)
        {
            limiter.set_quota(*quota).unwrap();
            rests.fetch_add(usize::from(turn % 16 == 15), SeqCst);
            thread::sleep(Duration::from_millis(3));
        }
        done.store(true, SeqCst);
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    assert!(stretches.iter().any(|stretch| stretch.permits > 0));
    assert_within_bound(&mut stretches, quotas[0].burst(), quotas[0].rate());
}

#[test]
fn more_threads_than_cores_with_changes_and_handles_stay_within_the_bound() {
    let seconds = env::var("SOAK_SECONDS").map_or(2, |text| text.trim().parse().unwrap());
    for _ in 0..u32::div_ceil(seconds, 2) {
        // A long slack brings leases and batches down to rates that even a debug build saturates.
        soak(
            &["200000/s burst 4000 slack 20ms", "190000/s burst 4000 slack 10ms"],
            5,
            Duration::from_secs(1),
        );
        soak(&["50000/s burst 100", "49000/s burst 100 slack 0s"], 3, Duration::from_secs(1));
    }
}

#[test]
#[should_panic(expected = "are allowed")]
fn the_check_of_the_bound_can_fail() {
    let start = Instant::now();
    let stretch = |from_ms, permits| {
        let start = start + Duration::from_millis(from_ms);
        Stretch { start, end: start + Duration::from_millis(1), permits }
    };
    assert_within_bound(&mut [stretch(0, 1), stretch(500, 6), stretch(501, 7)], 10.0, 1000.0);
}
