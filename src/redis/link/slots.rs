//! Which node of a cluster holds which keys.

use std::ops::RangeInclusive;

use redis::{RedisResult, Value, from_redis_value};

use super::failure;

const SLOTS: u16 = 16_384;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Address {
    pub(super) host: String,
    pub(super) port: u16,
}

pub(super) struct Shard {
    pub(super) slots: RangeInclusive<u16>,
    pub(super) master: Address,
    pub(super) replicas: Vec<Address>,
}

impl Address {
    /// A node that names no host means the one that it was reached at.
    fn told_by(teller: &Self, host: &str, port: u16) -> Self {
        let host = if matches!(host, "" | "?") { &teller.host } else { host };
        Self { host: host.trim_matches(['[', ']']).into(), port }
    }

    /// Reads the `host:port` of a redirection.
    pub(super) fn redirected_by(teller: &Self, text: &str) -> Option<Self> {
        let (host, port) = text.rsplit_once(':')?;
        Some(Self::told_by(teller, host, port.parse().ok()?))
    }
}

/// The cluster's CRC-16 of a key's name, which has no braces to choose a slot with.
pub(super) fn slot_of(name: &str) -> u16 {
    let shift = |crc: u16, _| if crc & 0x8000 == 0 { crc << 1 } else { (crc << 1) ^ 0x1021 };
    name.bytes().fold(0, |crc, byte| (0..8).fold(crc ^ (u16::from(byte) << 8), shift)) % SLOTS
}

/// Reads the reply to `CLUSTER SLOTS`.
pub(super) fn read_shards(teller: &Address, reply: Value) -> RedisResult<Vec<Shard>> {
    let shards = reply.as_sequence().and_then(|rows| {
        rows.iter().map(|row| read_shard(teller, row.as_sequence()?)).collect::<Option<Vec<_>>>()
    });
    shards.filter(|shards| !shards.is_empty()).ok_or_else(|| failure("the node knows no slots"))
}

fn read_shard(teller: &Address, row: &[Value]) -> Option<Shard> {
    let number = |value: &Value| from_redis_value::<u16>(value.clone()).ok();
    let address = |node: &Value| {
        let [host, port, ..] = node.as_sequence()? else { return None };
        let host = from_redis_value::<Option<String>>(host.clone()).ok()?.unwrap_or_default();
        Some(Address::told_by(teller, &host, number(port)?))
    };
    let [first, last, master, replicas @ ..] = row else { return None };
    Some(Shard {
        slots: number(first)?..=number(last)?,
        master: address(master)?,
        replicas: replicas.iter().filter_map(address).collect(),
    })
}
