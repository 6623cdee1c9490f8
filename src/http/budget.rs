//! A limit that callers share. One caller may use all of it except a reserve for the others.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::Problem;

/// The reserve is the capacity divided by this.
const RESERVE_DIVISOR: usize = 8;

pub struct Budget {
    /// The label in metrics.
    name: &'static str,
    capacity: usize,
    usage: Mutex<Usage>,
}

#[derive(Default)]
struct Usage {
    total: usize,
    by_caller: HashMap<u64, usize>,
}

/// A caller's part of a budget. Dropping it releases that.
pub struct Permit {
    budget: Arc<Budget>,
    caller_key: u64,
    amount: usize,
}

impl Budget {
    pub fn new(name: &'static str, capacity: usize) -> Arc<Self> {
        Arc::new(Self { name, capacity, usage: Mutex::default() })
    }

    pub fn try_acquire(
        self: &Arc<Self>,
        caller_key: u64,
        amount: usize,
    ) -> Result<Permit, Problem> {
        let mut permit = Permit { budget: self.clone(), caller_key, amount: 0 };
        permit.try_grow(amount)?;
        Ok(permit)
    }

    fn lock_usage(&self) -> MutexGuard<'_, Usage> {
        self.usage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Permit {
    /// A permit grows to all but the reserve at most, so that a lone item of any size fits.
    pub fn try_grow(&mut self, amount: usize) -> Result<(), Problem> {
        let Budget { name, capacity, .. } = *self.budget;
        let reserve = capacity / RESERVE_DIVISOR;
        let amount = amount.min(capacity - reserve - self.amount);
        if amount == 0 {
            return Ok(());
        }
        let mut usage = self.budget.lock_usage();
        let held = usage.by_caller.get(&self.caller_key).copied().unwrap_or(0);
        // Its first item, or else half of what the other callers leave free.
        let may_use_reserve =
            held == self.amount || held + amount <= (capacity - usage.total + held) / 2;
        if usage.total + amount > capacity - if may_use_reserve { 0 } else { reserve } {
            let total = usage.total;
            drop(usage);
            let cause = format_args!("{total} of {capacity} in use, {held} by this caller");
            return Err(Problem::busy(name, cause));
        }
        usage.total += amount;
        usage.by_caller.insert(self.caller_key, held + amount);
        self.amount += amount;
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.amount == 0 {
            return;
        }
        let mut usage = self.budget.lock_usage();
        usage.total -= self.amount;
        let held = usage.by_caller.entry(self.caller_key).or_default();
        *held -= self.amount;
        if *held == 0 {
            usage.by_caller.remove(&self.caller_key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lone_caller_gets_all_but_the_reserve_which_others_share() {
        let budget = Budget::new("requests", 1024);
        let permits: Vec<Vec<Permit>> = [1, 2, 3]
            .into_iter()
            .map(|key| {
                let mut permits = Vec::new();
                while let Ok(permit) = budget.try_acquire(key, 1) {
                    permits.push(permit);
                }
                permits
            })
            .collect();
        assert_eq!(permits.iter().map(Vec::len).collect::<Vec<_>>(), [896, 64, 32]);
    }

    #[test]
    fn usage_never_exceeds_the_capacity_and_returns_to_zero() {
        let mut rng = fastrand::Rng::with_seed(7);
        let budget = Budget::new("bodies", 10_000);
        let mut permits: Vec<Permit> = Vec::new();
        for _ in 0..20_000 {
            permits.extend(budget.try_acquire(rng.u64(..20), rng.usize(..500)).ok());
            let index = rng.usize(..=permits.len());
            match rng.u8(..3) {
                0 if index < permits.len() => drop(permits.swap_remove(index)),
                1 if index < permits.len() => _ = permits[index].try_grow(rng.usize(..500)),
                _ => {}
            }
            let total: usize = permits.iter().map(|permit| permit.amount).sum();
            assert!(total <= 10_000 && total == budget.lock_usage().total);
        }
        drop(permits);
        assert!(budget.lock_usage().by_caller.is_empty());
    }
}
