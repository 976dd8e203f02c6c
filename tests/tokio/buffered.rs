//! The price of taking nothing for a waiter that is not polled.

use futures_util::{StreamExt, stream};
use tokio::time::Instant;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_long_buffer_whose_consumer_also_waits_needs_a_burst_of_ten_for_the_whole_rate() {
    for (burst, least_percent) in [(1, 40), (10, 99)] {
        let (limiter, start) = (limiter(&format!("1000/s burst {burst}")), Instant::now());
        let mut waits = stream::iter(0..300).map(|_| limiter.acquire_async(1)).buffered(100);
        while let Some(wait) = waits.next().await {
            wait.and(limiter.acquire_async(1).await).unwrap();
        }
        let percent = 600 * 100 / start.elapsed().as_millis();
        assert!(percent >= least_percent, "burst {burst}: {percent} %");
    }
}
