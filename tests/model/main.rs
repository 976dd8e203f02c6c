//! Seeded random trials against an exact model. `TRIALS=100000` runs more of them.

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

fn run_trials(warm_up: bool, default_trials: u64) {
    let trials =
        std::env::var("TRIALS").map_or(default_trials, |text| text.trim().parse().unwrap());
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
