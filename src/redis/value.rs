//! A key's value in the format `tb4`, as `script.lua` reads and writes it. `docs/redis.md` has the layout.

use crate::units::Timestamp;

pub(super) const VERSION: &[u8] = b"tb4 ";
/// The flags of a record's `kind`. Its slot is in the three bits between the last two.
pub(super) const COUNTS_CALLS: u8 = 1;
pub(super) const MONTHS: u8 = 2;
pub(super) const SLOT_STEP: u8 = 4;
pub(super) const WINDOW: u8 = 32;
/// The `period` of a record of calendar months is a multiple of this.
#[cfg(feature = "calendar")]
pub(super) const AVERAGE_MONTH: std::time::Duration = std::time::Duration::from_secs(2_629_746);
/// The end of a pause that holds until it is lifted.
pub(super) const FOREVER_MICROS: f64 = (1_u64 << 53) as f64;

/// All times are in microseconds of Unix time, on the server's clock.
#[derive(Clone, Default)]
pub(super) struct Value {
    /// Zero if the key has no pause to remember.
    pub(super) pause_end: f64,
    pub(super) mark: Mark,
    pub(super) records: Vec<Record>,
}

/// Keeps a waiter's `cost` from the callers of other instances that came after `since`, and whose plans have its `pace`.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    pub(super) instance: u32,
    pub(super) cost: f64,
    pub(super) pace: f64,
    since: f64,
    pub(super) end: f64,
}

/// One count. A steady count's permit is `period` units, rounded up, and a window's is one.
#[derive(Clone, Copy)]
pub(super) struct Record {
    pub(super) kind: u8,
    pub(super) period: f64,
    /// Never zero.
    pub(super) serial: u32,
    pub(super) used: f64,
    /// A steady count's last payment, or a window's end.
    pub(super) time: f64,
    /// The units that a steady count earns in a microsecond, or a window's allowance.
    pub(super) rate: f64,
    /// In units, the burst of the quota that has that rate. Zero for a window.
    pub(super) burst: f64,
    /// The fingerprint of a window's calendar, or zero.
    pub(super) calendar: u32,
    /// The length of the windows after this one, for callers who do not know its calendar. Zero is `period`.
    pub(super) next_seconds: u32,
}

/// Reads little-endian numbers from the front of some bytes.
pub(super) struct Reader<'a>(pub(super) &'a [u8]);

impl Value {
    /// `None` if the value is damaged.
    pub(super) fn read(bytes: &[u8]) -> Option<Self> {
        let (mut bytes, mut value) = (Reader(bytes.strip_prefix(VERSION)?), Self::default());
        if bytes.u8().filter(|has_hold| *has_hold <= 1)? == 1 {
            (value.pause_end, value.mark.instance) = (bytes.f64()?, bytes.u32()?);
            [value.mark.cost, value.mark.pace, value.mark.since, value.mark.end] = bytes.f64s()?;
            bytes.f64().filter(|check| *check == value.hold_check())?;
        }
        while !bytes.0.is_empty() {
            let (kind, period, serial) = (bytes.u8()?, bytes.f64()?, bytes.u32()?);
            let ([used, time, rate, burst], calendar) = (bytes.f64s()?, bytes.u32()?);
            let next_seconds = bytes.u32()?;
            let record =
                Record { kind, period, serial, used, time, rate, burst, calendar, next_seconds };
            bytes.f64().filter(|check| *check == record.check())?;
            value.records.push(record);
        }
        Some(value)
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let Mark { instance, cost, pace, since, end } = self.mark;
        let mut bytes = [VERSION, &[1]].concat();
        put(&mut bytes, &[self.pause_end], &[instance]);
        put(&mut bytes, &[cost, pace, since, end, self.hold_check()], &[]);
        for it in &self.records {
            bytes.push(it.kind);
            put(&mut bytes, &[it.period], &[it.serial]);
            put(
                &mut bytes,
                &[it.used, it.time, it.rate, it.burst],
                &[it.calendar, it.next_seconds],
            );
            put(&mut bytes, &[it.check()], &[]);
        }
        bytes
    }

    fn hold_check(&self) -> f64 {
        let Mark { instance, cost, pace, since, end } = self.mark;
        [self.pause_end, instance.into(), cost, pace, since, end]
            .iter()
            .map(|field| field + 1.0)
            .product()
    }
}

impl Record {
    pub(super) fn is_window(&self) -> bool {
        self.kind >= WINDOW
    }

    /// The factors are in the order of `seal` in the script, so that both round alike.
    fn check(&self) -> f64 {
        let Self { period, used, time, rate, burst, .. } = *self;
        let [kind, serial, calendar, next] =
            [self.kind.into(), self.serial, self.calendar, self.next_seconds].map(f64::from);
        let id = (kind + 1.0) * period * (period.fract() + 1.0) * serial * (burst + 1.0);
        id * (used + 1.0) * time * rate * (calendar + next + 1.0)
    }
}

impl Reader<'_> {
    pub(super) fn u8(&mut self) -> Option<u8> {
        self.take().map(u8::from_le_bytes)
    }

    pub(super) fn f64(&mut self) -> Option<f64> {
        self.take().map(f64::from_le_bytes)
    }

    pub(super) fn f64s<const N: usize>(&mut self) -> Option<[f64; N]> {
        (self.0.len() >= N * 8).then(|| [(); N].map(|()| self.f64().unwrap_or_default()))
    }

    fn u32(&mut self) -> Option<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (front, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*front)
    }
}

/// Appends some doubles and then some integers, little-endian.
pub(super) fn put(bytes: &mut Vec<u8>, doubles: &[f64], integers: &[u32]) {
    doubles.iter().for_each(|double| bytes.extend(double.to_le_bytes()));
    integers.iter().for_each(|integer| bytes.extend(integer.to_le_bytes()));
}

pub(super) fn timestamp(micros: f64) -> Timestamp {
    Timestamp::from_nanos((micros as u64).saturating_mul(1000))
}

/// Rounds up, and stops at [`FOREVER_MICROS`].
pub(super) fn micros(time: impl Into<Timestamp>) -> f64 {
    (time.into().as_nanos().div_ceil(1000) as f64).min(FOREVER_MICROS)
}
