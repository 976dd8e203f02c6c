//! The link replaces a bad connection by itself.
