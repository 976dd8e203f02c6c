//! A plan as text, and back.

use std::fmt;
use std::str::FromStr;

use super::Plan;
use crate::quota::{Quota, QuotaError, Unit, is_space, read_with_unit, starts_with_setting};

const MAX_TEXT_BYTES: usize = 4096;
/// A semicolon, and what ends a line on any system.
const SEPARATORS: [char; 6] = [';', '\n', '\r', '\u{85}', '\u{2028}', '\u{2029}'];

impl FromStr for Plan {
    type Err = QuotaError;

    /// Reads text such as `10/s; 1000/day fixed`, of up to 4,096 bytes. Any one quota's text is a plan.
    ///
    /// In a plan that names both requests and tokens or bytes, such as `60 rpm; 40000 tpm`, the quotas
    /// of requests [count calls](Quota::counting_calls).
    fn from_str(text: &str) -> Result<Self, QuotaError> {
        if text.len() > MAX_TEXT_BYTES {
            let range = format!("at most {MAX_TEXT_BYTES} bytes");
            return Err(QuotaError::out_of_range("plan text length", text.len(), range));
        }
        // One quota's text may itself have semicolons and line breaks between any of its words.
        let whole = text.parse::<Quota>();
        let parts = parts(text);
        if whole.is_ok() || parts.len() < 2 {
            return Self::new([whole?]);
        }
        let read = |(number, part): (usize, &String)| {
            read_with_unit(part)
                .and_then(|(quota, unit)| quota.check_forgettable().map(|()| (quota, unit)))
                .map_err(|cause| {
                    QuotaError::new(format_args!("part {number} of the plan: {cause}"))
                })
        };
        let quotas = (1..).zip(&parts).map(read).collect::<Result<Vec<_>, _>>()?;
        let names_cost =
            quotas.iter().any(|(_, unit)| matches!(unit, Some(Unit::Tokens | Unit::Bytes)));
        Self::new(quotas.into_iter().map(|(quota, unit)| match unit {
            Some(Unit::Calls) if names_cost => quota.counting_calls(),
            _ => quota,
        }))
    }
}

/// The text of each quota. In `10/s; burst 5; 1000/day` the burst belongs to the quota before it.
fn parts(text: &str) -> Vec<String> {
    let mut parts: Vec<String> = Vec::new();
    for piece in
        text.split(SEPARATORS).filter(|piece| piece.contains(|letter: char| !is_space(letter)))
    {
        match parts.last_mut() {
            Some(last) if starts_with_setting(piece) => last.extend([" ", piece]),
            _ => parts.push(piece.into()),
        }
    }
    parts
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "";
        self.quotas()
            .iter()
            .try_for_each(|quota| write!(f, "{}{quota}", std::mem::replace(&mut separator, "; ")))
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({self})")
    }
}
