//! Every path of a check, beside other limiters, at each number of cores.
//!
//! `cargo bench --bench contention` writes a table and a chart to `target/tmp/contention`.
//! With `--profile lto` it writes them to `target/tmp/contention-lto`.
//! `THREADS=1,8,64` chooses the counts, and `-- leased` or `-- refusal/RateLimiter` only the rows
//! with that in their name.

mod bare;
mod contenders;
mod report;
#[path = "../support/mod.rs"]
mod support;

use std::env;
use std::time::Duration;

use contenders::{BARE_CAS, Contender, GOVERNOR, Limit, PEERS, TSC_READ};
use report::Row;
use support::{Load, Run, Subject, median, paired_briefly, ratio};

const AMPLE: Limit = Limit { per_second: 1e9, burst: 1_000_000_000 };
/// Too slow for a lease, as most quotas are. The burst is what keeps it granting.
const ORDINARY: Limit = Limit { per_second: 1000.0, burst: 4_000_000_000 };
const DRAINED: Limit = Limit { per_second: 1.0 / 3600.0, burst: 1 };
const SATURATED_BURST: u32 = 100;
const RUN_LENGTH: Duration = Duration::from_millis(4);
/// For a large subject, which must first win the cache back from its rival.
const LONG_RUN_LENGTH: Duration = Duration::from_millis(25);
/// Single calls are timed in this many pairs of runs, each run about this long.
const LATENCY_PAIRS: usize = 9;
const LATENCY_RUN_SECONDS: f64 = 0.005;

#[derive(Clone, Copy)]
enum Expect {
    Grants(Limit),
    /// Grants, from a subject that is too large to make for each run.
    LastingGrants,
    Refusals,
    OneGrantInTen,
}

struct Case {
    name: &'static str,
    expect: Expect,
    /// What each contender is paired with.
    governor: Contender,
    contenders: &'static [Contender],
}

const OURS: Contender = ("RateLimiter", contenders::tickbucket);
const HANDLES: Contender = ("LocalLimiter", contenders::tickbucket_handles);

const fn case(name: &'static str, expect: Expect, contenders: &'static [Contender]) -> Case {
    Case { name, expect, governor: GOVERNOR, contenders }
}

// The cached clock is last, since its thread runs from then on.
const CASES: [Case; 10] = [
    case(
        "leased grant",
        Expect::Grants(AMPLE),
        &[OURS, GOVERNOR, PEERS[0], PEERS[1], PEERS[2], BARE_CAS],
    ),
    case(
        "ordinary grant",
        Expect::Grants(ORDINARY),
        &[OURS, bare::ATOMIC, bare::OWN, GOVERNOR, PEERS[0], PEERS[1], PEERS[2]],
    ),
    case(
        "refusal",
        Expect::Refusals,
        &[OURS, bare::ATOMIC, bare::OWN, GOVERNOR, PEERS[0], PEERS[1], PEERS[2], TSC_READ],
    ),
    case(
        "other refusals",
        Expect::Refusals,
        &[
            ("with retry_after", contenders::with_retry_after),
            ("warm-up", contenders::warming_up),
            ("rate zero", contenders::rate_zero),
            GOVERNOR,
        ],
    ),
    case("saturated", Expect::OneGrantInTen, &[OURS, GOVERNOR, PEERS[0], PEERS[1], PEERS[2]]),
    case("handles", Expect::Grants(AMPLE), &[HANDLES, GOVERNOR]),
    case(
        "1,500 bytes",
        Expect::Grants(AMPLE),
        &[
            ("RateLimiter", contenders::packets),
            ("LocalLimiter", contenders::packets_through_handles),
            GOVERNOR,
        ],
    ),
    Case {
        governor: bare::MANY_GOVERNORS,
        ..case(
            "a million limits",
            Expect::LastingGrants,
            &[bare::MANY_OWN, bare::MANY_ATOMIC, bare::MANY_GOVERNORS],
        )
    },
    Case {
        governor: bare::GOVERNOR_CACHED,
        ..case(
            "cached clock, grant",
            Expect::Grants(ORDINARY),
            &[bare::ATOMIC_CACHED, bare::GOVERNOR_CACHED],
        )
    },
    Case {
        governor: bare::GOVERNOR_CACHED,
        ..case(
            "cached clock, refusal",
            Expect::Refusals,
            &[bare::ATOMIC_CACHED, bare::GOVERNOR_CACHED],
        )
    },
];

/// A subject that asserts that it is timing what `expect` says.
fn subject((name, make): Contender, expect: Expect, threads: usize) -> Subject {
    let pilot = Load { threads, calls: 300_000, times_calls: false };
    match expect {
        Expect::Grants(limit) => Box::new(move |load| all_granted(name, make(limit)(load))),
        Expect::LastingGrants => {
            let mut kept = None;
            Box::new(move |load| {
                all_granted(name, kept.get_or_insert_with(|| make(ORDINARY))(load))
            })
        }
        Expect::Refusals => {
            let (mut kept, drained) = (None, move || {
                let mut drained = make(DRAINED);
                drained(pilot);
                drained
            });
            Box::new(move |load| {
                let run = kept.get_or_insert_with(drained)(load);
                assert!(
                    run.grants == 0 || name == TSC_READ.0,
                    "{name} granted where it should refuse"
                );
                run
            })
        }
        Expect::OneGrantInTen => {
            // The rate follows the contender's own speed, which in turn depends on the rate.
            let mut per_second = 1e6;
            let mut saturated = move |load: Load| {
                let run = make(Limit { per_second, burst: SATURATED_BURST })(load);
                if !load.times_calls {
                    // Half a step at a time, or it swings between all grants and all refusals.
                    per_second = f64::sqrt(per_second * run.calls_per_second() / 10.0);
                }
                run
            };
            (0..10).for_each(|_| drop(saturated(pilot)));
            Box::new(saturated)
        }
    }
}

fn all_granted(name: &str, run: Run) -> Run {
    assert_eq!(run.grants, run.calls(), "{name} refused where it should grant");
    run
}

/// The 50th, 99th and 99.9th percentiles of a short run, on a subject that is as quick as in `like`.
fn latency_nanos(subject: &mut Subject, like: &Run) -> [f64; 3] {
    let threads = like.calls_by_thread.len();
    let calls = (like.calls_per_second() * LATENCY_RUN_SECONDS) as u64 / threads as u64;
    let mut latencies = subject(Load { threads, calls, times_calls: true }).latencies_nanos;
    latencies.sort_unstable();
    [500, 990, 999].map(|per_mille| latencies[latencies.len() * per_mille / 1000] as f64)
}

fn row(
    case: &Case,
    name: &'static str,
    threads: usize,
    pairs: &[(Run, Run)],
    subject: &mut Subject,
    governor: &mut Subject,
) -> Row {
    let runs = || pairs.iter().map(|(run, _)| run);
    let calls_per_second = median(runs().map(Run::calls_per_second));
    let latencies: Vec<_> = pairs
        .iter()
        .take(LATENCY_PAIRS)
        .map(|(ours, theirs)| (latency_nanos(subject, ours), latency_nanos(governor, theirs)))
        .collect();
    let share = |run: &Run, calls: Option<&u64>| {
        calls.map_or(0.0, |calls| *calls as f64 / run.calls() as f64)
    };
    Row {
        case: case.name,
        contender: name,
        threads,
        calls_per_second,
        times_governor: ratio(pairs),
        latency_nanos: [0, 1, 2].map(|index| median(latencies.iter().map(|(ours, _)| ours[index]))),
        p99_times_governor: median(latencies.iter().map(|(ours, theirs)| ours[1] / theirs[1])),
        least_share: median(runs().map(|run| share(run, run.calls_by_thread.iter().min()))),
        most_share: median(runs().map(|run| share(run, run.calls_by_thread.iter().max()))),
        granted_share: median(runs().map(Run::granted_share)),
    }
}

/// Handles on each number of threads, paired with handles on one. Two rows of the table are too far
/// apart in time for their ratio to mean much.
fn handle_scaling(threads: usize) -> (usize, f64) {
    let mut alone = subject(HANDLES, Expect::Grants(AMPLE), 1);
    let mut alone: Subject = Box::new(move |load| {
        alone(Load { threads: 1, calls: load.calls * threads as u64, ..load })
    });
    let mut handles = subject(HANDLES, Expect::Grants(AMPLE), threads);
    (threads, ratio(&paired_briefly(threads, RUN_LENGTH, &mut handles, &mut alone)))
}

fn main() {
    let filter =
        env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let is_chosen = |case: &str, name: &str| format!("{case}/{name}").contains(&filter);
    let (thread_counts, mut rows) = (support::thread_counts(), Vec::new());
    let scaled =
        thread_counts.iter().filter(|count| **count > 1 && is_chosen("handles", HANDLES.0));
    let scaling: Vec<_> = scaled.copied().map(handle_scaling).collect();
    for case in &CASES {
        let is_large = matches!(case.expect, Expect::LastingGrants);
        let length = if is_large { LONG_RUN_LENGTH } else { RUN_LENGTH };
        for &threads in &thread_counts {
            let mut governor = None;
            for &contender in case.contenders.iter().filter(|(name, _)| is_chosen(case.name, name))
            {
                eprintln!("{}/{} on {threads}", case.name, contender.0);
                let governor =
                    governor.get_or_insert_with(|| subject(case.governor, case.expect, threads));
                let mut subject = subject(contender, case.expect, threads);
                let pairs = paired_briefly(threads, length, &mut subject, governor);
                rows.push(row(case, contender.0, threads, &pairs, &mut subject, governor));
            }
        }
    }
    report::write(&rows, &scaling).expect("writing the table and the chart");
}
