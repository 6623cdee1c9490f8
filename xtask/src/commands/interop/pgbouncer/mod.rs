//! Checks of the service behind PgBouncer in transaction mode, which needs version 1.24 for
//! prepared statements to work by default.

mod environment;
mod installation;
mod migrations;
mod recovery;
mod service_tests;
mod settings;

use std::path::Path;

use super::Report;
use crate::local::Postgres;
use crate::programs::{self, POSTGRES};
use environment::Servers;

pub(super) async fn run_checks(program: &Path, report: &mut Report) -> anyhow::Result<()> {
    programs::install(&[POSTGRES])?;
    let servers = &Servers {
        program: program.into(),
        pgbouncer_program: installation::install_pgbouncer()?,
        postgres: Postgres::temporary(&["fsync=off"]).await?,
    };
    for scenario in settings::SCENARIOS {
        let name = format!("pgbouncer: role settings, {}", scenario.name);
        report.run_check(&name, settings::verify_role_settings(servers, scenario)).await;
    }
    report.run_check("pgbouncer: each setting", settings::verify_each_setting(servers)).await;
    report.run_check("pgbouncer: session mode", settings::verify_session_mode(servers)).await;
    report.run_check("pgbouncer: migrations", migrations::verify_migration_url(servers)).await;
    for setting in ["server_round_robin=0", "server_round_robin=1"] {
        let name = format!("pgbouncer: read-only sessions, {setting}");
        report.run_check(&name, recovery::verify_read_only(servers, setting)).await;
        let name = format!("pgbouncer: column type, {setting}");
        report.run_check(&name, recovery::verify_column_type_change(servers, setting)).await;
    }
    let tests = async { service_tests::run_tests(&servers.pgbouncer_program) };
    report.run_check("pgbouncer: service tests", tests).await;
    Ok(())
}
