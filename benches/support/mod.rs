//! Running a call on pinned threads that start together, beside a rival in the same run.

#![allow(dead_code, reason = "each benchmark uses a part of this")]

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};
use std::{env, hint, thread};

use criterion::{BenchmarkGroup, BenchmarkId, Criterion, SamplingMode, measurement::WallTime};
use crossbeam_utils::CachePadded;

const SAMPLES: usize = 30;
/// Calls between looks at the stop flag.
const ROUND_CALLS: u64 = 256;
/// Timing only one call in this many leaves the contention as it is when none is timed.
const CALLS_PER_TIMED_CALL: u64 = 16;

/// What some threads did until the first of them had made its calls.
#[derive(Default)]
pub struct Run {
    pub elapsed: Duration,
    pub calls_by_thread: Vec<u64>,
    pub grants: u64,
    pub latencies_nanos: Vec<u64>,
}

impl Run {
    pub fn calls(&self) -> u64 {
        self.calls_by_thread.iter().sum()
    }

    pub fn calls_per_second(&self) -> f64 {
        self.calls() as f64 / self.elapsed.as_secs_f64()
    }

    pub fn granted_share(&self) -> f64 {
        self.grants as f64 / self.calls() as f64
    }
}

#[derive(Clone, Copy)]
pub struct Load {
    pub threads: usize,
    pub calls: u64,
    pub times_calls: bool,
}

/// Something to measure. The indirection is paid once a run, not once a call.
pub type Subject = Box<dyn FnMut(Load) -> Run>;

/// Runs one `caller(thread_index)` on each thread. A call returns whether it was granted.
pub fn run<F: FnMut() -> bool>(load: Load, caller: impl Fn(usize) -> F + Sync) -> Run {
    let cores = core_affinity::get_core_ids().unwrap_or_default();
    let clock = quanta::Clock::new();
    let (ready, stop) = (AtomicUsize::new(0), CachePadded::new(AtomicBool::new(false)));
    let work = |index: usize| {
        if let Some(core) = cores.get(index) {
            core_affinity::set_for_current(*core);
        }
        let mut call = caller(index);
        let mut latencies_nanos = Vec::with_capacity(if load.times_calls {
            (load.calls / CALLS_PER_TIMED_CALL) as usize
        } else {
            0
        });
        // Relaxed, here and for `stop`: these only line the threads up, and publish nothing.
        ready.fetch_add(1, Relaxed);
        while ready.load(Relaxed) < load.threads {
            hint::spin_loop();
        }
        let (start, mut calls, mut grants) = (Instant::now(), 0, 0);
        while calls == 0 || (calls < load.calls && !stop.load(Relaxed)) {
            if load.times_calls {
                grants += repeat(CALLS_PER_TIMED_CALL - 1, &mut call);
                let before = clock.raw();
                grants += repeat(1, &mut call);
                latencies_nanos.push(clock.delta_as_nanos(before, clock.raw()));
                calls += CALLS_PER_TIMED_CALL;
            } else {
                grants += repeat(ROUND_CALLS, &mut call);
                calls += ROUND_CALLS;
            }
        }
        stop.store(true, Relaxed);
        Run { elapsed: start.elapsed(), calls_by_thread: vec![calls], grants, latencies_nanos }
    };
    thread::scope(|scope| {
        let threads: Vec<_> =
            (0..load.threads).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).fold(
            Run::default(),
            |mut all, one| {
                all.elapsed = all.elapsed.max(one.elapsed);
                all.grants += one.grants;
                all.calls_by_thread.extend(one.calls_by_thread);
                all.latencies_nanos.extend(one.latencies_nanos);
                all
            },
        )
    })
}

#[inline(never)]
fn repeat(times: u64, call: &mut impl FnMut() -> bool) -> u64 {
    (0..times).map(|_| u64::from(call())).sum()
}

/// Has criterion sample `subject`, and runs `rival` straight after each sample, so that both meet
/// the same noise. Returns the pairs; none if criterion's filter left this one out.
pub fn paired(
    group: &mut BenchmarkGroup<'_, WallTime>,
    name: &str,
    threads: usize,
    subject: &mut Subject,
    rival: &mut Subject,
) -> Vec<(Run, Run)> {
    let mut pairs = Vec::new();
    group.sampling_mode(SamplingMode::Flat).bench_function(
        BenchmarkId::new(name, threads),
        |bencher| {
            bencher.iter_custom(|calls| {
                let load = Load { threads, calls, times_calls: false };
                let ours = subject(load);
                // About as long as the subject's run, whatever the ratio between them.
                let rival_speed =
                    pairs.last().map_or(ours.calls_per_second(), |(_, last): &(Run, Run)| {
                        last.calls_per_second()
                    });
                let rival_calls =
                    (rival_speed * ours.elapsed.as_secs_f64()) as u64 / threads as u64;
                let time = ours.elapsed.mul_f64(calls as f64 / ours.calls() as f64);
                pairs.push((ours, rival(Load { calls: rival_calls, ..load })));
                time
            });
        },
    );
    // What came before criterion's samples was its warm-up.
    pairs.split_off(pairs.len().saturating_sub(SAMPLES))
}

/// Runs `subject` and `rival` by turns, each for about `length`. Criterion cannot size runs of a few
/// milliseconds, since it counts the time that their threads take to start.
pub fn paired_briefly(
    threads: usize,
    length: Duration,
    subject: &mut Subject,
    rival: &mut Subject,
) -> Vec<(Run, Run)> {
    let timed = |subject: &mut Subject, best_speed: &mut f64| {
        let calls = (*best_speed * length.as_secs_f64()) as u64 / threads as u64;
        let run = subject(Load { threads, calls, times_calls: false });
        *best_speed = best_speed.max(run.calls_per_second());
        run
    };
    // The first pairs are a warm-up, which finds the speeds.
    let (mut speed, mut rival_speed) = (5e6, 5e6);
    let pairs =
        (0..3 + SAMPLES).map(|_| (timed(subject, &mut speed), timed(rival, &mut rival_speed)));
    pairs.collect::<Vec<_>>().split_off(3)
}

/// The median, over the pairs, of the subject's throughput over its rival's.
pub fn ratio(pairs: &[(Run, Run)]) -> f64 {
    median(
        pairs.iter().map(|(subject, rival)| subject.calls_per_second() / rival.calls_per_second()),
    )
}

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn criterion() -> Criterion {
    Criterion::default()
        .sample_size(SAMPLES)
        .nresamples(2000)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(1200))
        .configure_from_args()
}

/// Whether this was built with `--profile lto`, which cargo tells only by the folder that it uses.
pub fn is_lto_build() -> bool {
    env::current_exe()
        .is_ok_and(|path| path.parent().is_some_and(|deps| deps.ends_with("lto/deps")))
}

pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// The counts in `THREADS`, or else 1, 2, 4 and so on up to the number of cores.
pub fn thread_counts() -> Vec<usize> {
    let cores = cores();
    let Ok(list) = env::var("THREADS") else {
        return (0..usize::BITS)
            .map(|power| 1 << power)
            .take_while(|count| *count < cores)
            .chain([cores])
            .collect();
    };
    let count = |text: &str| match text.parse() {
        Ok(count) if (1..=cores).contains(&count) => count,
        _ => {
            eprintln!(
                "THREADS has {text:?}: each count must be from 1 to the {cores} cores, as in THREADS=1,{cores}"
            );
            std::process::exit(2)
        }
    };
    list.split(|c: char| c == ',' || c.is_whitespace())
        .filter(|text| !text.is_empty())
        .map(count)
        .collect()
}
