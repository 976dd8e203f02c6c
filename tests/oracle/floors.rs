//! How often each check must run. One that is nearly always excused looks the same as one that passes.

use std::collections::BTreeMap;

use super::fault::Tally;
use super::script::Kind;

/// The fewest runs in 100 scripts, for each [`Kind`] in its order. Each is about half of what is usual.
/// Zero is for a limiter that lacks the verb.
#[rustfmt::skip]
const FLOORS: &[(&str, [u64; 5])] = &[
    ("Rust and Lua agree",                         [   0,    0,    0,  800, 1000]),
    ("`available` is true",                        [ 500,  500,  400,  500,  400]),
    ("`max_wait` holds",                           [ 100,   50,   70,   40,   70]),
    ("`retry_after` is true",                      [ 400,  400,  500,  400,  400]),
    ("`used` is true",                             [  70,  100,  600,  200,  400]),
    ("a caller gets what it is owed",              [ 400,  400,  500,  400,  400]),
    ("a change of plan mints nothing",             [   0,    0, 1000,    0, 1000]),
    ("a hopeless wait is refused at once",         [ 100,   50,   70,   40,   70]),
    ("a pause holds",                              [ 200,  100,  100,   80,   90]),
    ("a receipt is true",                          [  90,  100,  300,  200,  200]),
    ("a refusal has a cause",                      [ 700,  700,  700,  600,  700]),
    ("a refusal or a look changes nothing",        [1000, 2000, 2000,    0,    0]),
    ("a sweep changes nothing",                    [   0, 2000, 2000,    0,    0]),
    ("a sweep forgets the full keys",              [   0,   80,   80,    0,    0]),
    ("a wait that can be served is not refused",   [  30,   40,   30,   50,   40]),
    ("an export and a restore change nothing",     [   0, 2000, 3000,    0, 3000]),
    ("balances are true",                          [ 200,  200, 1000,  400,  800]),
    ("never early",                                [ 900,  900,  900,  700,  800]),
    ("no waiter is late",                          [ 300,  400,  400,  500,  400]),
    ("no waiter spins",                            [1000, 1000, 1000, 4000, 4000]),
    ("tenants take turns",                         [ 200,  200,  300,  200,  200]),
    ("the cap holds",                              [   0,  600,  800,    0,    0]),
    ("tries cannot starve a waiter",               [  20,   40,   20,   20,    9]),
    ("waiters go in order",                        [2000, 2000, 2000,  800,  800]),
];

pub fn check(kind: Kind, scripts: u64, tallies: &BTreeMap<&str, Tally>) {
    for promise in tallies.keys() {
        assert!(FLOORS.iter().any(|floor| floor.0 == *promise), "\"{promise}\" has no floor");
    }
    for (promise, floors) in FLOORS {
        let ran = tallies.get(promise).map_or(0, |tally| tally.ran);
        assert!(100 * ran >= floors[kind as usize] * scripts, "\"{promise}\" ran only {ran} times");
    }
    // It counts each waiter that had to wait, and was polled whenever it was woken.
    let Tally { ran, excused } = tallies["no waiter is late"];
    assert!(ran >= excused, "the check for lateness reaches under half of the waiters");
}
