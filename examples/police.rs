//! Polices a million flows of packets, each under a byte quota, on the packets' own Unix timestamps.
//!
//! `cargo run --release --example police -- "125kB/s burst 15kB"`

use std::env;
use std::error::Error;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use tickbucket::{Bucket, Quota, Timestamp};

const DEFAULT_QUOTA: &str = "125kB/s burst 15kB";
const FLOWS: u32 = 1_000_000;
/// These send half of all the packets, and far more than the default quota allows.
const HEAVY_FLOWS: u32 = 1000;
const PACKETS: usize = 20_000_000;
/// A network card hands packets over in batches, with one timestamp for each.
const BATCH_PACKETS: usize = 32;
const BATCH_INTERVAL: Duration = Duration::from_micros(16);
/// Packets are made this many at a time, so that making them is not timed.
const ROUND_PACKETS: usize = 100_000;
/// Midnight UTC on 1 January 2027.
const START: Duration = Duration::from_secs(1_798_761_600);

#[derive(Clone, Copy)]
struct Packet {
    flow: u32,
    bytes: u32,
}

#[derive(Default)]
struct Tally {
    packets: u64,
    bytes: u64,
}

fn main() -> ExitCode {
    police()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn police() -> Result<(), Box<dyn Error>> {
    let words: Vec<String> = env::args().skip(1).collect();
    let text = if words.is_empty() { DEFAULT_QUOTA.into() } else { words.join(" ") };
    let quota: Quota = text.parse().map_err(|error| {
        format!("{error}\nusage: police [QUOTA], as in: police {DEFAULT_QUOTA:?}")
    })?;
    let prepared = quota.prepare()?;
    let mut buckets: Vec<Bucket> = vec![prepared.bucket(START.into()); FLOWS as usize];

    let mut random = fastrand::Rng::with_seed(1);
    let (mut passed, mut dropped) = (Tally::default(), Tally::default());
    let (mut arrival, mut checking) = (START, Duration::ZERO);
    for _ in 0..PACKETS / ROUND_PACKETS {
        let packets: Vec<Packet> = (0..ROUND_PACKETS).map(|_| packet(&mut random)).collect();
        let started = Instant::now();
        for batch in packets.chunks(BATCH_PACKETS) {
            arrival += BATCH_INTERVAL;
            let now = Timestamp::from(arrival);
            for &Packet { flow, bytes } in batch {
                let verdict = buckets[flow as usize].try_acquire_n(&prepared, bytes.into(), now);
                let tally = if verdict.is_ok() { &mut passed } else { &mut dropped };
                tally.packets += 1;
                tally.bytes += u64::from(bytes);
            }
        }
        checking += started.elapsed();
    }

    println!("{FLOWS} flows at {quota} each, over {:?} of traffic", arrival - START);
    for (name, tally) in [("passed", passed), ("dropped", dropped)] {
        println!("{name:8}{:9} packets, {:8.1} MB", tally.packets, tally.bytes as f64 / 1e6);
    }
    println!("{:.0} million checks a second", PACKETS as f64 / checking.as_secs_f64() / 1e6);
    println!("{} bytes a flow", size_of_val(&buckets[..]) / buckets.len());
    Ok(())
}

fn packet(random: &mut fastrand::Rng) -> Packet {
    let flows = if random.bool() { HEAVY_FLOWS } else { FLOWS };
    Packet { flow: random.u32(..flows), bytes: random.u32(64..=1500) }
}
