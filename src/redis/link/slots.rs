//! Which node of a cluster holds which keys.

use std::sync::Arc;

use redis::{Value, from_redis_value_ref};

const SLOTS: u16 = 16_384;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Address {
    pub(super) host: Arc<str>,
    pub(super) port: u16,
}

/// A run of slots, and the nodes that hold them: the master, and then its replicas.
pub(super) struct SlotRange {
    pub(super) last_slot: u16,
    pub(super) nodes: Vec<Address>,
}

impl Address {
    /// Reads `host:port`. An IPv6 host may be in brackets.
    pub(super) fn read(text: &str) -> Option<Self> {
        let (host, port) = text.rsplit_once(':')?;
        Some(Self { host: host.trim_matches(['[', ']']).into(), port: port.parse().ok()? })
    }

    /// In an address that the node `teller` gave, an empty or unknown host means the teller's own.
    pub(super) fn told_by(self, teller: &Self) -> Self {
        let is_known = !matches!(&*self.host, "" | "?");
        if is_known { self } else { Self { port: self.port, ..teller.clone() } }
    }
}

/// The slot of a key, by the CRC-16 that the cluster uses. The cluster would hash only the part of a
/// name that is in braces, but braces in names are escaped, so the whole name counts.
pub(super) fn slot_of(name: &str) -> u16 {
    let shift = |crc: u16, _| if crc & 0x8000 == 0 { crc << 1 } else { (crc << 1) ^ 0x1021 };
    name.bytes().fold(0, |crc, byte| (0..8).fold(crc ^ (u16::from(byte) << 8), shift)) % SLOTS
}

/// Reads the reply to `CLUSTER SLOTS`: at least one range, in order, and each with a master.
pub(super) fn read_ranges(teller: &Address, reply: &Value) -> Option<Vec<SlotRange>> {
    let address = |node: &Value| {
        let [host, port, ..] = node.as_sequence()? else { return None };
        let host = from_redis_value_ref::<Option<String>>(host).ok()?.unwrap_or_default().into();
        Some(Address { host, port: from_redis_value_ref(port).ok()? }.told_by(teller))
    };
    let range = |row: &Value| {
        let [_first, last, master, replicas @ ..] = row.as_sequence()? else { return None };
        let nodes = [address(master)?].into_iter().chain(replicas.iter().filter_map(address));
        Some(SlotRange { last_slot: from_redis_value_ref(last).ok()?, nodes: nodes.collect() })
    };
    let mut ranges = reply.as_sequence()?.iter().map(range).collect::<Option<Vec<_>>>()?;
    ranges.sort_by_key(|range| range.last_slot);
    (!ranges.is_empty()).then_some(ranges)
}
