//! The manual: a page for each job, with a program that does the job.
//!
//! These modules hold only text, and exist only in the documentation.
//!
//! | Page | Covers |
//! |---|---|
//! | [Quotas and policies](quotas) | choosing a policy, quotas as text, which limiter has which verb, clocks, limits |
//! | [Recipes](recipes) | a top-up, a metered API, a crawler, a shared link, a ban, actix-web, any limiter, the move to Redis |
//! | [Coming from Guava or governor](migrating) | their calls and ours, and each difference |
//! | [Bare buckets](buckets) | a limit in 8 bytes, and throttling a log line |
//! | [Waiting](waiting) | async waiting, several limits at once, and throttled I/O |
//! | [Keys](keyed) | a limit for each user or address, and the cap on keys |
//! | [Plans](plans) | several quotas a key, upgrades, and keeping usage through a restart |
//! | [Billing](billing) | calendar months, balances and receipts |
//! | [HTTP and gRPC](http) | the tower layers, proxies, headers, logs and metrics |
//! | [Redis](redis) | one limit across machines, failure, and upgrades |
//! | [Connecting to Redis](redis_connections) | clusters, Sentinel, TLS and reconnecting |
//! | [Platforms](platforms) | other executors, `no_std`, WebAssembly, your own clock |
//! | [Design](design) | the contract, and how the limiters keep it |
//! | [Performance](performance) | every figure, with its command |
//! | [Verification](verification) | each guarantee, and the check behind it |
//!
//! # Files in the repository
//!
//! The manual also names examples, tests and benchmarks, such as `examples/plans`. Those are files of
//! tickbucket's git repository. To read or run them, use a checkout.

// A page ends with the definitions of its links, as paths for a git host. `links.md` defines the same
// labels for rustdoc, and comes first because the first definition wins. `tests/links.rs` writes both.
macro_rules! pages {
    ($($module:ident: $path:literal,)*) => {$(
        #[doc = include_str!("links.md")]
        #[doc = include_str!($path)]
        pub mod $module {}
    )*};
}

pages! {
    billing: "../../docs/billing.md",
    buckets: "../../docs/buckets.md",
    design: "../../docs/design.md",
    http: "../../docs/http.md",
    keyed: "../../docs/keyed.md",
    migrating: "../../docs/migrating.md",
    performance: "../../docs/performance.md",
    plans: "../../docs/plans.md",
    platforms: "../../docs/platforms.md",
    quotas: "../../docs/quotas.md",
    recipes: "../../docs/recipes.md",
    redis_connections: "../../docs/redis-connections.md",
    redis: "../../docs/redis.md",
    verification: "../../docs/verification.md",
    waiting: "../../docs/waiting.md",
}
