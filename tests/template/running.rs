//! The service outside the tests' usual setting: installed, as PID 1, under `cargo dev`, in faults.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use xtask::local::{Launch, Postgres, token};
use xtask::wire;

use crate::workshop::*;

const BINARY: &str = env!("CARGO_BIN_EXE_order-service");
const NO_BROKER: &str = "http://127.0.0.1:1";

#[tokio::test]
async fn it_runs_with_no_checkout_from_cargo_install_and_from_cargo_package() -> Result<()> {
    let workshop = Workshop::new().await?;
    let install = "cargo install --quiet --debug --locked --root";
    let script = format!(
        "{install} from-git --git {} order-service
         (cd template; cargo package --quiet --no-verify --package order-service)
         tar xf \"$CARGO_TARGET_DIR\"/package/order-service-{version}.crate
         {install} from-package --path order-service-{version}
         rm -rf template order-service-{version}",
        workshop.url(),
        version = env!("CARGO_PKG_VERSION"),
    );
    shell(&workshop.path(""), &script)?;
    let postgres = Postgres::temporary(&[]).await?;
    for root in ["from-git", "from-package"] {
        let program = workshop.path(root).join("bin/order-service");
        let service =
            Launch::new(program, &postgres.new_database().await?, NO_BROKER).start().await?;
        assert_eq!(wire::call(service.addr, &wire::sample_request(&token("a"))).await?.status, 201);
    }
    Ok(())
}

#[tokio::test]
async fn cargo_dev_prints_a_curl_line_that_works_and_ends_in_order_at_ctrl_c() -> Result<()> {
    let workshop = Workshop::new().await?;
    let mut dev = Command::new(xtask::cargo::build("--quiet --bin xtask")?);
    dev.args(["dev", "--binary", BINARY]).env("CARGO_TARGET_DIR", workshop.path("target"));
    dev.env("DATABASE_URL", "postgres://127.0.0.1:1/ignored");
    let mut dev = dev.process_group(0).stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(dev.stdout.take().unwrap()).lines().map_while(Result::ok);
    let mut find =
        |start: &str| lines.find(|line| line.trim().starts_with(start)).context(start.to_owned());

    assert!(shell(&workshop.path(""), &find("curl ")?)?.contains(r#""status":"placed""#));
    find("event order.placed")?;
    shell(&workshop.path(""), &format!("kill -s INT -- -{}", dev.id()))?;
    for start in ["drain", "Graceful after SIGINT", "Postgres stopped."] {
        find(start)?;
    }
    assert!(dev.wait()?.success());
    Ok(())
}

/// PID 1 ignores any signal that it has no handler for.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn signals_work_as_pid_1() -> Result<()> {
    let _turn = take_turn().await;
    let postgres = Postgres::temporary(&[]).await?;
    let mut launch = Launch::new("/usr/bin/unshare", &postgres.url("postgres"), NO_BROKER)
        .with("APP_SHUTDOWN__PROPAGATION", "2s");
    let user = if shell("/".as_ref(), "id -u")? == "0\n" { "--fork" } else { "--map-current-user" };
    launch.arguments = [user, "--pid", "--kill-child", BINARY].map(Into::into).into();
    for (signals, code) in [(&["QUIT", "TERM"][..], 0), (&["INT"], 0), (&["TERM", "TERM"], 143)] {
        let service = launch.start().await?;
        let children = format!("/proc/{0}/task/{0}/children", service.pid.as_raw_pid());
        for &signal in signals {
            shell("/".as_ref(), &format!("kill -s {signal} $(cat {children})"))?;
            let logged = if signal == "QUIT" { "status" } else { "shutdown started" };
            service.line("message", logged).await?;
        }
        let exit = service.exit().await?;
        assert_eq!((exit.code, exit.report["exit_code"].as_i64()), (Some(code), Some(code.into())));
    }
    Ok(())
}

#[cfg(feature = "nats")]
#[tokio::test]
async fn one_fault_of_each_kind_loses_reorders_and_duplicates_no_event() -> Result<()> {
    use clap::Parser;
    use xtask::commands::faults;
    let _turn = take_turn().await;
    let fault_count = format!("--faults={}", faults::Fault::ALL.len());
    let arguments = ["faults", &fault_count, "--events=800", "--binary", BINARY];
    faults::run(faults::Options::parse_from(arguments)).await
}
