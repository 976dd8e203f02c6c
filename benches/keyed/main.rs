//! The keyed limiters beside governor's: throughput on real keys and under a flood, and memory.
//!
//! `cargo bench --features keyed --bench keyed`. With `-- flood` it runs only the cases with that in
//! their name, and with `-- memory` only what is not throughput.

mod limiters;
mod memory;
#[path = "../support/mod.rs"]
mod support;

use std::hash::RandomState;
use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use criterion::Criterion;
use foldhash::fast::RandomState as Foldhash;
use limiters::{GRANTING_BURST, Key, ONE_KEY_BURST, REFUSING_BURST, governor, keyed, plan_of_two};
use support::{Load, Subject, median, paired, ratio, run};

/// Gives `check` the key with a number. A key that is cheap to make is made, so that finding it in a
/// list does not count in every limiter's time.
trait Keys<K>: Copy + Sync + 'static {
    fn with(self, number: u32, check: &impl Fn(&K) -> bool) -> bool;
}

#[derive(Clone, Copy)]
struct Made;

impl Keys<u64> for Made {
    fn with(self, number: u32, check: &impl Fn(&u64) -> bool) -> bool {
        check(black_box(&number.into()))
    }
}

impl Keys<IpAddr> for Made {
    fn with(self, number: u32, check: &impl Fn(&IpAddr) -> bool) -> bool {
        check(black_box(&Ipv4Addr::from(number).into()))
    }
}

impl Keys<String> for &'static [String] {
    fn with(self, number: u32, check: &impl Fn(&String) -> bool) -> bool {
        check(black_box(&self[number as usize]))
    }
}

/// Each thread calls with keys drawn at random from the first `count`, all of which are held.
fn random_keys<K>(
    check: impl Fn(&K) -> bool + Sync + 'static,
    (keys, count, burst): (impl Keys<K>, u32, u32),
) -> Subject {
    let mut seed = 0;
    Box::new(move |load| {
        if seed == 0 {
            assert!((0..count).all(|number| keys.with(number, &check)));
        }
        seed += load.threads as u64;
        let run = run(load, |thread| {
            let (mut random, check) = (fastrand::Rng::with_seed(seed + thread as u64), &check);
            move || keys.with(random.u32(..count), check)
        });
        let expected = if burst == REFUSING_BURST { 0 } else { run.calls() };
        assert_eq!(run.grants, expected, "it is not the answer that the case is named for");
        run
    })
}

/// The table's rows for one case, one for each number of threads.
fn rows<K: Key>(criterion: &mut Criterion, name: &str, case: (impl Keys<K>, u32, u32)) -> String {
    let (mut group, burst) = (criterion.benchmark_group(name), case.2);
    let mut ours = random_keys(keyed(burst, RandomState::new()), case);
    let mut ours_folding = random_keys(keyed(burst, Foldhash::default()), case);
    let mut plans = random_keys(plan_of_two(burst), case);
    let mut rival = random_keys(governor(burst, RandomState::new()), case);
    let mut rival_folding = random_keys(governor(burst, Foldhash::default()), case);
    let mut rows = String::new();
    for threads in support::thread_counts() {
        let columns = [
            paired(&mut group, "default", threads, &mut ours, &mut rival),
            paired(&mut group, "foldhash", threads, &mut ours_folding, &mut rival),
            paired(&mut group, "both foldhash", threads, &mut ours_folding, &mut rival_folding),
            paired(&mut group, "plan", threads, &mut plans, &mut rival),
        ];
        if let Some(pairs) = columns.iter().find(|pairs| !pairs.is_empty()) {
            let millions = median(pairs.iter().map(|(run, _)| run.calls_per_second())) / 1e6;
            let cell = |pairs: &Vec<_>| match pairs.is_empty() {
                true => " |".to_owned(),
                false => format!(" {:.2} |", ratio(pairs)),
            };
            let cells: String = columns.iter().map(cell).collect();
            rows += &format!("| {name} | {threads} | {millions:.1} |{cells}\n");
        }
    }
    rows
}

/// The p99, in nanoseconds, of grants to 10,000 keys on one thread, while another thread floods with
/// one key that is refused. It is the median of 15 runs.
fn p99_beside_a_flood(check: impl Fn(&IpAddr) -> bool + Sync, spend_all: impl Fn(&IpAddr)) -> f64 {
    const OTHERS: u32 = 10_000;
    let (flooder, is_over) = (Ipv4Addr::from(OTHERS).into(), AtomicBool::new(false));
    spend_all(&flooder);
    thread::scope(|scope| {
        scope.spawn(|| {
            core_affinity::set_for_current(core_affinity::get_core_ids().unwrap()[1]);
            // Relaxed: the flag publishes nothing.
            while !is_over.load(Relaxed) {
                black_box(check(black_box(&flooder)));
            }
        });
        let p99 = median((0..15).map(|seed| {
            let mut run = run(Load { threads: 1, calls: 1_000_000, times_calls: true }, |_| {
                let (mut random, check) = (fastrand::Rng::with_seed(seed), &check);
                move || Made.with(random.u32(..OTHERS), check)
            });
            assert_eq!(run.grants, run.calls(), "refused where it should grant");
            run.latencies_nanos.sort_unstable();
            run.latencies_nanos[run.latencies_nanos.len() * 99 / 100] as f64
        }));
        is_over.store(true, Relaxed);
        p99
    })
}

fn others_beside_a_flood() {
    const BURST: u32 = 100_000;
    let spend_all = |check: &dyn Fn(&IpAddr) -> bool, key: &IpAddr| while check(key) {};
    let (ours, rival) = (keyed(BURST, RandomState::new()), governor(BURST, RandomState::new()));
    println!(
        "p99 of other keys' grants beside a flood: {} ns; governor's {} ns",
        p99_beside_a_flood(&ours, |key| spend_all(&ours, key)),
        p99_beside_a_flood(&rival, |key| spend_all(&rival, key)),
    );
}

fn main() {
    let criterion = &mut support::criterion();
    let strings =
        (0..10_000_u64).map(|n| format!("key_{:020}", n.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
    let strings: &[String] = Vec::from_iter(strings).leak();
    let (grant, refuse) = (GRANTING_BURST, REFUSING_BURST);
    let table = [
        rows::<IpAddr>(criterion, "one IpAddr floods", (Made, 1, refuse)),
        rows::<IpAddr>(criterion, "one IpAddr, granted", (Made, 1, ONE_KEY_BURST)),
        rows::<IpAddr>(criterion, "10,000 IpAddrs, granted", (Made, 10_000, grant)),
        rows::<IpAddr>(criterion, "10,000 IpAddrs, refused", (Made, 10_000, refuse)),
        rows::<String>(criterion, "10,000 Strings", (strings, 10_000, grant)),
        rows::<IpAddr>(criterion, "a million IpAddrs", (Made, 1_000_000, grant)),
        rows::<u64>(criterion, "10,000 u64s", (Made, 10_000, grant)),
    ];
    println!(
        "\n| Keys | Threads | M calls/s | × governor | With foldhash | Both with foldhash | A plan of two |\n\
         |---|--:|--:|--:|--:|--:|--:|\n{}",
        table.concat()
    );

    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let is_chosen = |name: &str| filter.as_deref().is_none_or(|filter| name == filter);
    if is_chosen("flood") && support::cores() > 1 {
        others_beside_a_flood();
    }
    if is_chosen("memory") {
        memory::report();
    }
}
