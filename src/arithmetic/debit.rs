//! Undoing a charge whose permits were never used, without ever adding a grant.

use super::{Reading, State, Version};

/// What one charge did to the state, kept so that it can be undone.
#[derive(Clone, Copy)]
pub(crate) struct Debit {
    version: Version,
    before: State,
    pub(crate) after: State,
}

impl Reading<'_> {
    pub(crate) fn debit(&self, after: State) -> Debit {
        Debit { version: self.rules.version, before: self.settled(), after }
    }

    /// The state from before `debit`, which must be the last thing that changed the bucket.
    pub(crate) fn undone(&self, debit: &Debit) -> Option<State> {
        (self.rules.version == debit.version)
            .then(|| self.rules.read(debit.before, self.tick).settled())
    }
}
