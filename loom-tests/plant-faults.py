#!/usr/bin/env python3
"""Plants faults in a copy of the source, one at a time, and shows which loom model catches each.

Usage: loom-tests/plant-faults.py [part of a fault's name]
Exits with 1 if a fault is not caught, or no longer fits the source.
"""

import os
import pathlib
import re
import shutil
import subprocess
import sys

ROOT = pathlib.Path(__file__).resolve().parent.parent
# It has its own build folder: cargo would take a faulty build for the real one.
COPY, BUILD = ROOT / "target" / "planted", ROOT / "target" / "planted-build"
SHELL, CHECK, CELL = "src/atomic/mod.rs", "src/atomic/check.rs", "src/atomic/rules_cell.rs"
COMMIT = "self.word.compare_exchange_weak(seen.0, next.0, Release, Relaxed).is_ok()"
RAISE = "self.salted_bound_epoch.compare_exchange(seen, raised, Release, Relaxed)"

# Each fault: its name, the models to try first, and its edits as (file, text, replacement).
FAULTS = [
    ("the CAS as a load and a store", "token_bucket",
     [(SHELL, COMMIT, "self.word.load(Relaxed) == seen.0 && { self.word.store(next.0, Release); true }")]),
    ("the word's load relaxed", "token_bucket", [(SHELL, "self.word.load(Acquire)", "self.word.load(Relaxed)")]),
    ("the CAS relaxed", "token_bucket", [(SHELL, COMMIT, COMMIT.replace("Release", "Relaxed"))]),
    ("the reader's fence dropped", "two_changes", [(SHELL, "fence(Acquire);", "")]),
    ("the changer's fence dropped", "two_changes", [(SHELL, "fence(Release);", "")]),
    ("the raise of the bound relaxed", "bound", [(SLOT, RAISE, RAISE.replace("Release", "Relaxed"))]),
    ("the lease charged as of when it opened", "lease",
     [("src/arithmetic/bucket.rs", "Some(left) => self.charge(deficit_units, self.lease_permits - left),",
       "Some(left) => (ahead_units + self.charge(0, self.lease_permits - left) as i64).max(0) as u64,")]),
    ("the word not caught up before the bound is raised", "bound",
     [(SHELL, "if self.commit(seen.word, caught_up) {", "if true {")]),
    ("the bound raised although the catch-up lost", "old_word",
     [(SHELL, "if self.commit(seen.word, caught_up) {", "if self.commit(seen.word, caught_up) || true {")]),
    ("the bound raised by a store", "bound", [(SLOT, RAISE, "self.salted_bound_epoch.store(raised, Release)")]),
    ("the word not loaded again in a check", "old_word", [(CHECK, "if !self.still_is(word) {", "if false {")]),
    ("the word not loaded again in the other verbs", "bound",
     [(SHELL, "self.still_is(word).then_some(", "true.then_some(")]),
    ("the version (salt) the same for every rules", "two_changes",
     [(SHELL, "writer.salt = writer.salt.wrapping_add(SALT_STEP);", "")]),
    ("the bound not salted", "two_changes",
     [(SLOT, "codec.bound_epoch ^ codec.salt", "codec.bound_epoch"), (SLOT, "load(Relaxed) ^ salt", "load(Relaxed)"),
      (SLOT, "(seen.bound_epoch ^ seen.salt, raised.bound_epoch ^ raised.salt)", "(seen.bound_epoch, raised.bound_epoch)")]),
    ("a handle's batch not taken out of the burst", "batch",
     [("src/arithmetic/rules.rs", "lent_permits.min(part_permits) * permit_units", "0")]),
]


def cargo_test(*arguments):
    return subprocess.Popen(
        ["cargo", "test", "--test", "loom", *arguments], cwd=COPY, text=True,
        env={**os.environ, "CARGO_TARGET_DIR": str(BUILD), "RUST_BACKTRACE": "0"},
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def failing_model(part_of_name):
    """The first model to fail. One thread runs them, so the name printed last is the right one."""
    output = cargo_test(part_of_name, "--", "--test-threads=1").communicate()[0]
    if "could not compile" in output or "running 0 tests" in output:
        sys.exit(output)
    failed = re.findall(r"^test (\S+).* FAILED$", output, re.M)
    aborted = re.findall(r"^test (\S+) ", output, re.M)[-1:] if "SIGABRT" in output else []
    return next(iter(failed + aborted), None)


def copy_source(edits):
    shutil.rmtree(COPY, ignore_errors=True)
    # Fresh times, so that cargo builds the copy again.
    shutil.copytree(ROOT, COPY, copy_function=shutil.copy, ignore=shutil.ignore_patterns("target", ".git", "fuzz"))
    for file, text, replacement in edits:
        source = (COPY / file).read_text()
        if source.count(text) != 1:
            sys.exit(f"{file} should have this once: {text}")
        (COPY / file).write_text(source.replace(text, replacement))


def main():
    faults = [fault for fault in FAULTS if " ".join(sys.argv[1:]).lower() in fault[0].lower()]
    if not faults:
        sys.exit("no fault has that in its name")
    copy_source([])
    if model := failing_model(""):
        sys.exit(f"{model} fails with no fault planted")
    missed = 0
    for name, likely_models, edits in faults:
        copy_source(edits)
        model = failing_model(likely_models) or failing_model("")
        print(f"{name}: {f'caught by {model}' if model else 'NOT CAUGHT'}", flush=True)
        missed += model is None
    sys.exit(1 if missed else 0)


main()
