//! Where a fixed window's boundaries lie, in microseconds of Unix time on the server's clock.

use crate::quota::{Calendar, Quota};

/// How many consecutive window starts the plan script stores, and reports, for a bucket.
pub(super) const LISTED_STARTS: usize = 8;

/// Windows are numbered with whole `f64`s, as in the scripts.
#[derive(Clone, Copy)]
pub(super) enum WindowStarts {
    Even {
        period_micros: f64,
    },
    Calendar(Calendar),
    /// Those of a window from an earlier plan, as the server listed them. Window 0 is the first.
    Listed([f64; LISTED_STARTS]),
}

impl WindowStarts {
    pub(super) fn of(quota: &Quota) -> Self {
        let period_micros = quota.period.as_nanos() as f64 / 1000.0;
        quota.calendar().map_or(Self::Even { period_micros }, Self::Calendar)
    }

    pub(super) fn window_at(&self, micros: f64) -> f64 {
        match self {
            Self::Even { period_micros } => (micros / period_micros).floor(),
            Self::Calendar(calendar) => {
                calendar.window_at((micros as u64).saturating_mul(1000)) as f64
            }
            Self::Listed(starts) => {
                let listed = starts.partition_point(|start| *start <= micros).saturating_sub(1);
                let beyond = ((micros - starts[listed]) / average_micros(starts)).floor();
                listed as f64 + if listed == LISTED_STARTS - 1 { beyond } else { beyond.min(0.0) }
            }
        }
    }

    pub(super) fn start_micros(&self, window: f64) -> f64 {
        match self {
            Self::Even { period_micros } => (window * period_micros).ceil(),
            Self::Calendar(calendar) => calendar.start_nanos(window as u64).div_ceil(1000) as f64,
            Self::Listed(starts) => {
                let listed = (window as usize).min(LISTED_STARTS - 1);
                starts[listed] + (window - listed as f64) * average_micros(starts)
            }
        }
    }

    /// The starts that the plan script needs to place any time from `from_micros` to `to_micros`, as
    /// little-endian doubles. They begin a window early, in case the server's clock is behind.
    pub(super) fn packed_starts(&self, from_micros: f64, to_micros: f64) -> Vec<u8> {
        let first = (self.window_at(from_micros) as u64).saturating_sub(1);
        let last = self.window_at(to_micros) as u64 + LISTED_STARTS as u64;
        (first..=last).flat_map(|window| self.start_micros(window as f64).to_le_bytes()).collect()
    }
}

fn average_micros(starts: &[f64; LISTED_STARTS]) -> f64 {
    (starts[LISTED_STARTS - 1] - starts[0]) / (LISTED_STARTS - 1) as f64
}
