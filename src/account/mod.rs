//! What one key has used, apart from any plan.
//!
//! A key has a *count* for each period that it has used: one of calls and one of cost, for steady quotas
//! and for fixed windows. A caller brings a plan, and each quota of that plan is held against the counts of
//! its own period. So a key that has used 90 under `100/min` has used 90 under `10/min` too, and a change
//! of plan needs no conversion. A refusal and a look change nothing.
//!
//! `steady.rs` and `window.rs` have the rule for each kind of count, and `ledger.rs` has the verbs.
//! `src/redis` has a script that follows the same rules.

mod count;
mod ledger;
mod lone;
mod rows;
mod steady;
#[cfg(test)]
mod tests;
mod usage;
mod window;

pub(crate) use count::{Count, Now, Tally};
pub(crate) use ledger::Account;
pub use usage::Usage;
