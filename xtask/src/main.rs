//! {% capture file %}The command line of `cargo xtask`.

use clap::Parser;
use xtask::commands::*;

/// Development commands. None of them reads DATABASE_URL or any APP_ variable.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Run the service on a private Postgres, and print its events
    Dev(dev::Options),
    /// Install what is missing, then run every check and test
    Test,
    /// Check the SQL in `src/` against the migrations, and refresh `.sqlx/`
    Prepare,
    /// Restart replicas under load, and count lost requests and events
    Drill(drill::Options),
    #[command(hide = true)]
    DrillLoad { clients: usize }, //~{% comment %}
    /// Crash and freeze everything under load, and count lost, reordered and repeated events
    Faults(faults::Options),
    /// Run hostile clients beside an ordinary caller, with the service limited to 512 MiB
    Soak(soak::Options),
    /// Test the service against real third-party servers
    Interop(interop::Options),
    /// Time the service beside two baselines
    Bench(bench::Options), //~{% endcomment %}
}

#[tokio::main]
async fn main() -> std::process::ExitCode {
    let result = match Command::parse() {
        Command::Dev(options) => dev::run(options).await,
        Command::Test => test::run().await,
        Command::Prepare => prepare::run().await,
        Command::Drill(options) => drill::run(options).await,
        Command::DrillLoad { clients } => drill::cluster::load_pod::run(clients).await, //~{% comment %}
        Command::Faults(options) => faults::run(options).await,
        Command::Soak(options) => soak::run(options).await,
        Command::Interop(options) => interop::run(options).await,
        Command::Bench(options) => bench::run(options).await, //~{% endcomment %}
    };
    result.inspect_err(|error| eprintln!("error: {error:#}")).map_or(1, |()| 0).into()
}
//~{% endcapture %}{{ file | remove: " //~" | remove: "//~" -}}
