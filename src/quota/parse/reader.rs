//! The words, numbers and separators that a quota's text is made of.

use crate::quota::QuotaError;

/// White space, or the byte-order mark that some editors put at the start of a file.
pub(crate) fn is_space(letter: char) -> bool {
    letter.is_whitespace() || letter == '\u{feff}'
}

/// What the text of a quota says that it counts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unit {
    Calls,
    Tokens,
    Bytes,
}

/// A place in the text. The other files of this folder add the methods that read larger parts.
#[derive(Clone, Copy)]
pub(super) struct Reader<'a> {
    pub(super) rest: &'a str,
    /// The first unit that the text has named so far.
    pub(super) unit: Option<Unit>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self { rest: text, unit: None }
    }

    /// The next number, without its underscores, if a number is next.
    pub(super) fn number(&mut self) -> Result<Option<String>, QuotaError> {
        let bytes = self.skip_separators().as_bytes();
        let digit_at = |at: usize| bytes.get(at).is_some_and(u8::is_ascii_digit);
        let mut end = 0;
        while let Some(byte) = bytes.get(end) {
            match byte {
                b'0'..=b'9' | b'.' | b'_' => {}
                b'+' | b'-' if end == 0 || bytes[end - 1].eq_ignore_ascii_case(&b'e') => {}
                b'e' | b'E' if end > 0 && (digit_at(end + 1) || digit_at(end + 2)) => {}
                b',' if digit_at(end + 1) => {
                    return Err(QuotaError::new(
                        "a comma in a number is ambiguous: write a decimal point (1.5) or an underscore (1_500)",
                    ));
                }
                _ => break,
            }
            end += 1;
        }
        let (digits, rest) = self.rest.split_at(end);
        if could_group_thousands(digits) {
            let (grouped, decimal) = (digits.replace('.', "_"), digits.trim_end_matches('0'));
            return Err(QuotaError::new(format_args!(
                "the point in {digits} could separate thousands: write {grouped} or {}",
                decimal.trim_end_matches('.')
            )));
        }
        self.rest = rest;
        Ok((end > 0).then(|| digits.replace('_', "")))
    }

    /// The next word, which is empty if something else is next.
    pub(super) fn word(&mut self) -> &'a str {
        let text = self.skip_separators();
        let in_word = |&(at, letter): &(usize, char)| {
            letter.is_alphabetic()
                || (matches!(letter, '-' | '_') && text[at + 1..].starts_with(char::is_alphabetic))
        };
        let end =
            text.char_indices().find(|letter| !in_word(letter)).map_or(text.len(), |(at, _)| at);
        self.rest = &text[end..];
        &text[..end]
    }

    pub(super) fn skip_word(&mut self, choices: &[&str]) -> bool {
        let before = self.rest;
        let found = choices.contains(&self.word().to_lowercase().as_str());
        if !found {
            self.rest = before;
        }
        found
    }

    /// The text up to the next space or separator, or up to a letter for which `also_ends` holds.
    pub(super) fn token(&mut self, also_ends: impl Fn(char) -> bool) -> &'a str {
        let text = self.rest.trim_start_matches(is_space);
        let ends = |letter| is_space(letter) || ";,=".contains(letter) || also_ends(letter);
        let (token, rest) = text.split_at(text.find(ends).unwrap_or(text.len()));
        self.rest = rest;
        token
    }

    pub(super) fn skip_slash(&mut self) -> bool {
        self.skip_separators().strip_prefix('/').inspect(|rest| self.rest = rest).is_some()
    }

    /// Skips spaces and punctuation, but no comma that could be part of a number.
    pub(super) fn skip_separators(&mut self) -> &'a str {
        loop {
            self.rest = self.rest.trim_start_matches(|c: char| is_space(c) || ";:=".contains(c));
            match self.rest.strip_prefix(',') {
                Some(rest) if !rest.starts_with(|c: char| c.is_ascii_digit()) => self.rest = rest,
                _ => return self.rest,
            }
        }
    }

    pub(super) fn expected(&self, what: &str) -> QuotaError {
        QuotaError::new(match self.rest.trim() {
            "" => format!("expected {what}, but the text ends"),
            found => format!("expected {what}, but found {found:?}"),
        })
    }
}

/// Whether `digits` is like `10.000` or `1.500`. `Display` may write `2.125`, but never a trailing zero.
fn could_group_thousands(digits: &str) -> bool {
    let Some((whole, fraction)) = digits.split_once('.') else { return false };
    let is_group =
        fraction.len() == 3 && fraction.parse::<u16>().is_ok_and(|group| group % 10 == 0);
    is_group && matches!(whole.parse(), Ok(1..=999_u16))
}

pub(super) fn float(digits: &str) -> Result<f64, QuotaError> {
    digits.parse().map_err(|_| QuotaError::new(format!("{digits:?} is not a number")))
}
