use std::borrow::Borrow;
use std::hash::Hash;

/// What a call may name a key of type `K` by: the key itself, or what it borrows as, such as `str` for a
/// `String`. A call makes a `K` only to add a key. Every such type implements this already.
pub trait AsKey<K>: Hash + ToOwned<Owned = K> {
    /// Whether this names `key`.
    fn names(&self, key: &K) -> bool;
}

impl<K: Borrow<Q>, Q: Hash + Eq + ToOwned<Owned = K> + ?Sized> AsKey<K> for Q {
    #[inline]
    fn names(&self, key: &K) -> bool {
        key.borrow() == self
    }
}
