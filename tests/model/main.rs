//! Seeded random trials against an exact model. `TRIALS=100000` runs more of them.

mod bare;
mod exact;
mod settings;
mod trial;

use settings::Choices;
use trial::Checked;

impl Choices for fastrand::Rng {
    fn below(&mut self, end: u64) -> u64 {
        self.u64(..end)
    }
}

fn trials(default: u64) -> u64 {
    std::env::var("TRIALS").map_or(default, |text| text.trim().parse().unwrap())
}

fn run_trials(warm_up: bool, default_trials: u64) {
    let trials = trials(default_trials);
    let mut total = Checked::default();
    for seed in 0..trials {
        let checked = trial::run(&mut fastrand::Rng::with_seed(seed), warm_up, 60);
        total.grants += checked.grants;
        total.waits += checked.waits;
        total.changes += checked.changes;
    }
    assert!(
        total.grants > 5 * trials && total.waits > 5 * trials && total.changes > trials / 2,
        "{total:?}"
    );
}

#[test]
fn buckets_keep_the_contract() {
    run_trials(false, 1500);
}

#[test]
fn warm_up_keeps_to_guavas_formula() {
    run_trials(true, 300);
}

#[test]
fn bare_buckets_keep_the_contract_with_timestamps_in_any_order() {
    let trials = trials(1000);
    let counts = (0..trials).map(|seed| bare::run(&mut fastrand::Rng::with_seed(seed), 60));
    let (grants, waits) = counts.fold((0, 0), |all, one| (all.0 + one.0, all.1 + one.1));
    assert!(grants > 5 * trials && waits > 5 * trials, "{grants} grants, {waits} waits");
}
