//! Draws when each policy releases the same burst of requests.
//!
//! `cargo run --example policies > docs/policies.svg`

use std::error::Error;
use std::time::Duration;

use tickbucket::{ManualClock, RateLimiter};

const POLICIES: [(&str, &str); 4] = [
    ("Token bucket", "2/s burst 4"),
    ("Pay-later", "2/s smooth burst 4"),
    ("Warm-up", "2/s warmup 3s"),
    ("Leaky bucket", "2/s leaky queue 6"),
];
const REQUESTS: usize = 10;
const SECONDS: u32 = 7;
const LEFT: f64 = 170.0;
const SECOND_WIDTH: f64 = 80.0;
const ROW_HEIGHT: usize = 66;

fn main() -> Result<(), Box<dyn Error>> {
    println!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="770" height="350" viewBox="0 0 770 350" font-family="sans-serif" font-size="12" fill="#1f2328">
<rect width="770" height="350" rx="6" fill="#fff"/>
<text x="16" y="28" font-size="15">{REQUESTS} requests arrive together after a rest. Each dot is one being released.</text>"##
    );
    for second in 0..=SECONDS {
        let x = LEFT + f64::from(second) * SECOND_WIDTH;
        println!(
            r##"<path d="M{x} 48V318" stroke="#d1d9e0"/><text x="{x}" y="336" text-anchor="middle">{second} s</text>"##
        );
    }
    for (row, (name, quota)) in POLICIES.into_iter().enumerate() {
        let clock = ManualClock::new();
        let limiter = RateLimiter::with_clock(quota.parse()?, clock.clone());
        clock.advance(Duration::from_secs(60));
        let delays: Vec<_> =
            (0..REQUESTS).filter_map(|_| Some(limiter.reserve(1).ok()?.delay())).collect();

        let y = 40 + (row + 1) * ROW_HEIGHT;
        println!(
            r##"<path d="M{LEFT} {y}h{}" stroke="#818b98"/>"##,
            f64::from(SECONDS) * SECOND_WIDTH
        );
        println!(r#"<text x="16" y="{}" font-weight="bold" font-size="13">{name}</text>"#, y - 14);
        println!(r#"<text x="16" y="{}" font-family="monospace">{quota}</text>"#, y + 3);
        for together in delays.chunk_by(|a, b| a == b) {
            let x = LEFT + together[0].as_secs_f64() * SECOND_WIDTH;
            for level in 0..together.len() {
                println!(r##"<circle cx="{x:.1}" cy="{}" r="5" fill="#0969da"/>"##, y - level * 11);
            }
        }
        if let (refused @ 1.., Some(last)) = (REQUESTS - delays.len(), delays.last()) {
            let x = LEFT + last.as_secs_f64() * SECOND_WIDTH + 12.0;
            println!(
                r##"<text x="{x}" y="{}" fill="#cf222e">{refused} refused: the queue is full</text>"##,
                y - 8
            );
        }
    }
    println!("</svg>");
    Ok(())
}
