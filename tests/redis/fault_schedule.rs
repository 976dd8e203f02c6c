//! Two instances behind a proxy that plants faults on a seeded schedule.
