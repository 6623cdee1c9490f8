//! The sequence's deadlines, in paused time.

use std::future::pending;

use anyhow::bail;
use tokio::time::sleep;

use super::Outcome::*;
use super::*;

fn shutdown() -> Shutdown {
    Shutdown::new(&Settings::default()).unwrap()
}

/// Starts with `wire`, and asks for the shutdown a second later.
async fn run(wire: impl FnOnce(&Shutdown)) -> ShutdownReport {
    let shutdown = shutdown();
    wire(&shutdown);
    let ask = async {
        sleep(Duration::from_secs(1)).await;
        shutdown.request("asked");
        shutdown.request("asked again");
    };
    tokio::join!(shutdown.live(async { Ok(()) }), ask).0
}

fn phases(report: &ShutdownReport) -> Vec<(f64, Outcome)> {
    report.phases.iter().map(|phase| (phase.duration_seconds, phase.outcome)).collect()
}

fn hold_request(shutdown: &Shutdown, until: impl Future<Output = ()> + Send + 'static) {
    let work = shutdown.admit_request("GET /slow".into());
    shutdown.serving().spawn(async move {
        until.await;
        drop(work);
    });
}

#[tokio::test(start_paused = true)]
async fn each_phase_ends_with_its_work() {
    let report = run(|shutdown| {
        hold_request(shutdown, sleep(Duration::from_secs(8)));
        shutdown.spawn("mail", sleep(Duration::from_secs(9))).unwrap();
    })
    .await;
    let (done, none) = ((0.0, Completed), (0.0, Skipped));
    let expected = [(5.0, Completed), (2.0, Completed), none, (1.0, Completed), done, done];
    assert_eq!(phases(&report), expected);
    assert_eq!((report.exit_code, report.cause.as_str()), (0, "asked"));
}

#[tokio::test(start_paused = true)]
async fn when_everything_hangs_every_phase_still_gets_its_budget() {
    let report = run(|shutdown| {
        hold_request(shutdown, pending());
        shutdown.spawn("mail", pending()).unwrap();
        shutdown.on_stop(Phase::Release, "cache", pending());
        shutdown.on_stop(Phase::Telemetry, "traces", pending());
        shutdown.on_report(|_| pending());
    })
    .await;
    assert_eq!(phases(&report)[1..], [12.0, 2.0, 4.0, 2.0, 2.0].map(|spent| (spent, Overran)));
    assert_eq!((report.requests_abandoned, report.tasks_abandoned, report.exit_code), (1, 1, 1));
    let errors = report.errors.join("\n");
    for name in ["GET /slow", "mail", "cache", "traces", "storing the report"] {
        assert!(errors.contains(name), "{name} is not in {errors}");
    }
}

#[tokio::test(start_paused = true)]
async fn steps_run_last_added_first_and_their_errors_leave_it_graceful() {
    let report = run(|shutdown| {
        shutdown.on_stop(Phase::Release, "pool", async { bail!("third") });
        shutdown.on_stop(Phase::Release, "broker", async { panic!("second") });
        shutdown.on_stop(Phase::Workers, "relay", async { bail!("first") });
        shutdown.on_stop(Phase::Telemetry, "traces", pending());
    })
    .await;
    assert_eq!(report.errors[..3], ["relay: first", "broker: panicked: second", "pool: third"]);
    assert!(report.graceful);
}

#[tokio::test(start_paused = true)]
async fn a_task_may_spawn_another_until_workers_ends() {
    let mut handle = None;
    let report = run(|shutdown| {
        let inner = handle.insert(shutdown.clone()).clone();
        let task = async move {
            sleep(Duration::from_secs(7)).await;
            inner.spawn("second", sleep(Duration::from_secs(2))).unwrap();
        };
        shutdown.spawn("first", task).unwrap();
    })
    .await;
    assert_eq!(phases(&report)[3], (3.0, Completed));
    assert!(handle.unwrap().spawn("third", async {}).is_err());
}

#[tokio::test(start_paused = true)]
async fn a_periodic_job_finishes_its_run_and_starts_no_other() {
    let report = run(|shutdown| {
        let job = || async {
            sleep(Duration::from_secs(7)).await;
            Ok(())
        };
        shutdown.periodic("sweep", Duration::from_secs(1), job).unwrap();
        shutdown.housekeeping("gauges", Duration::from_secs(60), pending);
    })
    .await;
    assert_eq!((report.duration_seconds, report.graceful), (6.0, true));
}

#[tokio::test(start_paused = true)]
async fn a_failed_start_skips_propagation_and_closes_what_was_opened() {
    let shutdown = shutdown();
    let start = async {
        shutdown.on_stop(Phase::Release, "pool", async { bail!("was run") });
        bail!("no database")
    };
    let report = shutdown.live(start).await;
    assert_eq!(report.errors, ["no database", "pool: was run"]);
    assert_eq!((report.exit_code, report.duration_seconds), (1, 0.0));
}

#[tokio::test(start_paused = true)]
async fn streams_end_spread_over_propagation() {
    let shutdown = shutdown();
    shutdown.request("asked");
    let began = Instant::now();
    fastrand::seed(3);
    let ends = (0..200).map(|_| async {
        shutdown.time_to_go().await;
        began.elapsed().as_secs()
    });
    let ends = futures_util::future::join_all(ends).await;
    for second in 0..5 {
        assert!(ends.iter().filter(|&&end| end == second).count() > 20, "{ends:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn whatever_the_work_takes_the_grace_holds_and_the_counts_are_exact() {
    let mut rng = fastrand::Rng::with_seed(4);
    for _ in 0..200 {
        // Half seconds, so that no end ties with a deadline.
        let mut ends = |most| -> Vec<f64> {
            (0..rng.usize(..4)).map(|_| f64::from(rng.u8(..most)) + 0.5).collect()
        };
        let (requests, closes) = (ends(24), ends(3));
        let report = run(|shutdown| {
            for &end in &requests {
                hold_request(shutdown, sleep(Duration::from_secs_f64(end)));
            }
            for &time in &closes {
                shutdown.on_stop(Phase::Release, "close", async move {
                    sleep(Duration::from_secs_f64(time + 0.1)).await;
                    Ok(())
                });
            }
        })
        .await;
        let late = requests.iter().filter(|&&end| end > 18.0).count();
        let slow_close = closes.iter().map(|time| time + 0.1).sum::<f64>() > 2.0;
        assert_eq!(report.requests_abandoned, late);
        // A step can also time out on the share that is reserved for later steps.
        let has_timed_out = report.steps.iter().any(|step| step.outcome == Overran);
        assert!(has_timed_out || !slow_close);
        assert_eq!(report.steps.len(), closes.len());
        assert_eq!(report.graceful, late == 0 && !has_timed_out);
        assert!(report.duration_seconds <= 27.0 && report.phases.len() == 6);
    }
}

#[tokio::test(start_paused = true)]
async fn every_step_runs_and_is_listed_after_earlier_timeouts() {
    let slow_step = || async {
        sleep(Duration::from_millis(300)).await;
        Ok(())
    };
    let report = run(|shutdown| {
        hold_request(shutdown, pending());
        shutdown.spawn("mail", pending()).unwrap();
        shutdown.on_stop(Phase::Workers, "flush", slow_step());
        shutdown.on_stop(Phase::Release, "pool", slow_step());
        shutdown.on_stop(Phase::Release, "broker", pending());
        shutdown.on_stop(Phase::Release, "cache", pending());
    })
    .await;
    let steps: Vec<_> = report.steps.iter().map(|step| (step.name, step.outcome)).collect();
    let expected =
        [("flush", Completed), ("cache", Overran), ("broker", Overran), ("pool", Completed)];
    assert_eq!(steps, expected);
    assert!(report.phases[1..5].iter().all(|phase| phase.outcome == Overran));
}

#[tokio::test(start_paused = true)]
async fn workers_gets_the_time_that_drain_did_not_use() {
    let report = run(|shutdown| {
        hold_request(shutdown, sleep(Duration::from_secs(8)));
        shutdown.spawn("export", sleep(Duration::from_secs(21))).unwrap();
    })
    .await;
    assert_eq!((report.phases[3].budget_seconds, phases(&report)[3]), (14.0, (13.0, Completed)));
    assert!(report.graceful);
}

#[tokio::test(start_paused = true)]
async fn periodic_job_runs_again_after_a_panic() {
    let (sender, runs) = std::sync::mpsc::channel();
    let report = run(|shutdown| {
        let job = move || {
            sender.send(()).unwrap();
            async { panic!("index out of bounds") }
        };
        shutdown.periodic("sweep", Duration::from_millis(300), job.clone()).unwrap();
        shutdown.housekeeping("gauges", Duration::from_secs(60), job);
    })
    .await;
    assert_eq!((runs.try_iter().count(), report.cause.as_str()), (5, "asked"));
    assert!(report.graceful);
}
