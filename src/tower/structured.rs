//! As much of structured fields (RFC 9651) as the limit's headers need.

use std::time::Duration;

use http::HeaderValue;

const MAX_INTEGER: u64 = 999_999_999_999_999;
const MAX_DIGITS: usize = 15;
/// Enough for the usual two items.
const FIRST_CAPACITY_BYTES: usize = 96;

/// A list that is being written.
pub(super) struct List(Vec<u8>);

impl Default for List {
    #[inline]
    fn default() -> Self {
        Self(Vec::with_capacity(FIRST_CAPACITY_BYTES))
    }
}

impl List {
    #[inline]
    pub(super) fn item(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        if !self.0.is_empty() {
            self.0.extend_from_slice(b", ");
        }
        self.0.extend_from_slice(text.as_ref());
        self
    }

    /// Does without `write!`, which would cost more than the limiter's check does.
    #[inline]
    pub(super) fn parameter(&mut self, letter: u8, value: u64) -> &mut Self {
        let (mut digits, mut start, mut rest) =
            ([0; MAX_DIGITS], MAX_DIGITS, value.min(MAX_INTEGER));
        while start == MAX_DIGITS || rest > 0 {
            start -= 1;
            digits[start] = b'0' + (rest % 10) as u8;
            rest /= 10;
        }
        self.0.extend_from_slice(&[b';', letter, b'=']);
        self.0.extend_from_slice(&digits[start..]);
        self
    }

    /// `None` for a list with no item, which is not sent.
    #[inline]
    pub(super) fn finish(self) -> Option<HeaderValue> {
        HeaderValue::from_bytes(&self.0).ok().filter(|value| !value.is_empty())
    }
}

/// Printable ASCII as a string.
pub(super) fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

/// The items of a list, each with its parameters.
pub(super) fn items(list: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    split_outside_strings(list.as_bytes(), b',')
}

/// An item's string without its quotes, or its token.
pub(super) fn name_of(item: &[u8]) -> &[u8] {
    match split_outside_strings(item, b';').next().unwrap_or_default() {
        [b'"', string @ .., b'"'] => string,
        token => token,
    }
}

fn split_outside_strings(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let (mut in_string, mut is_escaped) = (false, false);
    let parts = text.split(move |byte| {
        in_string ^= *byte == b'"' && !is_escaped;
        is_escaped = in_string && *byte == b'\\' && !is_escaped;
        *byte == separator && !in_string
    });
    parts.map(<[u8]>::trim_ascii)
}

/// Rounds up, so that a client that waits as told does not come back too early.
#[inline]
pub(super) fn whole_seconds(wait: Duration) -> u64 {
    wait.as_secs().saturating_add(u64::from(wait.subsec_nanos() > 0)).min(MAX_INTEGER)
}
