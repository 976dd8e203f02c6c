//! Compiles and runs the code in the manual.

#[cfg(all(doctest, feature = "calendar", feature = "redis", feature = "tonic"))]
mod pages {
    #[doc = include_str!("../docs/billing.md")]
    mod billing {}
    #[doc = include_str!("../docs/buckets.md")]
    mod buckets {}
    #[doc = include_str!("../docs/design.md")]
    mod design {}
    #[doc = include_str!("../docs/http.md")]
    mod http {}
    #[doc = include_str!("../docs/keyed.md")]
    mod keyed {}
    #[doc = include_str!("../docs/migrating.md")]
    mod migrating {}
    #[doc = include_str!("../docs/performance.md")]
    mod performance {}
    #[doc = include_str!("../docs/plans.md")]
    mod plans {}
    #[doc = include_str!("../docs/platforms.md")]
    mod platforms {}
    #[doc = include_str!("../docs/quotas.md")]
    mod quotas {}
    #[doc = include_str!("../docs/recipes.md")]
    mod recipes {}
    #[doc = include_str!("../docs/redis.md")]
    mod redis {}
    #[doc = include_str!("../docs/redis-connections.md")]
    mod redis_connections {}
    #[doc = include_str!("../docs/verification.md")]
    mod verification {}
    #[doc = include_str!("../docs/waiting.md")]
    mod waiting {}
}
