//! As much of structured fields (RFC 9651) as the limit's headers need.

use std::cell::Cell;
use std::time::Duration;

use http::HeaderValue;

const MAX_INTEGER: u64 = 999_999_999_999_999;

thread_local! {
    /// The buffer of this thread's last list, which saves each response an allocation.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A list that is being written.
pub(super) struct List(Vec<u8>);

/// A number as text. It does without `write!`, which would cost more than the limiter's check does.
#[derive(Clone, Copy)]
pub(super) struct Integer {
    /// A byte for each of up to 15 digits. The first digit is in the lowest byte.
    digits: u128,
    length: usize,
}

impl From<u64> for Integer {
    #[inline]
    fn from(value: u64) -> Self {
        let (mut digits, mut length, mut rest) = (0, 0, value.min(MAX_INTEGER));
        while length == 0 || rest > 0 {
            digits = digits << 8 | u128::from(b'0' + (rest % 10) as u8);
            length += 1;
            rest /= 10;
        }
        Self { digits, length }
    }
}

impl Default for List {
    #[inline]
    fn default() -> Self {
        Self(SPARE.try_with(Cell::take).unwrap_or_default())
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

    #[inline]
    pub(super) fn parameter(&mut self, letter: u8, value: Integer) -> &mut Self {
        self.0.extend_from_slice(&[b';', letter, b'=']);
        let end = self.0.len() + value.length;
        // All 16 bytes are copied and then cut back, since a copy of fixed length needs no `memcpy` call.
        self.0.extend_from_slice(&value.digits.to_le_bytes());
        self.0.truncate(end);
        self
    }

    /// `None` for a list with no item, which is not sent.
    #[inline]
    pub(super) fn finish(mut self) -> Option<HeaderValue> {
        let value = HeaderValue::from_bytes(&self.0).ok().filter(|value| !value.is_empty());
        self.0.clear();
        let _thread_is_ending = SPARE.try_with(|spare| spare.set(self.0));
        value
    }
}

/// Printable ASCII as a structured field's string: in quotes, with quotes and backslashes escaped.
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
