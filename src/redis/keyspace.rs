//! The keys of one limiter's name on the server: calls to them, and what is remembered of the replies.

use std::sync::{Arc, Mutex};

use percent_encoding::{AsciiSet, CONTROLS, percent_encode, utf8_percent_encode};
use redis::{RedisError, RedisResult};
use tokio::time::Instant;

use super::key_cache::{CachedKey, KeyCache};
use super::link::{Deadline, Link};
use super::reply::Reply;
use super::script::ScriptCall;
use super::terms::Terms;
use crate::sync::lock;

/// Braces would choose a cluster's slot, and the percent sign must not be mistaken for an escape.
const ESCAPED_IN_KEY: &AsciiSet = &CONTROLS.add(b'{').add(b'}').add(b'%');
/// The first colon after the name must be the one that ends the name.
const ESCAPED_IN_NAME: &AsciiSet = &ESCAPED_IN_KEY.add(b':');

/// Each call gives `None` if the server does not answer.
pub(super) struct Keyspace {
    link: Link,
    /// What every key's name on the server starts with.
    pub(super) prefix: String,
    key_cache: Mutex<KeyCache>,
    last_failure: Mutex<Option<RedisError>>,
}

impl Keyspace {
    pub(super) fn new(link: Link, name: &str) -> Self {
        let prefix = format!("tickbucket:{}:", utf8_percent_encode(name, ESCAPED_IN_NAME));
        Self { link, prefix, key_cache: Mutex::default(), last_failure: Mutex::default() }
    }

    /// Asks the server for permits, and remembers a refusal.
    pub(super) async fn take(
        &self,
        key: &[u8],
        terms: &Terms,
        call: ScriptCall,
        deadline: Deadline,
    ) -> Option<Reply> {
        let reply = self.ask(key, Some(terms), call, deadline).await?;
        let cached = match reply.outcome {
            Err(denied) if denied.retry_after().is_some() => {
                self.cached_or_new(key, Instant::now())
            }
            _ => self.cached(key),
        };
        if let Some(cached) = cached {
            cached.remember(terms, &reply, Instant::now());
        }
        Some(reply)
    }

    /// Sends a charge, a refund or a pause, after which a remembered refusal is wrong.
    pub(super) async fn change(
        &self,
        key: &[u8],
        terms: Option<&Terms>,
        call: ScriptCall,
        deadline: Deadline,
    ) -> Option<Reply> {
        let forget_refusal = || self.cached(key).inspect(|cached| cached.forget_refusal());
        // Forgotten before the call as well as after it. The layer does not wait for a refund, so the
        // key's next try may come while the refund is under way, and must go to the server behind it.
        forget_refusal();
        let reply = self.ask(key, terms, call, deadline).await;
        forget_refusal();
        reply
    }

    pub(super) async fn look(
        &self,
        key: &[u8],
        terms: &Terms,
        deadline: Deadline,
    ) -> Option<Reply> {
        self.ask(key, Some(terms), ScriptCall::Look, deadline).await
    }

    pub(super) async fn delete(&self, key: &[u8], deadline: Deadline) -> Option<()> {
        let (name, mut command) = (self.name_of(key), redis::cmd("DEL"));
        command.arg(&name);
        self.note_failure(self.link.send(&name, &command, deadline).await)?;
        self.cached(key).inspect(|cached| cached.forget_refusal());
        Some(())
    }

    pub(super) fn cached(&self, key: &[u8]) -> Option<Arc<CachedKey>> {
        lock(&self.key_cache).get(key)
    }

    /// `None` if the cache is full.
    pub(super) fn cached_or_new(&self, key: &[u8], now: Instant) -> Option<Arc<CachedKey>> {
        lock(&self.key_cache).get_or_add(key, now)
    }

    pub(super) fn last_failure(&self) -> Option<String> {
        lock(&self.last_failure).as_ref().map(ToString::to_string)
    }

    async fn ask(
        &self,
        key: &[u8],
        terms: Option<&Terms>,
        call: ScriptCall,
        deadline: Deadline,
    ) -> Option<Reply> {
        self.note_failure(call.send(&self.link, &self.name_of(key), terms, deadline).await)
    }

    fn note_failure<T>(&self, reply: RedisResult<T>) -> Option<T> {
        reply.map_err(|error| *lock(&self.last_failure) = Some(error)).ok()
    }

    fn name_of(&self, key: &[u8]) -> String {
        let mut name = String::with_capacity(self.prefix.len() + key.len());
        name.push_str(&self.prefix);
        name.extend(percent_encode(key, ESCAPED_IN_KEY));
        name
    }
}
