//! The promises that two limiters answer alike. Three checks make a record's calls again, with no
//! waits, on a plain limiter and on a twin that is treated in some other way. The fourth plays a
//! script from Redis again in process.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tickbucket::{Balance, Denied, Usage};

use super::fault::{ensure, excuse};
use super::limit::Terms;
use super::local;
use super::run::{self, Entry, What};
use super::script::{Door, Front, KEYS, Kind, Script};
use super::subject::{Answer, Call, Make, Reply, Subject, Verb, on_paused_time};

pub const PROMISES: [&str; 4] = [
    "a refusal or a look changes nothing",
    "a sweep changes nothing",
    "an export and a restore change nothing",
    "Rust and Lua agree",
];

/// A restored twin is followed for this many calls, and then another is made.
const CALLS_BETWEEN_RESTORES: usize = 12;

type Outcome = Result<Answer, Denied>;

/// `calls` are the judge's plain calls. `at` is kept at the number of the call in hand.
pub fn check(
    script: &Script,
    plans: &[Arc<Terms>],
    calls: &[Entry],
    make: Make<'_>,
    at: &mut usize,
) {
    let front = if script.front == Front::Direct { Front::Direct } else { Front::Trait };
    let script = &Script { front, max_keys: None, instances: 1, ..script.clone() };
    let has_slack = plans.iter().any(|terms| terms.limits[0].slack > 0);
    // A lease and a batch make an answer depend on when the clock was last read.
    if has_slack || script.kind == Kind::Redis {
        return;
    }
    on_paused_time(async |clock| {
        let mut quota = plans[0].limits[0].quota;
        let is_on_redis = script.kind.is_on_redis();

        let in_process = || match is_on_redis {
            true => local::subject(&Script { kind: Kind::Plans, ..script.clone() }, quota, &clock),
            false => make(script, quota, &clock),
        };
        let plain = in_process();
        let spared = (!is_on_redis).then(in_process);
        let swept = matches!(script.kind, Kind::Keyed | Kind::Plans).then(in_process);
        // The server's time starts when its subject is made, so that one is made now, and used again.
        let on_redis = is_on_redis.then(|| make(script, quota, &clock));
        let mut restored: Option<Rc<dyn Subject>> = None;

        for (index, Entry { ms, call, .. }) in calls.iter().enumerate() {
            let call = &Call { instance: 0, ..call.clone() };
            *at = call.number;
            let has_slept = *ms > clock.now_ms();
            tokio::time::advance(Duration::from_millis(ms - clock.now_ms())).await;
            // The permit that a row rounds may put the twin in debt, where a payment keeps a higher rate.
            if let Some(twin) = restored.as_ref().filter(|_| script.kind.takes_plans())
                && debts(twin, call).await != debts(&plain, call).await
            {
                excuse("an export and a restore change nothing");
                restored = None;
            }
            let expected = ask(&plain, call).await;

            let is_a_look = matches!(call.verb, Verb::Available | Verb::Balances);
            let is_refused = expected.is_err() && matches!(call.verb, Verb::Try(..));
            // Every third is still made, so that its answer can be compared.
            if let Some(spared) =
                spared.as_ref().filter(|_| !(is_a_look || is_refused) || index % 3 == 0)
            {
                let found = ask(spared, call).await;
                let is_same = agree(&expected, &found, Duration::ZERO);
                ensure!(is_same, "a refusal or a look changes nothing", "{expected:?}, {found:?}");
            }

            if let Some(swept) = &swept {
                if has_slept || index % 4 == 0 {
                    _ = ask(swept, &call.with(Verb::Sweep)).await;
                }
                let found = ask(swept, call).await;
                let is_same = agree(&expected, &found, Duration::ZERO);
                ensure!(is_same, "a sweep changes nothing", "{expected:?}, {found:?}");
            }

            // A receipt is for one limiter, and a change of quota scales the permit that was rounded.
            let parts = matches!(call.verb, Verb::Settle(..) | Verb::SetQuota);
            if let Some(twin) = restored.take().filter(|_| !parts)
                && ask(&twin, call).await.is_ok() == expected.is_ok()
            {
                let terms = &plans[index % plans.len()];
                let terms = if script.kind.takes_plans() { terms } else { &call.terms };
                compare_restored(&plain, &twin, &Call { terms: Arc::clone(terms), ..call.clone() })
                    .await;
                restored = Some(twin);
            }
            if matches!(call.verb, Verb::SetQuota) {
                quota = call.quota();
            }
            if (index % CALLS_BETWEEN_RESTORES == 0
                || calls.len() <= CALLS_BETWEEN_RESTORES && restored.is_none())
                && let Ok(Answer::Rows(rows)) = ask(&plain, &call.with(Verb::Export)).await
            {
                let twin = on_redis.clone().unwrap_or_else(|| make(script, quota, &clock));
                for key in (0..KEYS).filter(|_| is_on_redis) {
                    ask(&twin, &Call { key, ..call.with(Verb::Reset) }).await.unwrap();
                }
                // After a burst of zero, new keys start empty. A key that is not held has no row.
                let stranger = &Call { key: KEYS, ..call.with(Verb::Available) };
                if script.kind == Kind::Keyed
                    && ask(&plain, stranger).await != ask(&twin, stranger).await
                {
                    excuse("an export and a restore change nothing");
                    continue;
                }
                // A row is safe to repeat, and goes through text as a stored one does.
                for (key, row) in rows.iter().chain(&rows) {
                    let quota = row.quota().to_string().parse().unwrap();
                    let verb = Verb::Restore(Usage::new(quota, row.permits(), row.at()).unwrap());
                    ask(&twin, &Call { key: *key, ..call.with(verb) }).await.unwrap();
                }
                let plans =
                    if script.kind.takes_plans() { plans } else { &[Arc::clone(&call.terms)] };
                for (key, terms) in (0..KEYS).flat_map(|key| plans.iter().map(move |it| (key, it)))
                {
                    compare_restored(
                        &plain,
                        &twin,
                        &Call { key, terms: Arc::clone(terms), ..call.clone() },
                    )
                    .await;
                }
                restored = Some(twin);
            }
        }
    });
}

/// Plays the script again in process, waiters and all, and compares the answers with those from Redis.
pub fn compare_with_rust(
    script: &Script,
    plans: &[Arc<Terms>],
    record: &[Entry],
    plain_calls: &[Entry],
    at: &mut usize,
) {
    if script.instances > 1 || (script.kind == Kind::Redis && !script.has_one_count()) {
        return;
    }
    let mut in_rust = Vec::new();
    let make = |script: &Script, quota, clock: &_| -> Rc<dyn Subject> {
        let plans = local::subject(&Script { kind: Kind::Plans, ..script.clone() }, quota, clock);
        if script.kind == Kind::Redis { Rc::new(PlanOfOne(plans)) } else { plans }
    };
    run::play(script, plans, &make, &mut in_rust);
    let mut has_neglected = false;
    for (index, Entry { ms, call, what }) in record.iter().enumerate() {
        has_neglected |= matches!(what, What::Neglected(_));
        let What::Answered(answer) = what else { continue };

        *at = call.number;
        let twin_index = in_rust.iter().rposition(|it| it.call.number == call.number).unwrap_or(0);
        let twin = &in_rust[twin_index];
        // A claim's refusal and a waiter's name only a forecast, which need not be the same.
        let is_forecast =
            answer.is_err() && !plain_calls.iter().any(|it| it.call.number == call.number);
        let rounding = if is_forecast { Duration::MAX } else { Duration::from_micros(2) };
        // Waiters that go at one instant may do so in any order, which their receipts would show.
        let is_a_grant = |it: &&Entry| {
            it.ms == *ms
                && matches!((it.call.verb, &it.what), (Verb::Wait(_), What::Answered(Ok(_))))
        };
        let is_in_a_crowd = matches!(call.verb, Verb::Wait(_))
            && answer.is_ok()
            && record.iter().filter(is_a_grant).count() > 1;
        let agrees =
            |own: &Outcome| if is_in_a_crowd { own.is_ok() } else { agree(own, answer, rounding) };
        let is_same = twin.ms == *ms && matches!(&twin.what, What::Answered(own) if agrees(own));
        // A waiter on Redis looks again at each reply, and so may see sooner that it cannot be served.
        let own_moment = moment(record, index);
        let is_refused_sooner = matches!(call.verb, Verb::Wait(_))
            && answer.is_err()
            && (record[index - 1].call.number != call.number || record[index - 1].ms < *ms)
            && (own_moment < moment(&in_rust, twin_index) || matches!(twin.what, What::Dropped));
        if is_refused_sooner {
            return excuse("Rust and Lua agree");
        }
        // Just when a waiter that is not polled is passed is not promised.
        ensure!(unless has_neglected, is_same, "Rust and Lua agree", "in Rust:\n{twin}");
    }
}

/// When an entry was made: its time, and the number of the last call that had begun.
fn moment(record: &[Entry], index: usize) -> (u64, Option<usize>) {
    (record[index].ms, record[..=index].iter().map(|entry| entry.call.number).max())
}

/// A plan limiter that stands for a `RedisLimiter`. A refused try moves a key's waiters, as `set_quota` does.
struct PlanOfOne(Rc<dyn Subject>);

impl Subject for PlanOfOne {
    fn call(self: Rc<Self>, call: Call) -> Reply {
        Box::pin(async move {
            if !matches!(call.verb, Verb::SetQuota) {
                return ask(&self.0, &call).await;
            }
            for key in 0..KEYS {
                _ = ask(&self.0, &Call { key, ..call.with(Verb::Try(u64::MAX, Door::Plain)) })
                    .await;
            }
            Ok(Answer::Done)
        })
    }
}

async fn ask(subject: &Rc<dyn Subject>, call: &Call) -> Outcome {
    Rc::clone(subject).call(call.clone()).await
}

/// Whether the key is in debt, under each quota of the call's plan.
async fn debts(subject: &Rc<dyn Subject>, call: &Call) -> Vec<bool> {
    match ask(subject, &call.with(Verb::Balances)).await {
        Ok(Answer::Balances(balances)) => balances.iter().map(|it| it.debt() > 0).collect(),
        other => panic!("{other:?} has no balances"),
    }
}

/// The restored twin has what the plain limiter has, less at most the permit that a row rounds.
async fn compare_restored(plain: &Rc<dyn Subject>, twin: &Rc<dyn Subject>, call: &Call) {
    let remaining = async |subject| match ask(subject, &call.with(Verb::Balances)).await {
        Ok(Answer::Balances(balances)) => balances.iter().map(Balance::remaining).collect(),
        _ => match ask(subject, &call.with(Verb::Available)).await {
            Ok(Answer::Count(count)) => vec![count],
            other => panic!("{other:?} is not a count"),
        },
    };
    let (had, has): (Vec<u64>, Vec<u64>) = (remaining(plain).await, remaining(twin).await);
    ensure!(
        had.iter().zip(&has).all(|(had, has)| matches!(had.checked_sub(*has), Some(0 | 1))),
        "an export and a restore change nothing",
        "under plan {}, key {} has {has:?} and not {had:?}",
        call.terms.index,
        call.key
    );
}

/// Whether all whole permits are equal, and all times are equal to within `rounding`.
fn agree(a: &Outcome, b: &Outcome, rounding: Duration) -> bool {
    let is_close = |a: Option<Duration>, b: Option<Duration>| {
        a.zip(b).map_or(a == b, |(a, b)| a.abs_diff(b) <= rounding)
    };
    let is_same = |(a, b): (&Balance, &Balance)| {
        (a.remaining(), a.debt(), a.used()) == (b.remaining(), b.debt(), b.used())
            && is_close(Some(a.next_after()), Some(b.next_after()))
            && is_close(Some(a.full_after()), Some(b.full_after()))
            && is_close(a.window_ends_after(), b.window_ends_after())
    };
    match (a, b) {
        (Ok(Answer::Balances(a)), Ok(Answer::Balances(b)))
        | (Ok(Answer::Spent { balances: a, .. }), Ok(Answer::Spent { balances: b, .. })) => {
            a.len() == b.len() && a.iter().zip(b).all(is_same)
        }
        (Err(a), Err(b)) => a.reason() == b.reason() && is_close(a.retry_after(), b.retry_after()),
        _ => a == b,
    }
}
