//! Benchmarks. Each round runs every side in turn, and the table shows the rounds' medians.

mod alone;
mod compared;
mod distant_database;
mod inbox;
mod isolation;
mod large_events;
mod latency_probe;
mod rig;

use std::path::PathBuf;

use anyhow::Result;
use isolation::Scenario;
use rig::{Rig, Side};

use crate::cargo;
use crate::local::Postgres;
use crate::programs::{self, NATS, POSTGRES, WRK};

#[derive(clap::Args)]
pub struct Options {
    /// Which to run; by default all but `kafka`, which needs a build with that feature
    #[arg(value_enum)]
    measures: Vec<Measure>,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// How long each load lasts
    #[arg(long, default_value_t = 4)]
    seconds: u64,
    /// How many events our side drains
    #[arg(long, default_value_t = 200_000)]
    backlog: usize,
    /// Multiplies the event counts of `isolation`, `large-events` and `unhandled`
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// Run this binary instead of building the service, and skip the baselines
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Measure {
    Place,
    Large,
    Single,
    Read,
    Drain,
    Latency,
    Lifecycle,
    Traces,
    Rs256,
    Tables,
    Consumer,
    Webhook,
    Kafka,
    Streams,
    Overload,
    /// The next four measures
    Isolation,
    FailingKeys,
    ParkedKey,
    HeldSnapshot,
    SlowKey,
    LargeEvents,
    ConsumerMemory,
    Unhandled,
    DistantDatabase,
}

const ISOLATION_MEASURES: [Measure; 4] =
    [Measure::FailingKeys, Measure::ParkedKey, Measure::HeldSnapshot, Measure::SlowKey];

/// Each figure's name and value.
type Figures = Vec<(&'static str, f64)>;

pub async fn run(options: Options) -> Result<()> {
    programs::install(&[POSTGRES, NATS, WRK])?;
    let mut measures = options.measures;
    if measures.is_empty() {
        measures = <Measure as clap::ValueEnum>::value_variants().to_vec();
        measures.retain(|&measure| measure != Measure::Kafka && measure != Measure::Isolation);
    }
    while let Some(index) = measures.iter().position(|&measure| measure == Measure::Isolation) {
        measures.splice(index..=index, ISOLATION_MEASURES);
    }
    let features = if measures.contains(&Measure::Kafka) { "--features=kafka" } else { "" };
    let build = |name| cargo::build(&format!("--release --bin {name} {features}"));
    let (service, baseline) = match options.binary {
        Some(binary) => (binary, None),
        None => (build(crate::NAME)?, Some(build("baseline")?)),
    };
    let rig = Rig {
        service,
        baseline,
        postgres: Postgres::temporary(&[]).await?,
        seconds: options.seconds,
        backlog: options.backlog,
        scale: options.scale,
    };
    println!("{:56}{:>10}{:>18}{:>18}", "", "ours", "textbook", "hand-tuned");
    for measure in measures {
        let has_baselines = rig.baseline.is_some() && measure as u8 <= Measure::Latency as u8;
        let sides = &[Side::Ours, Side::Textbook, Side::Tuned][..if has_baselines { 3 } else { 1 }];
        let mut rounds = vec![Vec::new(); sides.len()];
        for _ in 0..options.rounds {
            for (&side, rounds) in sides.iter().zip(&mut rounds) {
                rounds.push(take(measure, &rig, side).await?);
            }
        }
        print(&rounds);
    }
    Ok(())
}

async fn take(measure: Measure, rig: &Rig, side: Side) -> Result<Figures> {
    let trial = rig.trial(side).await?;
    match measure {
        Measure::Place => compared::place(trial).await,
        Measure::Large => compared::large(trial).await,
        Measure::Single => compared::single(trial).await,
        Measure::Read => compared::read(trial).await,
        // The textbook relay sends 1,000 a second whatever the backlog.
        Measure::Drain if side == Side::Textbook => compared::drain(trial, 3000).await,
        Measure::Drain => compared::drain(trial, rig.backlog).await,
        Measure::Latency => compared::latency(trial).await,
        Measure::Lifecycle => alone::lifecycle(trial).await,
        Measure::Traces => alone::traces(trial).await,
        Measure::Rs256 => alone::rs256(trial).await,
        Measure::Tables => alone::tables(rig, trial).await,
        Measure::Consumer => alone::consumer(trial).await,
        Measure::Webhook => alone::webhook(trial).await,
        Measure::Kafka => alone::kafka(trial).await,
        Measure::Streams => alone::streams(trial).await,
        Measure::Overload => alone::overload(trial).await,
        Measure::Isolation => unreachable!("`run` replaces it with `ISOLATION_MEASURES`"),
        Measure::FailingKeys => isolation::measure_latency(trial, Scenario::FailingKeys).await,
        Measure::ParkedKey => isolation::measure_latency(trial, Scenario::ParkedKey).await,
        Measure::HeldSnapshot => isolation::measure_latency(trial, Scenario::HeldSnapshot).await,
        Measure::SlowKey => isolation::measure_latency(trial, Scenario::SlowKey).await,
        Measure::LargeEvents => large_events::measure_drain_rates(trial).await,
        Measure::ConsumerMemory => inbox::measure_peak_memory(trial).await,
        Measure::Unhandled => inbox::measure_retry_intervals(trial).await,
        Measure::DistantDatabase => distant_database::measure_failures(rig, trial).await,
    }
}

/// `rounds` has an entry for each side, ours first. A ratio is ours over that side's.
fn print(rounds: &[Vec<Figures>]) {
    for (row, (name, _)) in rounds[0][0].iter().enumerate() {
        let median = |side: &Vec<Figures>| quantile(side.iter().map(|round| round[row].1), 0.5);
        let show = |value: f64| format!("{value:.*}", if value < 100.0 { 2 } else { 0 });
        let ours = median(&rounds[0]);
        let beside = |other: f64| format!("{:>10} {:>6.2}×", show(other), ours / other);
        let others: String = rounds[1..].iter().map(median).map(beside).collect();
        println!("{name:56}{:>10}{others}", show(ours));
    }
}

fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get((values.len() as f64 * share) as usize).copied().unwrap_or(f64::NAN)
}
