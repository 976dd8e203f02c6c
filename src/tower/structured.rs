//! As much of structured fields (RFC 9651) as the limit's headers need.

use std::time::Duration;

use http::HeaderValue;

const MAX_INTEGER: u64 = 999_999_999_999_999;

/// A number as text, with a byte for each of up to 15 digits. The first digit is in the lowest byte, and
/// unused bytes are zero. This does without `write!`, which would cost more than the limiter's check does.
#[inline]
pub(super) fn digits(value: u64) -> u128 {
    let (mut digits, mut rest) = (0, value.min(MAX_INTEGER));
    while digits == 0 || rest > 0 {
        digits = digits << 8 | u128::from(b'0' + (rest % 10) as u8);
        rest /= 10;
    }
    digits
}

/// Appends a parameter such as `;r=5`, given its value's [`digits`].
#[inline]
pub(super) fn push_parameter(list: &mut Vec<u8>, letter: u8, digits: u128) {
    list.extend_from_slice(&[b';', letter, b'=']);
    // All 16 bytes are copied and then cut back, since a copy of fixed length needs no `memcpy` call.
    list.extend_from_slice(&digits.to_le_bytes());
    list.truncate(list.len() - digits.leading_zeros() as usize / 8);
}

/// Appends an item, to which parameters may then be added.
#[inline]
pub(super) fn push_item(list: &mut Vec<u8>, item: &[u8]) {
    if !list.is_empty() {
        list.extend_from_slice(b", ");
    }
    list.extend_from_slice(item);
}

/// `None` for a list with no item, which is not sent.
#[inline]
pub(super) fn field(list: &[u8]) -> Option<HeaderValue> {
    HeaderValue::from_bytes(list).ok().filter(|value| !value.is_empty())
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
