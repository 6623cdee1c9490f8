//! {% capture file %}A module for each command, and what they share.

pub mod bench;
pub mod dev;
pub mod drill;
pub mod faults;
pub mod interop;
pub mod prepare;
pub mod soak;
pub mod test;

use serde_json::Value;

fn name_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("it must read NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// A shutdown report as a small table, with a timeline. Empty if `report` is not one.
pub fn phase_table(report: &Value) -> String {
    let Some(phases) = report["phases"].as_array() else { return String::new() };
    let seconds = |value: &Value| value.as_f64().unwrap_or_default();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let total = seconds(&report["duration_seconds"]);
    let mut table = format!("\n  {:12}{:>10}{:>9}  outcome\n", "phase", "took", "budget");
    let mut start = 0.0;
    for phase in phases {
        let took = seconds(&phase["duration_seconds"]);
        let columns = |time: f64| (time / total * 30.0).round() as usize;
        table += &format!(
            "  {:12}{:>7.1} ms{:>7.1} s  {:12}{}{}\n",
            text(&phase["phase"]),
            took * 1e3,
            seconds(&phase["budget_seconds"]),
            text(&phase["outcome"]),
            " ".repeat(columns(start)),
            if columns(took) == 0 { "|".to_owned() } else { "#".repeat(columns(took)) },
        );
        start += took;
    }
    let outcome = if report["graceful"] == true { "Graceful" } else { "Not graceful" };
    let (cause, code) = (text(&report["cause"]), &report["exit_code"]);
    table += &format!("\n  {outcome} after {cause}, in {:.1} ms: exit code {code}.\n", total * 1e3);
    for error in report["errors"].as_array().into_iter().flatten() {
        table += &format!("  {}\n", text(error));
    }
    table + "\n"
}
//~{% endcapture %}{{ file | remove: bench_module | remove: faults_module | remove: interop_module | remove: soak_module | remove: "//~" -}}
