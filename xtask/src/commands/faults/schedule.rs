//! The kinds of fault, and the seeded order in which a run injects them.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    KillReplica,
    TerminateReplica,
    FreezeReplica,
    CrashPostgres,
    RestartNats,
    CutConnections,
    /// Promotes a standby that lacks the primary's last commits.
    FailOver,
    /// Keeps a `REPEATABLE READ` transaction open during the next few faults.
    HoldSnapshot,
    StepClockForward,
    StepClockBackward,
    /// Adds keys that fail on every attempt, in both directions.
    AddFailingKeys,
}

impl Fault {
    pub const ALL: [Self; 11] = [
        Self::KillReplica,
        Self::TerminateReplica,
        Self::FreezeReplica,
        Self::CrashPostgres,
        Self::RestartNats,
        Self::CutConnections,
        Self::FailOver,
        Self::HoldSnapshot,
        Self::StepClockForward,
        Self::StepClockBackward,
        Self::AddFailingKeys,
    ];
}

/// Returns `fault_count` faults, in shuffled rounds that each contain every kind once.
pub fn build_schedule(fault_count: usize, rng: &mut fastrand::Rng) -> Vec<Fault> {
    std::iter::repeat_with(|| shuffle_round(rng)).flatten().take(fault_count).collect()
}

/// The forward clock step precedes the backward one, so that steps never accumulate.
fn shuffle_round(rng: &mut fastrand::Rng) -> impl IntoIterator<Item = Fault> + use<> {
    let mut round = Fault::ALL;
    rng.shuffle(&mut round);
    let clock_steps = [Fault::StepClockForward, Fault::StepClockBackward];
    let slots = round.iter_mut().filter(|fault| clock_steps.contains(fault));
    for (slot, step) in slots.zip(clock_steps) {
        *slot = step;
    }
    round
}
