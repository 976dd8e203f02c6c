use std::borrow::Borrow;
use std::hash::Hash;

/// What a call may name a key of type `K` by: the key itself, or what it borrows as, such as `str` for a
/// `String`. A call makes a `K` only to add a key.
///
/// Public verbs spell these bounds out, because only then does the compiler take a `&&u64` for a `&u64`.
pub(crate) trait AsKey<K>: Hash + ToOwned<Owned = K> {
    /// Whether this names `key`.
    fn names(&self, key: &K) -> bool;
}

impl<K: Borrow<Q>, Q: Hash + Eq + ToOwned<Owned = K> + ?Sized> AsKey<K> for Q {
    #[inline]
    fn names(&self, key: &K) -> bool {
        key.borrow() == self
    }
}
