//! Which node of a cluster holds which keys.

use std::ops::RangeInclusive;

use redis::{RedisResult, Value, from_redis_value};

use super::message::failure;

const SLOTS: u16 = 16_384;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct NodeAddress {
    pub(super) host: String,
    pub(super) port: u16,
}

/// A run of slots, and the nodes that hold them.
pub(super) struct SlotRange {
    pub(super) slots: RangeInclusive<u16>,
    pub(super) master: NodeAddress,
    pub(super) replicas: Vec<NodeAddress>,
}

impl NodeAddress {
    /// An address that the node `teller` gave. An empty or unknown host means the teller's own host.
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

/// The slot of a key, by the CRC-16 that the cluster uses. The cluster would hash only the part of a
/// name that is in braces, but `keyspace.rs` escapes braces, so the whole name counts.
pub(super) fn slot_of(name: &str) -> u16 {
    let shift = |crc: u16, _| if crc & 0x8000 == 0 { crc << 1 } else { (crc << 1) ^ 0x1021 };
    name.bytes().fold(0, |crc, byte| (0..8).fold(crc ^ (u16::from(byte) << 8), shift)) % SLOTS
}

/// Reads the reply to `CLUSTER SLOTS`.
pub(super) fn read_ranges(teller: &NodeAddress, reply: Value) -> RedisResult<Vec<SlotRange>> {
    let ranges = reply.as_sequence().and_then(|rows| {
        rows.iter().map(|row| read_range(teller, row.as_sequence()?)).collect::<Option<Vec<_>>>()
    });
    ranges.filter(|ranges| !ranges.is_empty()).ok_or_else(|| failure("the node knows no slots"))
}

fn read_range(teller: &NodeAddress, row: &[Value]) -> Option<SlotRange> {
    let number = |value: &Value| from_redis_value::<u16>(value.clone()).ok();
    let address = |node: &Value| {
        let [host, port, ..] = node.as_sequence()? else { return None };
        let host = from_redis_value::<Option<String>>(host.clone()).ok()?.unwrap_or_default();
        Some(NodeAddress::told_by(teller, &host, number(port)?))
    };
    let [first, last, master, replicas @ ..] = row else { return None };
    Some(SlotRange {
        slots: number(first)?..=number(last)?,
        master: address(master)?,
        replicas: replicas.iter().filter_map(address).collect(),
    })
}
