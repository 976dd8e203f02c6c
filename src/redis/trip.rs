//! A call to the server. It fails with [`Reason::Unavailable`] if the server does not answer.

use std::sync::Arc;

use redis::{ErrorKind, RedisError};

use super::link::{Deadline, REST};
use super::memory::KeyMemory;
use super::old_formats;
use super::script::{self, Call, NEEDS_CONVERSION, REFUSED, Reply, Verb, WRONG_WINDOW};
use super::store::Key;
use super::value::{Value, timestamp};
use crate::account::{Account, Now};
use crate::clock::Clock;
use crate::error::{Denied, Reason};
use crate::plan::MAX_QUOTAS;
use crate::sync::lock;

/// How often the script may turn a call back unmade. That happens more than twice only if other instances
/// keep changing a value that this one has to rewrite.
const MAX_SENDINGS: usize = 12;

/// A change to a key's account that is made in this process, for [`Verb::Replace`].
type Edit<'a> = &'a (dyn Fn(&mut Account, Now) -> Result<(), Denied> + Sync);

impl Key {
    pub(super) fn memory(&self) -> Option<Arc<KeyMemory>> {
        lock(&self.store.instance.memories).by_name.get(&*self.name).cloned()
    }

    /// A memory that `is_needed` is made even if there are as many as there may be.
    pub(super) fn memory_or_new(&self, is_needed: bool) -> Option<Arc<KeyMemory>> {
        let it = &self.store.instance;
        let new = || KeyMemory::new(&self.plan, &it.clock, it.server_time(), it.number);
        lock(&it.memories).get_or_add(&self.name, it.clock.now(), is_needed, new)
    }

    /// Makes a call, and brings the key's memory up to date. A refusal starts a memory.
    pub(super) async fn call(&self, call: Call, edit: Option<Edit<'_>>) -> Result<Reply, Denied> {
        let reply = self.send(call, edit).await;
        let is_refused = reply.as_ref().is_ok_and(|reply| reply.is_refused);
        let memory = if is_refused { self.memory_or_new(false) } else { self.memory() };
        memory.inspect(|memory| memory.hear(reply.as_ref().ok(), call.sent));
        reply.inspect(|_| self.store.stand_in.server_answered())
    }

    pub(super) async fn delete(&self) -> Result<(), Denied> {
        let (link, deadline) = (&self.store.instance.link, Deadline::from_now(self.store.deadline));
        let deleted = link.send(&self.name, redis::cmd("DEL").arg(&self.name), deadline).await;
        deleted.map(drop).map_err(|error| self.fail(error))
    }

    /// Sends a call until the script makes it, which as a rule is at once. It is turned back if this instance
    /// has guessed the wrong window of a calendar, or if the value must be rewritten here: it has an old format,
    /// there is an `edit`, or a lone quota takes it over.
    async fn send(&self, mut call: Call, edit: Option<Edit<'_>>) -> Result<Reply, Denied> {
        let Self { store, name, plan } = self;
        let (instance, deadline) = (&store.instance, Deadline::from_now(store.deadline));
        let serial = instance.new_serial();
        call.serials.get_or_insert([serial; MAX_QUOTAS]);
        let (mut next, mut takes_over, mut swap) = (call, plan.is_lone(), Vec::new());
        for sendings_left in (0..MAX_SENDINGS).rev() {
            let bytes = next.to_bytes(plan, takes_over, (instance.number, instance.server_time()));
            let reply = script::run(&instance.link, name, &bytes, &swap, deadline).await;
            let reply = reply.map_err(|error| self.fail(error))?;
            let Some((verdict, [micros, batch], stored)) = script::split(&reply) else { break };
            let (now, is_refused) = (timestamp(micros), verdict == REFUSED);
            instance.set_server_time(now);
            if verdict == WRONG_WINDOW {
                continue;
            }

            let old = || old_formats::convert(stored, plan, micros, serial);
            let value = Value::read(stored).or_else(old).ok_or_else(|| unreadable(stored))?;
            if verdict != NEEDS_CONVERSION && next.verb != call.verb {
                (next, swap) = (call, Vec::new());
                continue;
            }
            if verdict != NEEDS_CONVERSION || call.verb == Verb::Look {
                return Ok(Reply { is_refused, now, batch_permits: batch as u64, value });
            }

            // A takeover is written by itself, so that it stands even if the call is then refused. If it keeps
            // losing to other instances' grants, the quota gets a count of its own. A receipt makes no takeover,
            // since it could give nothing back to the new count.
            let needs_count = call.cost > 0 && call.verb != Verb::Return;
            takes_over &= value.awaits_takeover(plan) && needs_count && sendings_left > 2;
            let mut account = value.account(plan, now);
            edit.map_or(Ok(()), |edit| edit(&mut account, Now::at(now)))?;
            let is_replaced = takes_over || edit.is_some();
            let new = if is_replaced { value.with_account(plan, &account, serial) } else { value };
            next = if is_replaced { Call::new(Verb::Replace, 0, 0) } else { call };
            swap = vec![stored.to_vec(), new.to_bytes()];
        }
        Err(self.fail((ErrorKind::UnexpectedReturnType, "the script did not make the call").into()))
    }

    fn fail(&self, error: RedisError) -> Denied {
        // Servers differ in how they wrap a script's error.
        let cause = error.to_string();
        if cause.contains("WRONGTYPE") || cause.contains("DAMAGED") {
            return Reason::DamagedState.into();
        }
        *lock(&self.store.instance.last_failure) = Some(cause);
        Denied::new(Reason::Unavailable, Some(REST))
    }
}

/// A value is of an unknown format if it starts with `tb`, the number of a later version, and a space.
fn unreadable(stored: &[u8]) -> Denied {
    let digits = stored.strip_prefix(b"tb").and_then(|rest| rest.split(|it| *it == b' ').next());
    let version = digits.and_then(|digits| str::from_utf8(digits).ok()?.parse::<u8>().ok());
    if version > Some(4) { Reason::UnknownFormat } else { Reason::DamagedState }.into()
}
