//! The quotas that scripts draw on.

/// Quotas that are worth changing between.
#[derive(Clone, Copy)]
pub struct Family {
    /// Sleeps and pauses are drawn on this scale.
    pub period_ms: u64,
    pub texts: &'static [&'static str],
}

/// Any key can have these. Those of a family share a period, so that they share counts.
/// Windows of two calendars differ in their allowance, which gives them their order in a plan.
pub const FOR_KEYS: &[Family] = &[
    SECONDS,
    SECONDS,
    MINUTES,
    MINUTES,
    HOURS,
    #[cfg(feature = "calendar")]
    DAYS,
    #[cfg(feature = "calendar")]
    MONTHS,
];

const SECONDS: Family = Family {
    period_ms: 1000,
    texts: &[
        "10/s",
        "12/s",
        "20/s",
        "20/s burst 5",
        "50/s burst 20",
        "7/s burst 40",
        "2000/s burst 5",
        "5/s fixed",
        "8/s fixed",
        "5/s leaky queue 30",
        "4/s smooth burst 8 initial 8",
    ],
};

const MINUTES: Family = Family {
    period_ms: 60_000,
    texts: &[
        "10/min",
        "12/min",
        "100/min",
        "100/min burst 5",
        "20/min burst 100",
        "at most 60/min burst 10",
        "10/min fixed",
        "30/min fixed",
    ],
};

const HOURS: Family = Family {
    period_ms: 3_600_000,
    texts: &["5/h", "100/h", "40/h fixed", "5/h fixed", "unlimited"],
};

#[cfg(feature = "calendar")]
const DAYS: Family = Family {
    period_ms: 86_400_000,
    texts: &[
        "12/day",
        "10/day fixed",
        "11/day fixed in Europe/Berlin",
        "25/day fixed in Europe/Berlin",
        "6/day fixed from 2027-01-01T09:30 in Asia/Kathmandu",
    ],
};

#[cfg(feature = "calendar")]
const MONTHS: Family = Family {
    period_ms: super::limit::MONTH_MS,
    texts: &[
        "20/month fixed",
        "50/month fixed",
        "21/month fixed from 2027-01-31 in America/New_York",
        "30/month fixed from 2030-03-15T12:00",
    ],
};

/// Only a plan can have these.
pub const COUNTING_CALLS: &[Family] = &[
    Family {
        period_ms: 1000,
        texts: &["3/s counts calls", "6/s burst 2 counts calls", "2/s fixed counts calls"],
    },
    Family {
        period_ms: 60_000,
        texts: &["4/min counts calls", "3/min fixed counts calls", "7/min fixed counts calls"],
    },
];

/// The slack gives a `RateLimiter` leases and batches.
pub const WITH_SLACK: Family = Family {
    period_ms: 1000,
    texts: &["100/s burst 200", "100/s burst 200 slack 3000ms", "1000/10s burst 200 slack 50ms"],
};

/// Only a `RateLimiter` can have all of these.
pub const NOT_FOR_KEYS: Family = Family {
    period_ms: 1000,
    texts: &["50/s smooth", "80/s warmup 1s", "90/s leaky queue 300", "60/s fixed", "70/s", "0/s"],
};
