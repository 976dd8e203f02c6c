//! A key's hash, which picks both its shard and its slot in that shard's table.

use std::hash::{BuildHasher, Hash, Hasher};

/// An odd number with no pattern in its bits: 2⁶⁴ over the golden ratio.
const SPREADER: u128 = 0x9e37_79b9_7f4a_7c15;

/// The hash is spread over all 64 bits, even if the hasher fills only some of them.
#[inline(always)]
pub(super) fn hash_key<Q: Hash + ?Sized>(hasher: &impl BuildHasher, key: &Q) -> u64 {
    let mut joining = TagJoining { inner: hasher.build_hasher(), tag: None };
    key.hash(&mut joining);
    let spread = u128::from(joining.flushed().finish()) * SPREADER;
    (spread >> u64::BITS) as u64 ^ spread as u64
}

/// Joins an enum's tag and a `u32` after it into one write, and passes every other write on as it is.
///
/// An `IpAddr` writes a tag of eight bytes, and then the four bytes of an IPv4 address. SipHash pays for
/// each write, and for each eight bytes, so five bytes in one write cost it a third less.
struct TagJoining<H> {
    inner: H,
    /// A tag that has not been written yet.
    tag: Option<u8>,
}

impl<H: Hasher> TagJoining<H> {
    #[inline]
    fn flushed(&mut self) -> &mut H {
        if let Some(tag) = self.tag.take() {
            self.inner.write_isize(tag.into());
        }
        &mut self.inner
    }
}

macro_rules! pass_on {
    ($($write:ident: $value:ty),*) => {$(
        #[inline]
        fn $write(&mut self, value: $value) {
            self.flushed().$write(value);
        }
    )*};
}

impl<H: Hasher> Hasher for TagJoining<H> {
    pass_on!(write: &[u8], write_u8: u8, write_u16: u16, write_u64: u64, write_u128: u128);
    pass_on!(write_usize: usize, write_i8: i8, write_i16: i16, write_i32: i32, write_i64: i64);
    pass_on!(write_i128: i128);

    #[inline]
    fn write_isize(&mut self, value: isize) {
        self.flushed();
        match u8::try_from(value) {
            Ok(tag) => self.tag = Some(tag),
            Err(_) => self.inner.write_isize(value),
        }
    }

    #[inline]
    fn write_u32(&mut self, value: u32) {
        match self.tag.take() {
            Some(tag) => {
                self.inner.write(&(u64::from(value) << 8 | u64::from(tag)).to_le_bytes()[..5])
            }
            None => self.inner.write_u32(value),
        }
    }

    fn finish(&self) -> u64 {
        self.inner.finish()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::hash::RandomState;
    use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

    use super::hash_key;

    #[test]
    fn every_tag_and_every_byte_reaches_the_hash() {
        let hasher = RandomState::new();
        let numbers = (0..u32::BITS).map(|bit| 1 << bit).chain([0]);
        let keys = numbers.flat_map(|number: u32| {
            let (v4, v6) = (Ipv4Addr::from(number), Ipv6Addr::from(u128::from(number)));
            let addresses = [IpAddr::V4(v4), IpAddr::V6(v6)];
            addresses
                .into_iter()
                .flat_map(|address| [None, Some(Ok(())), Some(Err(()))].map(|tags| (address, tags)))
        });
        let hashes: HashSet<u64> = keys.map(|key| hash_key(&hasher, &key)).collect();
        assert_eq!(hashes.len(), 33 * 2 * 3);
    }
}
