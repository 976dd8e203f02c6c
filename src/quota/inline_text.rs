//! An error's message where there is no allocator.

use core::{fmt, str};

/// The longest message that a constructor or `prepare` writes has about 150 bytes.
const CAPACITY_BYTES: usize = 160;

#[derive(Clone, PartialEq, Eq)]
pub(super) struct InlineText {
    bytes: [u8; CAPACITY_BYTES],
    length: u8,
}

impl InlineText {
    pub(super) fn as_str(&self) -> &str {
        // Only whole strings are ever appended.
        str::from_utf8(&self.bytes[..self.length.into()]).unwrap_or_default()
    }
}

impl Default for InlineText {
    fn default() -> Self {
        Self { bytes: [0; CAPACITY_BYTES], length: 0 }
    }
}

impl fmt::Write for InlineText {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let free = self.bytes[self.length.into()..].get_mut(..text.len()).ok_or(fmt::Error)?;
        free.copy_from_slice(text.as_bytes());
        self.length += text.len() as u8;
        Ok(())
    }
}

impl fmt::Debug for InlineText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

#[test]
fn text_that_does_not_fit_is_left_off_whole() {
    use fmt::Write;
    let mut text = InlineText::default();
    assert_eq!(write!(text, "{:-<1$}", 2, CAPACITY_BYTES - 1), Ok(()));
    assert_eq!((text.write_str("µ"), text.write_str("s")), (Err(fmt::Error), Ok(())));
    assert_eq!(text.as_str(), format!("2{}s", "-".repeat(CAPACITY_BYTES - 2)));
}
