//! The script itself, on a real server but a clock of ours, against the exact model.

use num_traits::ToPrimitive;
use redis::{Connection, Script};

use crate::exact::{Limit, Model, Policy, exact};
use crate::server::Server;

/// Hides the real `redis` from the script. It takes the time from a last argument, and makes the
/// key expire by that time, to the millisecond as the server does.
const PRELUDE: &str = "
local real, fake_us = redis, tonumber(ARGV[9])
local redis = {}
function redis.call(verb, key, value, _, millis)
  if verb == 'TIME' then return { math.floor(fake_us / 1e6), fake_us % 1e6 } end
  real.call('MSET', key, value, 'expiry', string.format('%.0f', math.floor(fake_us / 1000) + millis))
end
function redis.pcall(verb, key)
  return math.floor(fake_us / 1000) <= tonumber(real.call('GET', 'expiry') or 0) and real.call(verb, key)
end
";
const CENTURY_MICROS: u64 = 36_525 * 86_400 * 1_000_000;
const START_MICROS: u64 = 1_800_000_000_000_000;

#[derive(Clone, Copy, Debug)]
struct Terms {
    permits: u64,
    period_micros: u64,
    burst: u64,
    pays_first: bool,
}

struct Bench {
    script: Script,
    connection: Connection,
    _server: Server,
}

impl Bench {
    fn new() -> Self {
        let server = Server::start();
        let script =
            Script::new(&format!("{PRELUDE}{}", include_str!("../../src/redis/decide.lua")));
        Self { script, connection: server.connection(), _server: server }
    }

    /// Whether it was granted, and the wait.
    fn ask(
        &mut self,
        key: u64,
        terms: Terms,
        permits: u64,
        max_wait_micros: u64,
        now_micros: u64,
    ) -> (bool, u64) {
        let (cost, rate) = (terms.period_micros as f64, terms.permits as f64);
        let reply: [u64; 5] = (self.script.key(key))
            .arg(&[
                cost,
                rate,
                terms.burst as f64 * cost,
                if terms.pays_first { cost } else { 0.0 },
                rate * CENTURY_MICROS as f64,
            ])
            .arg(&[permits, max_wait_micros, 0, now_micros])
            .invoke(&mut self.connection)
            .unwrap();
        assert!(reply[0] <= 1, "{reply:?}");
        (reply[0] == 0, reply[1])
    }

    fn expiry_micros(&mut self) -> u64 {
        redis::cmd("GET").arg("expiry").query::<u64>(&mut self.connection).unwrap() * 1000
    }
}

fn up_to(random: &mut fastrand::Rng, most: u64) -> u64 {
    (random.u64(..=most) >> random.u32(..=most.max(1).ilog2())).max(1)
}

#[test]
#[ignore = "needs redis-server"]
fn every_wait_is_the_exact_one_rounded_up_to_a_microsecond() {
    let (mut bench, mut waits) = (Bench::new(), 0);
    for seed in 0..400 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let period_micros = random.choice([1_000, 1_000_000, 60_000_000, 86_400_000_000]).unwrap();
        let permits = up_to(random, period_micros.min(1 << 32));
        let burst = up_to(random, (permits * 100).min(1 << 32));
        let terms = Terms { permits, period_micros, burst, pays_first: seed % 3 > 0 };
        let interval_micros = period_micros as f64 / permits as f64;
        // Whole numbers are exact up to 53 bits. Past that each call may round.
        let is_exact = (burst as f64 * 3.0 + 2.0) * (period_micros as f64) < 2_f64.powi(53);
        let tolerance_micros = if is_exact { 0 } else { 1 + (interval_micros * 60e-6) as u64 };

        let policy = if terms.pays_first { Policy::PayFirst } else { Policy::PayLater };
        let limit =
            Limit { policy, interval: exact(period_micros) / exact(permits), burst: exact(burst) };
        let (mut now, mut model) =
            (START_MICROS, Model::new(limit, exact(burst), &exact(START_MICROS)));
        for step in 0..60 {
            let span_micros =
                (interval_micros * if random.bool() { 3.0 } else { burst as f64 }) as u64;
            now += if random.bool() { up_to(random, span_micros) } else { 0 };
            let (request, max_wait) = (
                up_to(random, burst),
                if random.bool() { 0 } else { up_to(random, span_micros * 3) },
            );
            let expected = model.wait(request, &exact(now)).ceil().to_u64().unwrap();
            let (is_granted, wait) = bench.ask(seed, terms, request, max_wait, now);
            assert!(
                wait.abs_diff(expected) <= tolerance_micros,
                "{terms:?}, step {step}: {wait}, not {expected}"
            );
            assert_eq!(is_granted, wait <= max_wait);
            waits += u32::from(wait > 0);
            if is_granted {
                model.take(request, &exact(now));
                let full_micros = model.rested_at().to_integer().to_u64().unwrap();
                assert!(
                    bench.expiry_micros().abs_diff(full_micros) <= 1001 + tolerance_micros,
                    "{terms:?}"
                );
            }
        }
    }
    assert!(waits > 2000, "{waits}");
}

#[test]
#[ignore = "needs redis-server"]
fn instances_that_disagree_stay_within_the_larger_burst_and_rate() {
    let mut bench = Bench::new();
    for seed in 0..150 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let fleet = [(); 2].map(|()| {
            let period_micros = random.choice([100_000, 1_000_000, 7_000_000]).unwrap();
            Terms {
                permits: up_to(random, 100),
                period_micros,
                burst: up_to(random, 100),
                pays_first: true,
            }
        });
        let (mut now, mut released) = (START_MICROS, Vec::new());
        for _ in 0..100 {
            now += if random.u8(..4) == 0 { up_to(random, 2_000_000) } else { 0 };
            let terms = random.choice(fleet).unwrap();
            let (permits, max_wait) =
                (up_to(random, terms.burst), if random.u8(..8) == 0 { 3_000_000 } else { 0 });
            if let (true, wait) = bench.ask(seed, terms, permits, max_wait, now) {
                released.push((now + wait, permits));
            }
        }
        let burst = fleet[0].burst.max(fleet[1].burst) as f64;
        let [first_rate, second_rate] =
            fleet.map(|terms| terms.permits as f64 / terms.period_micros as f64);
        assert!(released.is_sorted_by_key(|(due, _)| due) && !released.is_empty());
        for (index, (start, _)) in released.iter().enumerate() {
            let mut total = 0;
            for (end, permits) in &released[index..] {
                total += permits;
                let most = burst + first_rate.max(second_rate) * (end - start + 1) as f64;
                assert!(total as f64 <= most, "{fleet:?}: {total} from {start} to {end}");
            }
        }
    }
}

#[test]
#[ignore = "needs redis-server"]
fn a_clock_that_steps_back_delays_and_a_faster_quota_takes_over() {
    let mut bench = Bench::new();
    let daily = Terms { permits: 1, period_micros: 86_400_000_000, burst: 1, pays_first: true };
    let fast = Terms { period_micros: 1000, ..daily };
    assert_eq!(bench.ask(0, daily, 1, 0, START_MICROS), (true, 0));
    assert_eq!(bench.ask(0, daily, 1, 0, START_MICROS - 500), (false, 86_400_000_500));
    assert_eq!(bench.ask(0, fast, 1, 0, START_MICROS), (false, 1000));
    assert_eq!(bench.ask(0, fast, 1, 0, START_MICROS + 1000), (true, 0));
}
