#!/usr/bin/env python3
"""Plants faults in a copy of the source, one at a time, and shows which loom model catches each.

Usage: loom-tests/plant-faults.py [part of a fault's name]...
Run it once the models pass. It exits with 1 if a chosen fault is not caught, or if any fault no
longer fits the source.
"""

import os
import pathlib
import re
import shutil
import subprocess
import sys

ROOT = pathlib.Path(__file__).resolve().parent.parent
COPY = ROOT / "target" / "planted"
SHELL, CHECK, CELL = "src/atomic/mod.rs", "src/atomic/check.rs", "src/atomic/rules_cell.rs"
BARE, MAP, FLOOD = "src/bucket/atomic.rs", "src/keyed/map.rs", "src/keyed/flood.rs"
ORDER, ALARM, CHANGE = "src/queue/order.rs", "src/queue/alarm.rs", "src/limiter/change.rs"
VERBS = "src/keyed/verbs.rs"
COMMIT = "self.word.compare_exchange_weak(seen.0, next.0, Release, Relaxed).is_ok()"
RAISE = "self.salted_bound_epoch.compare_exchange(seen, raised, Release, Relaxed)"

# Each fault: its name, the models to try first, and its edits as (file, text, replacement).
FAULTS = [
    ("the CAS as a load and a store", "token_bucket",
     [(SHELL, COMMIT, "self.word.load(Relaxed) == seen.0 && { self.word.store(next.0, Release); true }")]),
    ("the word's load relaxed", "token_bucket", [(SHELL, "self.word.load(Acquire)", "self.word.load(Relaxed)")]),
    ("the CAS relaxed", "token_bucket", [(SHELL, COMMIT, COMMIT.replace("Release", "Relaxed"))]),
    ("the reader's fence dropped", "two_changes", [(SHELL, "fence(Acquire);", "")]),
    ("the changer's fence dropped", "a_seat_pass", [(SHELL, "fence(Release);", "")]),
    ("the raise of the bound relaxed", "bound", [(CELL, RAISE, RAISE.replace("Release", "Relaxed"))]),
    ("the lease charged as of when it opened", "lease",
     [("src/arithmetic/bucket.rs", "Some(left) => self.charge(deficit_units, self.lease_permits.wrapping_sub(left)),",
       "Some(left) => (ahead_units + self.charge(0, self.lease_permits - left) as i64).max(0) as u64,")]),
    ("the word not caught up before the bound is raised", "bound",
     [(SHELL, "if self.commit(seen.word, caught_up) {", "if true {")]),
    ("the bound raised although the catch-up lost", "old_word",
     [(SHELL, "if self.commit(seen.word, caught_up) {", "if self.commit(seen.word, caught_up) || true {")]),
    ("the bound raised by a store", "bound", [(CELL, RAISE, "self.salted_bound_epoch.store(raised, Release)")]),
    ("the word not loaded again in a check", "old_word", [(CHECK, "if !self.still_is(word) {", "if false {")]),
    ("the word not loaded again under a warm-up", "stalled_refusal",
     [(CHECK, "Some(answer) if self.still_is(word) =>", "Some(answer) =>")]),
    ("the word not loaded again in the other verbs", "bound",
     [(SHELL, "self.still_is(word).then(", "true.then(")]),
    ("the salt the same two changes later", "two_changes",
     [("src/atomic/word.rs", "let salt = version.next().0.wrapping_mul(SALT_STEP);",
       "let salt = Version(version.0 & CELL_INDEX).next().0.wrapping_mul(SALT_STEP);")]),
    ("the bound not salted", "two_changes",
     [(CELL, "codec.bound_epoch ^ codec.origin.0", "codec.bound_epoch"), (CELL, "load(Relaxed) ^ origin.0", "load(Relaxed)"),
      (CELL, "(seen.bound_epoch ^ seen.origin.0, raised.bound_epoch ^ raised.origin.0)", "(seen.bound_epoch, raised.bound_epoch)")]),
    ("a handle's batch not taken out of the burst", "batch",
     [("src/arithmetic/rules.rs", "lent_permits.min(part_permits) * permit_units", "0")]),
    ("a bare bucket's CAS as a store", "bare_races",
     [(BARE, "self.word.compare_exchange_weak(seen.word, next.word, Relaxed, Relaxed).is_ok()",
       "{ self.word.store(next.word, Relaxed); true }")]),
    ("a bare bucket's lost race taken for a grant", "bare_races",
     [(BARE, "else { self.update_contended(change) }", "else { Ok(()) }")]),
    ("a bare bucket tries only twice", "bare_races",
     [(BARE, "while !self.attempt(&change)? {", "if !self.attempt(&change)? {")]),
    ("the queue's fence dropped for an arrival", "::an_arrival_misses",
     [(ORDER, "fence(SeqCst);\n        standing", "standing")]),
    ("the queue's fence dropped for a refund", "::an_arrival_misses",
     [(ORDER, "fence(SeqCst);\n        if self.waiters() > 0 {", "if self.waiters() > 0 {")]),
    ("a newcomer passes the queue", "a_newcomer",
     [("src/limiter/waiting.rs", "(self.queue.waiters() == 0 || permits == 0) && ", "")]),
    ("a waiter that has become first is not woken", "a_dropped_waiter", [(ORDER, "locked.wake_first(1);", "")]),
    ("a waker dropped under the line's lock", "no_waker",
     [(ORDER, "drop(guard);\n        drop(to_drop);", "drop(to_drop);\n        drop(guard);")]),
    ("the alarm replaced by a later one", "the_alarm",
     [(ALARM, "if !alarm.rings_between(now, at)\n", "if true\n")]),
    ("the alarm lost if its time comes while it is set", "the_alarm", [(ALARM, "if !is_set && ", "if false && ")]),
    ("a claim hidden from checks", "claim_races", [("src/queue/waiter.rs", "if claim.is_some() {", "if false {")]),
    ("a claim lost in a change of rules", "carried_over",
     [(SHELL, "store(&rules, &codec, self.hold_tick(&rules))", "store(&rules, &codec, rules.unpaused_tick())")]),
    ("a claim lifted while its waiter runs", "claim_races",
     [(ORDER, "locked.to_drop.extend(entry.waker.replace(", "self.claim.end();\nlocked.to_drop.extend(entry.waker.replace(")]),
    ("a claim left behind by its waiter", "a_claim_ends", [(ORDER, "|| (ends_claim && self.claim.end())", "")]),
    ("a blocked thread released after its sleep without a try", "blocking_races",
     [("src/queue/thread.rs", "waited = arrival.until(clock.now());",
       "waited = arrival.until(clock.now());\n        if has_slept { return Ok(waited); }")]),
    ("a blocked thread not woken by a resume", "inside_a_pause",
     [(CHANGE, "drop(source);\n        self.queue.wake_first(1);", "drop(source);")]),
    ("a blocked thread not woken by a change", "thread_follows",
     [(CHANGE, "self.queue.wake_first(if quota.is_closed() { usize::MAX } else { 1 });", "")]),
    ("a check takes the short way from the end of a pause", "race_a_resume",
     [(SHELL, "rules.unpaused_tick().max(claim_tick)", "rules.resume_tick.max(claim_tick)")]),
    ("a pause timed from before its swap", "token_bucket",
     [(CHANGE, "let (old_end, mut end) =", "let tick = self.state.clock.ticks();\n        let (old_end, mut end) ="),
      (CHANGE, "new_end(old_end, reading.tick)", "new_end(old_end, tick)")]),
    ("a reservation in a pause charged to the word alone", "pause_races::a_reservation",
     [("src/limiter/reserving.rs", "Ok(_) if reading.drains_in_pause() => (None, None),", "")]),
    ("a key swept under its waiter", "a_sweep_",
     [("src/keyed/ledger.rs", "if self.waiting.is_some() { NEVER }", "if false { NEVER }")]),
    ("a key's waiters not woken by a reset", "a_reset_wakes", [(MAP, "drop(shard);\n        queue.wake_first(1);", "")]),
    ("a key's waiters not woken by a try under another plan", "follows_the_plan",
     [(VERBS, "queue.inspect(|queue| queue.wake_first(1));", "")]),
    ("a key's queue goes with the first waiter to leave", "last_one_leaves",
     [("src/keyed/waiting.rs", "*waiters == 0", "true")]),
    ("a row restored outside the quota's lock", "restored",
     [("src/keyed/limiter.rs", "let waiting = self.map.update(",
       "let timeline = { let guard = timeline; Arc::clone(&guard) };\n        let waiting = self.map.update(")]),
    ("a flood's mark left on a key that is granted", "flood_races",
     [(MAP, "if is_grant(answer.as_ref()?) {\n            self.floods.unmark(index, hash);", "if is_grant(answer.as_ref()?) {")]),
    ("a flood's mark left on a key that is refunded", "flood_races",
     [(MAP, "self.floods.unmark(index, hash);\n        shard.ledger.forget(", "shard.ledger.forget(")]),
    ("a flood's mark left through a reset, a change of quota or a sweep", "flood_races",
     [(MAP, "self.floods.unmark_any(index);", "")]),
    ("a flood's copy used under a later mark", "flood_races", [(FLOOD, "watch.marks_made += 1;", "")]),
    ("a flood's copy kept after it has been charged", "flood_races", [(MAP, "*place = None;", "")]),
    ("the map's cap tested apart from its count", "newcomers",
     [(MAP, "self.keys.fetch_update(Relaxed, Relaxed, one_more).is_err()",
       "self.len() >= self.max_keys || self.keys.fetch_update(Relaxed, Relaxed, |keys| one_more(keys).or(Some(keys + 1))).is_err()")]),
    ("the map's count lowered by a load and a store", "keyed_races",
     [(MAP, "self.keys.fetch_sub((self.counted_keys - self.shard.table.len()) as u64, Relaxed);",
       "self.keys.store(self.keys.load(Relaxed) - (self.counted_keys - self.shard.table.len()) as u64, Release);"),
      (MAP, "use std::sync::atomic::Ordering::Relaxed;", "use std::sync::atomic::Ordering::{Relaxed, Release};")]),
    ("the map forgets a key by its block's time alone", "forgotten",
     [("src/keyed/shard.rs", "if idle_time <= time {", "if true {")]),
]


def cargo_test(*arguments):
    return subprocess.Popen(
        ["cargo", "test", "--all-features", "--test", "loom", *arguments], cwd=COPY, text=True,
        env={**os.environ, "CARGO_TARGET_DIR": str(ROOT / "target"), "RUST_BACKTRACE": "0"},
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def failing_model(part_of_name):
    """The first model to fail. One thread runs them, so the name printed last is the right one.

    The library's unit tests are compiled in too, and do not count."""
    output = cargo_test(part_of_name, "--", "--test-threads=1").communicate()[0]
    if "could not compile" in output or "running 0 tests" in output:
        sys.exit(output)
    failed = re.findall(r"^test (\w+_races::\S+).* FAILED$", output, re.M)
    aborted = re.findall(r"^test (\S+) ", output, re.M)[-1:] if "SIGABRT" in output else []
    return next(iter(failed + aborted), None)


def copy_source():
    """Copies the workspace. The copy shares the dependencies that are built already."""
    shutil.rmtree(COPY, ignore_errors=True)
    shutil.copytree(ROOT, COPY, copy_function=shutil.copy, ignore=shutil.ignore_patterns("target", ".git", "fuzz"))
    # With the same version, cargo would take a faulty build for the real one.
    edit("Cargo.toml", '\nversion = "', '\nversion = "0.0.0-planted.')
    # The models compile the source themselves, so the library need not be built for each fault.
    edit("Cargo.toml", "[lib]", '[lib]\npath = "empty.rs"')
    (COPY / "empty.rs").touch()


def edit(file, text, replacement):
    source = (COPY / file).read_text()
    if source.count(text) != 1:
        sys.exit(f"{file} should have this once: {text}")
    (COPY / file).write_text(source.replace(text, replacement))


def main():
    parts = [part.lower() for part in sys.argv[1:]] or [""]
    if unknown := [part for part in parts if not any(part in name.lower() for name, _, _ in FAULTS)]:
        sys.exit(f"no fault has this in its name: {unknown[0]}")
    copy_source()
    missed = 0
    for name, likely_models, edits in FAULTS:
        for change in edits:
            edit(*change)
        if any(part in name.lower() for part in parts):
            model = failing_model(likely_models) or failing_model("_races::")
            print(f"{name}: {f'caught by {model}' if model else 'NOT CAUGHT'}", flush=True)
            missed += model is None
        for file, _, _ in edits:
            shutil.copy(ROOT / file, COPY / file)
    sys.exit(1 if missed else 0)


main()
