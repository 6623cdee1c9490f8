//! The API, outbox and inbox tests of `tests/service`, through PgBouncer in transaction mode.

use std::path::Path;

use crate::TESTED;
use crate::cargo::{self, cargo};
use crate::programs::{self, KCAT, NATS};

const MODULES: &str =
    "orders:: http:: outbox:: webhooks:: isolation:: brokers:: inbox:: shutdown::";
/// Tests that cannot apply in transaction mode, each with the reason.
const SKIPPED_TESTS: &[(&str, &str)] = &[
    (
        "messages_whose_effects_a_failover_lost_are_applied_again_in_order",
        "it connects the service directly to a primary and a standby of its own",
    ),
    (
        "racing_cancels_succeed_under_a_default_of_repeatable_read",
        "the service refuses to start with that default, as the role settings checks verify",
    ),
    (
        "changed_column_type_causes_no_500_and_one_retry_at_most",
        "several requests can get 503 behind a pooler, for a time that the column type checks limit",
    ),
];

/// The tests run the binary that Cargo builds for them, even if `--binary` names another.
pub fn run_tests(pgbouncer_program: &Path) -> anyhow::Result<()> {
    programs::install(&[NATS, KCAT])?;
    let mut command = cargo(&format!("test --features={TESTED} --test service -- {MODULES}"));
    for (name, reason) in SKIPPED_TESTS {
        println!("skipped {name}: {reason}");
        command.args(["--skip", name]);
    }
    cargo::run(command.env("TEST_PGBOUNCER", pgbouncer_program))
}
